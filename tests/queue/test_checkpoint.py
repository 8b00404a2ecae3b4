import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import tailrace.queue as tq
from tailrace.queue import checkpoint
from tailrace.queue.pool import parse_address
from tests.queue.common import eventually, jagged, kibibytes, rows, stack, take


def fill(client):
    """What the checkpoint in format-1/ was saved from."""
    fields = {"x": torch.arange(4), "tokens": jagged(*(torch.arange(n) for n in range(4))), "text": stack(*"abcd")}
    client.put(TensorDict(fields, [4]), partition_id="p", custom_meta=[{"n": n} for n in range(4)])
    take(client)
    client.nack(take(client, lease_s=60, max_attempts=1))
    take(client, lease_s=60)
    client.put(rows(y=[7]), client.kv_retrieve_meta("key", "q", create=True))


def assert_restored(client):
    assert client.get_failed_rows("t", "p").custom_meta == [{"n": 1}]
    meta = take(client, 4, ["x", "tokens", "text"], min_size=1)  # the row that was on lease, and the untaken one
    data = client.get_data(meta)
    assert (data["x"].tolist(), data["tokens"][1].tolist(), list(data["text"])) == ([2, 3], [0, 1, 2], ["c", "d"])
    assert client.get_data(client.kv_retrieve_meta("key", "q"))["y"].tolist() == [7]


def test_a_new_queue_goes_on_where_the_old_one_was(start, tmp_path):
    (_, old), (_, new) = start(), start()
    fill(old)
    old.save_checkpoint(tmp_path, metadata={"step": 3})
    assert new.load_checkpoint(tmp_path) == {"step": 3}
    assert_restored(new)
    assert new.get_stats()["bytes"] == old.get_stats()["bytes"]
    assert new.get_data(old.get_meta(["x"], 0, "p", "force_fetch"))["x"].tolist() == [0, 1, 2, 3]
    assert new.put(rows(x=[9]), partition_id="p").global_indexes == [5]


def test_format_1_still_loads(client):
    client.load_checkpoint(Path(__file__).with_name("format-1"))
    assert_restored(client)


def test_loading_never_gives_an_old_id_to_another_row(start, tmp_path):
    (_, saver), (_, other) = start(), start()
    fill(saver)
    saver.save_checkpoint(tmp_path)
    for client in (saver, other):
        stale = client.put(rows(x=[99]), partition_id="later")
        client.load_checkpoint(tmp_path)
        client.put(rows(x=[100]), partition_id="new")
        with pytest.raises(tq.RowGone):
            client.get_data(stale)
        assert_restored(client)


def test_the_default_queue_saves_its_samplers_memory(init, tmp_path):
    for loading in (False, True):
        init(sampler="RankAwareSampler")
        if loading:
            tq.load_checkpoint(tmp_path)
        else:
            tq.get_client().put(rows(x=range(4)), partition_id="p")
        assert take(tq.get_client(), 2, sampling_config={"dp_rank": 0, "batch_index": 0}).global_indexes == [0, 1]
        tq.save_checkpoint(tmp_path, include_storage=False)
        tq.close()


def test_a_checkpoint_is_one_instant_while_writers_go_on(start, tmp_path):
    """Each writer keeps a window of consecutive numbers, and rewrites two rows together."""
    (_, client), stop = start(capacity_bytes="16MiB"), threading.Event()

    def write(name):
        pair, window, n = client.put(kibibytes(70, 2, 0), partition_id=f"pair-{name}"), [], 0
        while not stop.is_set():
            n += 1
            client.put(kibibytes(70, 2, n % 256), pair)
            window.append(client.put(kibibytes(70, 1, n % 256).set("n", torch.tensor([n])), partition_id=name))
            if len(window) > 5:
                client.clear_samples(window.pop(0))

    with ThreadPoolExecutor(3) as threads:
        writers = [threads.submit(write, name) for name in "abc"]
        try:
            eventually(lambda: all(client.get_stats()["rows"].get(name, 0) >= 5 for name in "abc"))
            for number in range(10):
                client.save_checkpoint(tmp_path / str(number))
        finally:
            stop.set()
    assert [writer.result() for writer in writers] == [None] * 3
    for number in range(10):
        client.load_checkpoint(tmp_path / str(number))
        for name in "abc":
            window = client.get_rows(client.get_meta(["x", "n"], 0, name, "force_fetch"))
            pair = client.get_rows(client.get_meta(["x"], 0, f"pair-{name}", "force_fetch"))
            last = int(window[-1]["n"])
            assert [int(row["n"]) for row in window] in (
                list(range(last - 4, last + 1)),
                list(range(last - 5, last + 1)),
            )
            assert all((row["x"][:-1] == row["n"] % 256).all() for row in window)
            assert torch.cat([row["x"][:-1] for row in pair]).unique().tolist() in ([last % 256], [(last + 1) % 256])


