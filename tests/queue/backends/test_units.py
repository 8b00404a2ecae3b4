"""The built-in units: shared memory, back-pressure, and what happens when one dies."""

import gc
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from tensordict import TensorDict

import tailrace.queue as tq
from tailrace.queue.backends import arena
from tailrace.queue.backends.allocator import Allocator
from tests.queue.common import eventually, jagged, kibibytes, limit_silence, rows, stack, take, waiting
from tests.signals import strike

forks = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_arena(array):
    address = array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
    for region in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(edge, 16) for edge in region.addr.split("-"))
        if start <= address < stop:
            return "tailrace-queue" in region.path
    return False


def churn(client, times=30):
    for _ in range(times):
        client.clear_samples(client.put(kibibytes(512, value=9), partition_id="churn"))


def test_reading_on_one_host_makes_no_copy(server, client):
    ragged, arrays = (
        jagged(*(torch.rand(n) for n in (20_000, 0, 30_000))),
        stack(*(np.random.rand(9000) for _ in range(3))),
    )
    meta = client.put(
        TensorDict({"dense": torch.rand(3, 99, 99), "ragged": ragged, "arrays": arrays}, [3]), partition_id="p"
    )
    for data in (client.get_data(meta), client.get_data(meta[1:])):
        assert in_arena(data["dense"].values()) and in_arena(data["ragged"].values()) and in_arena(data["arrays"][1])
    both = tq.BatchMeta.concat([client.put(kibibytes(100, value=value), partition_id="p") for value in (1, 2)])
    assert [(in_arena(row["x"]), row["x"][0]) for row in client.get_rows(both)] == [(True, 1), (True, 2)]
    with tq.Client(server.address, shared_memory=False) as remote:
        assert not in_arena(remote.get_data(meta)["dense"].values())
        assert torch.equal(remote.get_data(meta)["ragged"].values(), ragged.values())


def test_a_reader_cannot_change_what_another_reads(client):
    meta = client.put(kibibytes(512), partition_id="p")
    mine, earlier = (client.get_data(meta)["x"].values() for _ in range(2))
    mine.fill_(5)
    assert (mine[0], earlier[:-1].max(), client.get_data(meta)["x"].values()[:-1].max()) == (5, 1, 1)


def test_a_view_outlives_its_row_its_client_and_the_queue(start):
    server, client = start(capacity_bytes="2MiB")
    with tq.Client(server.address) as reader:
        view = reader.get_data(meta := client.put(kibibytes(512), partition_id="p"))["x"][0][100:-1]
    client.clear_samples(meta)
    churn(client)
    server.close()
    client.close()
    gc.collect()
    assert in_arena(view) and view.unique().tolist() == [1]


def test_a_forked_child_cannot_close_its_parents_server_or_unit(start):
    server, client = start(capacity_bytes=0)
    with tq.StorageUnit(server.address, capacity_bytes="1MiB") as unit:
        meta = client.put(rows(x=[1]), partition_id="p")
        (child := forks.Process(target=lambda: (unit.close(), server.close()), daemon=True)).start()
        child.join(60)
        with tq.Client(server.address, silence_s=60) as other:
            assert (child.exitcode, other.get_data(meta)["x"].tolist()) == (0, [1])


def test_a_view_that_a_forked_child_inherited_outlives_the_parents(start):
    _, client = start(capacity_bytes="2MiB")
    view, (ours, theirs) = (
        client.get_rows(meta := client.put(kibibytes(512), partition_id="p"))[0]["x"].numpy(),
        forks.Pipe(),
    )
    child = forks.Process(target=lambda view: (theirs.recv(), theirs.send(int(view[:-1].max()))), args=(view,))
    child.start()
    del view
    client.clear_samples(meta)
    churn(client)
    ours.send(None)
    assert ours.recv() == 1
    child.join()


def test_memory_is_used_again_once_a_reader_is_killed(start):
    server, client = start(capacity_bytes="2MiB")
    meta, (ours, theirs) = client.put(kibibytes(512), partition_id="p"), forks.Pipe()
    reader = forks.Process(target=lambda: (client.get_rows(meta), theirs.send(None), signal.pause()))
    reader.start()
    ours.recv()
    client.clear_samples(meta)
    memory = server._backend._own._arena
    eventually(lambda: memory._freed)
    assert memory._allocator.top > 0
    reader.kill()
    reader.join()
    eventually(lambda: memory._allocator.top == 0)


