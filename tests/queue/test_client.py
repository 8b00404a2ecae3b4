import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from tensordict import TensorDict

import tailrace.queue as tq
from tailrace.queue import Client, Server
from tests.queue.common import rows, take


def test_ten_ready_take_four_and_six_remain(client):
    client.put(rows(x=range(10)), partition_id="p")
    assert client.get_data(take(client, 4))["x"].tolist() == [0, 1, 2, 3]
    with pytest.raises(TimeoutError, match=r"task 't' .* 7 rows with fields \['x'\] in partition 'p'; 6 are ready"):
        take(client, 7, timeout_s=0)
    assert take(client, 100, min_size=1).global_indexes == [4, 5, 6, 7, 8, 9]
    assert len(take(client, 10, task="another")) == 10


def test_a_row_is_ready_once_all_its_fields_are(client):
    meta = client.put(rows(x=[1, 2, 3]), partition_id="p")
    assert client.put(rows(y=[30, 20]), meta[:0:-1]).field_names == ["x", "y"]
    data = client.get_data(take(client, 3, ["y", "x"], min_size=1))
    assert (data["x"].tolist(), data["y"].tolist()) == ([2, 3], [20, 30])


def test_a_cleared_row_never_shows_another_rows_data(client):
    a = client.put(rows(x=[[1, 2]]), partition_id="p")
    handed_out = client.get_data(a)
    client.clear_samples(a)
    client.clear_samples(a)
    b = client.put(rows(x=[[8, 9]]), partition_id="p")
    with pytest.raises(tq.RowGone):
        client.get_data(a)
    with pytest.raises(tq.RowGone):
        client.put(rows(x=[[0, 0], [0, 0]]), tq.BatchMeta.concat([b, a]))
    assert handed_out["x"][0].tolist() == [1, 2]
    client.get_data(b)["x"][0].zero_()
    assert client.get_data(b)["x"][0].tolist() == [8, 9]


def test_clearing_a_partition_leaves_the_others(client):
    gone, kept = client.put(rows(x=[1]), partition_id="p"), client.put(rows(x=[2]), partition_id="q")
    client.clear_partition("p")
    client.clear_partition("unknown")
    with pytest.raises(tq.RowGone):
        client.get_data(gone)
    assert client.get_data(kept)["x"].tolist() == [2]


def test_consumers_that_keep_timing_out_get_each_row_once(client):
    seen, deadline = [], time.monotonic() + 60

    def consume():
        while len(seen) < 200 and time.monotonic() < deadline:
            try:
                seen.extend(client.get_data(take(client, 3, min_size=1, timeout_s=0.001))["x"].tolist())
            except TimeoutError:
                continue

    with ThreadPoolExecutor(3) as pool:
        consumers = [pool.submit(consume) for _ in range(3)]
        for value in range(200):
            client.put(rows(x=[value]), partition_id="p")
    assert [consumer.result() for consumer in consumers] == [None] * 3
    assert sorted(seen) == list(range(200))


def test_a_waiting_thread_holds_up_no_other(client):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(take, client, 2)
        client.put(rows(x=[1]), partition_id="p")
        assert len(take(client, task="another")) == 1
        assert not waiting.done()
        client.put(rows(x=[2]), partition_id="p")
        assert waiting.result().global_indexes == [0, 1]


def test_a_reader_never_sees_half_a_put(client):
    meta = client.put(rows(x=[0, 0], y=[0, 0]), partition_id="p")
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [client.put(rows(x=[n, n], y=[n, n]), meta) for n in range(200)])
        while not writer.done():
            data = client.get_data(meta)
            assert len({*data["x"].tolist(), *data["y"].tolist()}) == 1
        writer.result()


def test_a_late_worker_cannot_overwrite_its_replacement(client):
    client.put(rows(x=[1]), partition_id="p")
    late = take(client, lease_s=0.05)
    replacement = take(client, lease_s=60)
    done = client.put(rows(y=[2]), replacement)
    for _ in ("while the replacement holds the row", "and after it has acknowledged"):
        with pytest.raises(tq.LeaseLost):
            client.put(rows(y=[666]), late)
        for call in (client.ack, client.nack, client.renew):
            with pytest.raises(tq.LeaseLost):
                call(late)
        client.ack(done)
    assert client.get_data(done)["y"].tolist() == [2]
    assert client.get_stats()["bytes"] == 2 * 64