def test_a_save_that_fails_leaves_the_one_before_and_other_files(client, tmp_path, monkeypatch):
    fill(client)
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        client.save_checkpoint(tmp_path)
    files = sorted(tmp_path.iterdir())
    assert [file.suffix for file in files].count(".bin") == 1

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    client.clear_partition("p")
    monkeypatch.setattr(checkpoint, "_contents", full_disk)
    with pytest.raises(OSError, match="No space"):
        client.save_checkpoint(tmp_path)
    assert sorted(tmp_path.iterdir()) == files
    client.load_checkpoint(tmp_path)
    assert_restored(client)
    client.clear_partition("p")
    client.clear_partition("q")
    eventually(lambda: client.get_stats()["bytes"] == 0)


def test_a_save_deletes_only_what_a_save_wrote(client, tmp_path):
    fill(client)
    client.save_checkpoint(tmp_path)
    (backup := tmp_path / "queue-0123456789abcdef.bin").write_text("mine")
    if not (child := os.fork()):
        checkpoint._contents = lambda *_: os._exit(0)  # as a kill in mid-save
        client.save_checkpoint(tmp_path)
    os.waitpid(child, 0)
    assert len(list(tmp_path.glob("*.bin"))) == 3
    client.load_checkpoint(tmp_path)
    client.save_checkpoint(tmp_path)
    current = tmp_path / json.loads((tmp_path / "queue.json").read_text())["file"]
    assert set(tmp_path.glob("*.bin")) == {backup, current}


@pytest.mark.parametrize("content", ['{"jobs": []}', '{"format": 2}'])
def test_a_save_replaces_no_manifest_that_it_cannot_read(client, tmp_path, content):
    (tmp_path / "queue.json").write_text(content)
    with pytest.raises(ValueError, match=r"queue\.json"):
        client.save_checkpoint(tmp_path)
    assert (tmp_path / "queue.json").read_text() == content


def test_a_checkpoint_holds_no_secret(server, client, tmp_path):
    fill(client)
    client.save_checkpoint(tmp_path)
    secret, saved = parse_address(server.address)[0], b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert secret not in saved and secret.hex().encode() not in saved


@pytest.mark.parametrize(
    ("damage", "message"), [("cut", "should have"), ("flip", "checksum"), ("json", "damaged"), ("newer", "format 2")]
)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(client, tmp_path, damage, message):
    fill(client)
    client.save_checkpoint(tmp_path)
    manifest, (data,) = tmp_path / "queue.json", tmp_path.glob("*.bin")
    file, content = {
        "cut": (data, data.read_bytes()[:-1]),
        "flip": (data, data.read_bytes()[:-1] + b"\1"),
        "json": (manifest, b"{"),
        "newer": (manifest, json.dumps({"format": 2}).encode()),
    }[damage]
    file.write_bytes(content)
    before = client.get_stats()
    with pytest.raises(ValueError, match=message):
        client.load_checkpoint(tmp_path)
    eventually(lambda: client.get_stats() == before)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        client.load_checkpoint(tmp_path / "elsewhere")


def test_the_number_of_puts_is_not_limited_by_the_size_of_a_message(client, tmp_path, monkeypatch):
    monkeypatch.setattr("tailrace.queue.wire.MAX_HEADER_BYTES", 2000)
    for value in range(200):
        client.put(rows(x=[value]), partition_id="p")
    client.save_controller_checkpoint(path=tmp_path)
    client.load_controller_checkpoint(path=tmp_path)
    assert client.get_stats()["rows"] == {"p": 200}


def test_rows_that_were_on_lease_are_promised_to_nobody(start, tmp_path):
    _, client = start(sampler="RankAwareSampler")
    client.put(rows(x=[1, 2]), partition_id="p")
    take(client, 2, sampling_config={"dp_rank": 0, "batch_index": 0}, lease_s=60)
    client.save_checkpoint(tmp_path)
    client.load_checkpoint(tmp_path)
    assert len(take(client, 2, sampling_config={"dp_rank": 0, "batch_index": 1}, timeout_s=0)) == 2


def test_a_waiter_that_was_refused_takes_nothing_from_the_last_checkpoint(server, client, start, tmp_path):
    client.put(rows(x=[1]), partition_id="p")
    take(client, lease_s=600)
    with ThreadPoolExecutor(1) as threads:
        refused = threads.submit(take, client)
        eventually(lambda: client.get_stats()["waiting"])
        server._freeze()
        assert isinstance(refused.exception(), ConnectionError)
    with server._changing():
        server._controller.leases.expire(time.monotonic() + 601)
    assert client.get_stats()["leases"]["expired"] == 1
    client.save_checkpoint(tmp_path)
    _, other = start()
    other.load_checkpoint(tmp_path)
    assert len(take(other, timeout_s=0)) == 1


def test_a_checkpoint_with_no_room_says_what_to_do(start, tmp_path):
    _, client = start(capacity_bytes="1MiB")
    client.put(kibibytes(600), partition_id="p")
    client.save_checkpoint(tmp_path)
    with pytest.raises(MemoryError, match="clear the partitions first"):
        client.load_checkpoint(tmp_path)
    client.clear_partition("p")
    client.load_checkpoint(tmp_path)
    assert client.get_stats()["rows"] == {"p": 1}