def test_views_cost_no_descriptors_and_too_many_give_a_clear_error(start, monkeypatch):
    monkeypatch.setattr(arena, "_SPARE_BYTES", 0)
    _, client = start(capacity_bytes="8MiB")
    churn(client, 1)
    views, descriptors = [], psutil.Process().num_fds()
    with pytest.raises(MemoryError, match="drop or clone them"):
        for _ in range(1000):
            views.append(client.get_rows(meta := client.put(kibibytes(64), partition_id="p")))
            client.clear_samples(meta)
    assert len(views) > 200 and psutil.Process().num_fds() <= descriptors + 2
    views.clear()
    churn(client, 1)


def test_idle_memory_goes_back_to_the_system(start, monkeypatch):
    monkeypatch.setattr(arena, "_SPARE_BYTES", 4 << 20)
    server, client = start(capacity_bytes="64MiB")
    meta, descriptor = client.put(kibibytes(40 << 10), partition_id="p"), server._backend._own._arena.descriptor
    assert os.fstat(descriptor).st_blocks * 512 >= 40 << 20
    client.clear_samples(meta)
    eventually(lambda: os.fstat(descriptor).st_blocks * 512 <= 4 << 20)


def test_a_small_dev_shm_makes_no_difference():
    script = """
import torch, tensordict, tailrace.queue as tq
tq.init()
client = tq.get_client()
data = tensordict.TensorDict({"x": torch.arange(1 << 24).view(4, -1)}, [4])
print(torch.equal(client.get_data(client.put(data, partition_id="p"))["x"].values(), data["x"].flatten()))
"""
    small = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && "$@"',
        "-",
    ]
    if subprocess.run([*small, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    assert subprocess.check_output([*small, sys.executable, "-c", script], text=True) == "True\n"


def test_a_limit_on_address_space_stops_neither_a_server_nor_a_client(start):
    roomy, _ = start(capacity_bytes=(large := psutil.Process().memory_info().vms * 2))

    def job():
        used = psutil.Process().memory_info().vms
        limit = used + used // 4 + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(MemoryError, match="lower capacity_bytes"):
            tq.Server(capacity_bytes=large)
        for address in (roomy.address, tq.Server().address):
            with tq.Client(address) as client:
                assert client.get_rows(client.put(kibibytes(512, value=3), partition_id="p"))[0]["x"][0] == 3

    (child := forks.Process(target=job)).start()
    child.join()
    assert child.exitcode == 0


def test_a_host_with_no_memory_left_refuses_the_put(client, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", refuse)
        with pytest.raises(MemoryError, match="no memory"):
            client.put(kibibytes(512), partition_id="p")
    eventually(lambda: client.get_stats()["bytes"] == 0)


PROMPTS = [torch.arange(5000) + 1, torch.arange(7000) + 2]
SHARED = {
    "expanded": (PROMPTS[0].expand(8, -1), 5000),
    "repeated": (PROMPTS[0].repeat(8, 1), 5000),
    "jagged": (jagged(*[PROMPTS[0]] * 4, *[PROMPTS[1]] * 4), 12_000),
    "one object": (stack(*PROMPTS * 4), 12_000),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_groups_prompt_is_stored_and_sent_once(start, name, monkeypatch):
    (column, tokens), (_, client) = SHARED[name], start(shared_memory=False)
    expected = column.unbind() if isinstance(column, torch.Tensor) else column.tolist()
    meta = client.put(TensorDict({"prompt": column}, [8]), partition_id="p")
    assert 0 <= client.get_stats()["bytes"] - 8 * tokens < 200
    read, received = client._session.backend.read, []
    monkeypatch.setattr(client._session.backend, "read", lambda spans: received.extend(read(spans)) or received)
    torch.testing.assert_close(client.get_data(meta)["prompt"].unbind(), tuple(expected))
    assert 0 <= sum(map(len, received)) - 8 * tokens < 200
    monkeypatch.undo()
    client.clear_samples(meta[:7])
    assert torch.equal(client.get_rows(meta[7])[0]["prompt"], expected[7])


def test_rows_that_differ_in_one_byte_are_not_shared(client):
    column = torch.zeros(8, 5000, dtype=torch.uint8)
    column[5, 1234] = 1
    data = client.get_data(client.put(TensorDict({"x": column}, [8]), partition_id="p"))
    assert torch.equal(data["x"].values(), column.flatten())


def test_a_full_queue_makes_a_put_wait_until_rows_are_cleared(start):
    _, client = start(capacity_bytes="100KiB")
    first = client.put(kibibytes(50), partition_id="p")
    with pytest.raises(TimeoutError, match=r"room for 51,200 bytes .* holds 51,200 of 102,400"):
        client.put(kibibytes(50), partition_id="p", timeout_s=0.05)
    with pytest.raises(ValueError, match="can never fit"):
        client.put(kibibytes(101), partition_id="p")
    with ThreadPoolExecutor(1) as threads:
        blocked = threads.submit(client.put, kibibytes(50, value=2), partition_id="p")
        waiting(client)
        client.put(kibibytes(1), partition_id="small")  # the one that waits holds up no other
        assert take(client).global_indexes == first.global_indexes
        assert not blocked.done()
        client.clear_samples(first)
        assert client.get_rows(blocked.result())[0]["x"][0] == 2


def test_new_rows_leave_room_to_finish_the_old(start):
    _, client = start(capacity_bytes="100KiB")
    with pytest.raises(TimeoutError):
        for _ in range(11):
            meta = client.put(kibibytes(10), partition_id="p", timeout_s=0)
    assert client.put(kibibytes(30).rename_key_("x", "y"), meta, timeout_s=0).field_names == ["x", "y"]


def test_puts_spread_over_the_units_and_wait_for_the_first(start):
    server, client = start(capacity_bytes=0, shared_memory=False)
    with pytest.raises(TimeoutError, match="no storage unit"):
        client.put(kibibytes(1), partition_id="p", timeout_s=0)
    with tq.StorageUnit(server.address), tq.StorageUnit(server.address), tq.StorageUnit(server.address):
        for value in range(6):
            client.put(kibibytes(100, value=value), partition_id="p")
        assert list(client.get_stats()["units"].values()) == [200 << 10] * 3
        assert [row[0] for row in client.get_data(take(client, 6))["x"].unbind()] == list(range(6))


def silence(server, client, pid, spare=None):
    """Stops a unit and has the server notice. The limit is short only meanwhile, so no healthy unit has to be quick."""
    strike(pid, signal.SIGSTOP)
    if spare:
        server._backend._route(spare)
    limit_silence(server._backend, 0.05)
    for unit in client.get_stats()["units"].keys() - {spare}:
        server._backend._route(unit).pool.close()
    eventually(lambda: client.get_stats()["lost_rows"])
    limit_silence(server._backend, 600)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_units_rows_are_reported_lost_and_can_be_made_again(start, fate, shared_memory):
    server, client = start(capacity_bytes=0, shared_memory=shared_memory)
    doomed = forks.Process(target=lambda: (tq.StorageUnit(server.address, capacity_bytes="1MiB"), signal.pause()))
    doomed.start()
    try:
        meta = client.put(rows(x=[1, 2, 3]), partition_id="p", custom_meta=[{"n": n} for n in (1, 2, 3)])
        leased = take(client, lease_s=60)
        with tq.StorageUnit(server.address, capacity_bytes="1MiB") as healthy:
            client.put(rows(y=[4, 5, 6]), meta)
            if fate == signal.SIGSTOP:
                silence(server, client, doomed.pid, spare=healthy.name)
            else:
                strike(doomed.pid, fate)
            with pytest.raises(tq.RowLost) as error:
                client.get_data(leased)
            assert error.value.global_indexes == [0]
            client.nack(leased)
            with pytest.raises(TimeoutError, match="0 are ready"):
                take(client, timeout_s=0)
            assert not client.check_production_status(["x"], "p")
            assert client.get_data(meta.select_fields(["y"]))["y"].tolist() == [4, 5, 6]

            lost = client.get_lost_rows("p")
            assert (lost.field_names, client.get_stats()["lost_rows"]) == (["x"], 3)
            client.put(rows(x=[each["n"] for each in lost.custom_meta]), lost)
            assert client.get_data(take(client, 3))["x"].tolist() == [1, 2, 3]
            assert not client.get_lost_rows("p")
    finally:
        doomed.kill()
        doomed.join()


@pytest.fixture
def lone_unit(start):
    """lone_unit(**settings) -> a server, its client, and the id of the process that is its only storage."""
    processes = []

    def serve(address):
        with tq.StorageUnit(address, capacity_bytes="1MiB") as unit:
            while unit.wanted():
                time.sleep(0.05)

    def lone_unit(**settings):
        server, client = start(capacity_bytes=0, **settings)
        processes.append(forks.Process(target=serve, args=(server.address,)))
        processes[-1].start()
        eventually(lambda: any(janitor.has_answered for janitor in list(server._janitors.values())))
        return server, client, processes[-1].pid

    yield lone_unit
    for process in processes:
        process.kill()
        process.join()


def test_a_unit_that_pauses_and_comes_back_costs_no_rows(lone_unit):
    server, client, pid = lone_unit()
    kept = client.put(rows(x=[1, 2, 3]), partition_id="p")
    unwanted = client.put(kibibytes(100), partition_id="other")
    silence(server, client, pid)
    with pytest.raises(tq.RowLost):
        client.get_data(kept)
    client.clear_samples(unwanted)
    with ThreadPoolExecutor(1) as threads:
        late = threads.submit(client.put, rows(x=[4]), partition_id="p")
        waiting(client)
        os.kill(pid, signal.SIGCONT)
        late.result()
    meta = take(client, 4)
    assert (client.get_data(meta)["x"].tolist(), len(client.get_lost_rows("p"))) == ([1, 2, 3, 4], 0)
    client.clear_samples(meta)
    eventually(lambda: client.get_stats()["bytes"] == 0 and not server._controller.space.blocks)


def test_a_unit_that_comes_back_does_not_undo_later_puts(lone_unit):
    server, client, pid = lone_unit()
    meta = client.put(rows(x=[1, 2, 3]), partition_id="p")
    silence(server, client, pid)
    with tq.StorageUnit(server.address, capacity_bytes="1MiB"):
        client.put(rows(x=[10]), meta[0])
    eventually(lambda: client.get_stats()["lost_rows"] == 3)
    with tq.StorageUnit(server.address, capacity_bytes="1MiB"):
        client.put(rows(x=[20]), meta[1])
        os.kill(pid, signal.SIGCONT)
        assert client.get_data(take(client, 2))["x"].tolist() == [20, 3]
        assert client.get_lost_rows("p").global_indexes == [0]


@pytest.mark.parametrize("how", ["killed", "dropped", "not awaited"])
def test_a_silent_unit_can_be_given_up_for_good(lone_unit, how):
    server, client, pid = lone_unit(units_may_return=how != "not awaited")
    client.put(rows(x=[1]), partition_id="p")
    silence(server, client, pid)
    if how == "killed":
        strike(pid, signal.SIGKILL)
    if how == "dropped":
        server.drop_units()
    eventually(lambda: not server._janitors)
    assert (client.get_stats()["silent_units"], client.get_stats()["lost_rows"]) == ([], 1)


def test_a_put_outwaits_the_silence_of_the_only_unit(lone_unit):
    server, client, pid = lone_unit(unit_timeout_s=600)
    limit_silence(client._session.backend, 0.05)
    strike(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as threads:
        put = threads.submit(client.put, rows(x=[1]), partition_id="p")
        eventually(lambda: put.done() or max(server._controller.space.blocks.copy(), default=0) > 1)  # a second try
        limit_silence(client._session.backend, 600)
        os.kill(pid, signal.SIGCONT)
        assert client.get_data(put.result())["x"].tolist() == [1]


def test_a_client_gives_up_on_a_silent_unit_for_itself_alone(lone_unit):
    server, client, pid = lone_unit(unit_timeout_s=600)
    meta = client.put(rows(x=[1]), partition_id="p")
    strike(pid, signal.SIGSTOP)
    with tq.Client(server.address, unit_timeout_s=0.05) as hasty:
        with pytest.raises(ConnectionError):
            hasty.put(rows(x=[2]), partition_id="p", timeout_s=600)
        with pytest.raises(ConnectionError):
            hasty.get_data(meta)
    os.kill(pid, signal.SIGCONT)
    assert (client.get_data(meta)["x"].tolist(), client.get_stats()["rows"]) == ([1], {"p": 1})
    for _ in range(2):
        server.drop_units()
        assert (client.get_stats()["units"], client.get_stats()["lost_rows"]) == ({}, 1)


def test_a_put_passes_over_a_unit_that_has_just_died(start):
    server, client = start(capacity_bytes="1MiB")
    client.put(rows(x=[1]), partition_id="p")
    for _ in range(5):
        tq.StorageUnit(server.address).close()  # the emptiest, and so the first choice
        assert client.get_data(client.put(rows(x=[2]), partition_id="p"))["x"].tolist() == [2]


@pytest.mark.parametrize("seed", range(5))
def test_the_allocator_never_overlaps_and_merges_what_is_freed(seed):
    rng, allocator, taken = random.Random(seed), Allocator(1000), {}
    for _ in range(2000):
        if taken and rng.random() < 0.45:
            allocator.give(start := rng.choice(list(taken)), taken.pop(start))
        elif (start := allocator.take(size := rng.randint(1, 90))) is not None:
            assert start + size <= 1000 and all(s + n <= start or start + size <= s for s, n in taken.items())
            taken[start] = size
    for start, size in taken.items():
        allocator.give(start, size)
    assert allocator.take(1000) == 0