def test_leases_are_per_row(client):
    client.put(rows(x=range(4)), partition_id="p")
    meta = take(client, 4, lease_s=60)
    client.ack(meta[0])
    client.nack(meta[1])
    client.clear_samples(meta[2])
    for call in (client.renew, client.ack):
        with pytest.raises(tq.LeaseLost) as lost:
            call(meta)
        assert lost.value.global_indexes == [1]
    client.nack(meta[2:])  # one is cleared and the other acknowledged, so neither comes back
    assert take(client, 4, min_size=1).global_indexes == [1]


def test_bad_arguments_are_named(client):
    meta = client.put(rows(x=[1]), partition_id="p")
    for call, message in [
        (lambda: client.put(rows(x=[1])), "partition_id"),
        (lambda: client.put(rows(x=[1, 2]), meta), "2 rows and the metadata has 1"),
        (lambda: client.put(TensorDict({"x": torch.ones(1)}), meta), "batch_size"),
        (lambda: take(client, 0), "batch_size"),
        (lambda: take(client, 1, min_size=2), "min_size"),
        (lambda: take(client, lease_s=0), "lease_s"),
        (lambda: take(client, mode="peek"), "mode 'peek'"),
        (lambda: take(client, lease_s=float("nan")), "float"),
        (lambda: take(client, max_attempts=2), "needs lease_s"),
        (lambda: client.put(rows(x=[1]), partition_id="p", custom_meta=[{}, {}]), "custom_meta"),
        (lambda: Client("nonsense"), "tq://"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert client.get_stats()["bytes"] == 64


def test_a_thousand_cycles_leave_nothing_behind(client):
    data, process, threads = TensorDict({"x": torch.ones(1, 1 << 18)}, [1]), psutil.Process(), torch.get_num_threads()
    for cycle in range(1000):
        if cycle == 50:
            memory, descriptors = process.memory_info().rss, process.num_fds()
        client.put(data, partition_id="p")
        meta = take(client, lease_s=60)
        client.get_data(meta)
        client.clear_samples(meta)
    assert (client.get_stats()["rows"], client.get_stats()["bytes"]) == ({"p": 0}, 0)
    assert process.memory_info().rss - memory < 100 << 20
    assert process.num_fds() <= descriptors
    assert torch.get_num_threads() == threads


def test_twenty_queues_start_at_once_and_close_without_a_trace():
    descriptors, barrier = psutil.Process().num_fds(), threading.Barrier(20)

    def run(value):
        with Server() as server, Client(server.address) as client:
            barrier.wait(60)
            client.put(rows(x=[value]), partition_id="p")
            return client.get_data(take(client))["x"].item()

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(run, range(20))) == list(range(20))
    assert psutil.Process().num_fds() <= descriptors


def test_a_queue_that_closes_in_mid_heartbeat_needs_no_garbage_collection(monkeypatch, request):
    monkeypatch.setattr("tailrace.queue.janitor._HEARTBEAT_S", 0)
    request.addfinalizer(gc.enable)
    gc.collect()
    gc.disable()
    descriptors = psutil.Process().num_fds()
    for cycle in range(40):
        with Server():
            time.sleep(cycle / 10_000)
    assert psutil.Process().num_fds() <= descriptors


def test_another_process_attaches_to_the_default_queue():
    script = """
import os, sys
import tailrace.queue as tq
tq.init(address=os.environ["QUEUE"])
client = tq.get_client()
meta = client.get_meta(["x"], 2, "p", task_name="double")
client.put(client.get_data(meta).apply(lambda x: 2 * x).rename_key_("x", "y"), meta)
tq.close()
assert not {"transformers", "ray"} & set(sys.modules)
"""
    tq.init()
    try:
        tq.init()
        tq.init(address=tq.address())
        with Server() as other, pytest.raises(RuntimeError, match="another queue"):
            tq.init(address=other.address)
        client = tq.get_client()
        client.put(rows(x=[1, 2]), partition_id="p")
        subprocess.run([sys.executable, "-c", script], env={**os.environ, "QUEUE": tq.address()}, check=True)
        assert client.get_data(take(client, 2, ["y"]))["y"].tolist() == [2, 4]
    finally:
        tq.close()
    tq.close()
    with pytest.raises(RuntimeError, match="init"):
        tq.get_client()


def test_a_put_can_acknowledge_in_the_same_act(client):
    client.put(TensorDict({"x": torch.ones(1)}, batch_size=[1]), partition_id="p")
    meta = client.get_meta(["x"], 1, "p", lease_s=60)
    client.put(TensorDict({"y": torch.ones(1)}, batch_size=[1]), meta, ack=True)
    client.nack(meta)  # would return a row that was still held
    with pytest.raises(TimeoutError):
        client.get_meta(["x"], 1, "p", timeout_s=0)


def test_a_row_that_keeps_failing_is_set_aside(client):
    client.put(rows(x=[1]), partition_id="p")
    client.nack(take(client, lease_s=60, max_attempts=3))
    take(client, lease_s=0.01, max_attempts=3)
    client.nack(take(client, lease_s=60, max_attempts=3))
    with pytest.raises(TimeoutError):
        take(client, timeout_s=0)
    assert client.get_data(client.get_failed_rows("t", "p"))["x"].tolist() == [1]
    assert client.check_consumption_status("t", "p") and not client.get_failed_rows("another", "p")
    assert client.reset_consumption("p", "t") and len(take(client, timeout_s=0)) == 1


def test_production_and_consumption_are_reported(client):
    assert client.get_production_status(["x"], "p") == client.get_consumption_status("t", "p") == (None, None)
    meta = client.get_meta(["x"], 3, "p", mode="insert")
    assert (meta.is_ready, meta.field_names, client.get_partition_list()) == (False, ["x"], ["p"])
    client.put(rows(x=[1, 2]), meta[1:])
    assert client.get_production_status(["x", "y"], "p")[1].tolist() == [[0, 0], [1, 0], [1, 0]]
    assert client.get_meta(["x"], 1, "p", mode="force_fetch").production_status.tolist() == [0, 1, 1]
    assert not client.check_data_production_status(["x"], "p")
    with pytest.raises(ValueError, match="field 'x' is not written"):
        client.get_data(meta)
    client.put(rows(x=[0]), meta[0])
    assert client.check_production_status(["x"], "p")
    take(client, 2)
    leased = take(client, lease_s=60)
    assert [marks.tolist() for marks in client.get_consumption_status("t", "p")] == [[0, 1, 2], [1, 1, 0]]
    assert not client.check_consumption_status("t", "p")
    client.ack(leased)
    assert client.check_consumption_status("t", "p")
    assert client.reset_consumption("p") and not client.reset_consumption("unknown")
    client.clear_samples(take(client, 3))
    assert not client.check_consumption_status("t", "p") and not client.check_production_status(["x"], "p")


def test_polling_mode_returns_an_empty_batch(start):
    _, client = start(polling_mode=True)
    client.put(rows(x=[1]), partition_id="p")
    assert len(client.get_data(client.get_meta(["x"], 2, "p"))) == 0
    assert client.get_meta(["x"], 1, "p").size == 1


def test_two_tasks_annotate_one_row_without_undoing_each_other(client):
    client.put(rows(x=[1]), partition_id="p", custom_meta=[{"a": 0, "b": 0}])
    for name, meta in [(name, take(client, task=name)) for name in "ab"]:
        meta.update_custom_meta([{name: 1}])
        client.put(rows(**{name: [1]}), meta)
        assert meta.field_names == [name, "x"]
    assert take(client).custom_meta == [{"a": 1, "b": 1}]
    meta.clear_custom_meta()
    client.set_custom_meta(meta)
    assert take(client, task="last").custom_meta == [{}]


def test_custom_metadata_that_a_put_gives_is_stored_whatever_its_copy_holds(client):
    meta = client.put(rows(x=[1]), partition_id="p", custom_meta=[{"state": "new"}])
    client.put(rows(y=[1]), meta.copy(), custom_meta=[{"state": "done"}])
    client.put(rows(y=[2]), meta, custom_meta=[{"state": "new"}])
    assert take(client).custom_meta == [{"state": "new"}]


def test_a_dead_consumers_rows_can_be_returned_at_once(client):
    client.put(rows(x=range(3)), partition_id="p")
    dead, alive = (take(client, lease_s=600, holder=holder) for holder in ("dead", "alive"))
    client.revoke("dead")
    assert take(client, 3, min_size=1).global_indexes == [0, 2]
    client.ack(alive)
    with pytest.raises(tq.LeaseLost):
        client.ack(dead)
