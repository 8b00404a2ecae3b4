"""`tailrace queue serve` and `tailrace queue unit`, the settings and the metrics."""

import ctypes
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest
from filelock import FileLock
from prometheus_client.parser import text_string_to_metric_families

import tailrace.queue as tq
from tailrace.queue import serving
from tailrace.queue.compat.conf import read_conf
from tailrace.queue.serving import serve_queue
from tests.queue.common import eventually, kibibytes, rows, take


@pytest.fixture
def command(tmp_path):
    started = []

    def command(*words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(
            subprocess.Popen([sys.executable, "-m", "tailrace", "queue", *words], cwd=tmp_path, text=True, **pipes)
        )
        return started[-1]

    yield command
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_a_served_queue_keeps_its_rows_over_a_restart(command, tmp_path):
    (tmp_path / "queue.yaml").write_text("capacity_bytes: 0\npolling_mode: true\n")
    first, file = command("serve", "queue.yaml", "--checkpoint", "saved"), tmp_path / "queue.address"
    announced = first.stdout.readline()
    assert file.stat().st_mode & 0o777 == 0o600 and file.read_text()[5:37] not in announced
    unit, second = command("unit", "--capacity-bytes", "1MiB"), command("serve")
    with tq.Client(file.read_text()) as client:
        client.put(rows(x=[1, 2]), partition_id="p")
        assert (client.get_stats()["capacity_bytes"], len(client.get_meta(["x"], 3, "p"))) == (1 << 20, 0)
    assert (second.wait(), "queue that is running" in second.stderr.read()) == (2, True)
    first.send_signal(signal.SIGTERM)
    assert (first.wait(), unit.wait(), file.exists()) == (0, 0, False)
    assert "Saved 2 rows" in first.stdout.read()

    again = command("serve", "queue.yaml", "--checkpoint", "saved")
    assert "needs more storage" in again.stdout.readline()
    with tq.Client(file.read_text()) as client:
        with pytest.raises(ConnectionError, match="waiting for storage units"):
            take(client, 2)
        with tq.StorageUnit(file.read_text(), capacity_bytes="1MiB"):
            assert "Serving" in again.stdout.readline()
            assert client.get_data(take(client, 2))["x"].tolist() == [1, 2]


@pytest.mark.slow
def test_a_unit_that_dies_before_the_last_save_loses_only_its_own_rows(command, client, tmp_path):
    server = command("serve", "capacity_bytes=1MiB", "--checkpoint", "saved")
    server.stdout.readline()
    address = (tmp_path / "queue.address").read_text()
    with tq.StorageUnit(address, capacity_bytes="1MiB"), tq.Client(address) as writer:
        for _ in range(2):
            writer.put(kibibytes(100), partition_id="p")
    server.send_signal(signal.SIGTERM)
    assert (server.wait(), "of which 1 lack fields" in server.stdout.read()) == (0, True)
    client.load_checkpoint(tmp_path / "saved")
    assert (len(take(client, 2, min_size=1)), len(client.get_lost_rows("p"))) == (1, 1)


@pytest.fixture
def serve(tmp_path):
    """serve(job) -> a forked process that does it, by default serving a queue, and the lines that it prints."""
    started = []

    def queue():
        serve_queue(read_conf({"capacity_bytes": "4MiB"}), tmp_path / "queue.address", tmp_path / "saved")

    def serve(job=queue):
        def redirected():
            os.close(read_end)
            os.dup2(write_end, 1)
            os.dup2(write_end, 2)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            job()

        read_end, write_end = os.pipe()
        (process := multiprocessing.get_context("fork").Process(target=redirected)).start()
        os.close(write_end)
        started.append((process, lines := os.fdopen(read_end)))
        assert lines.readline().startswith(("Serving", "Storing"))
        return process, lines

    yield serve
    for process, lines in started:
        process.kill()
        process.join()
        lines.close()


@pytest.fixture
def attach(tmp_path):
    return lambda: tq.Client((tmp_path / "queue.address").read_text())


def saved_values(folder):
    with tq.Server() as server, tq.Client(server.address) as client:
        client.load_checkpoint(folder)
        return [int(row["x"][0]) for row in client.get_rows(take(client, 9, min_size=1, timeout_s=0))]


def status(process):
    process.join()
    return process.exitcode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_no_signal_cuts_the_last_save_short(serve, attach, tmp_path, number):
    server, lines = serve()
    with attach() as client:
        client.put(kibibytes(100, value=7), partition_id="p")
    with FileLock(tmp_path / "saved/queue.lock"):  # holds the save up
        os.kill(server.pid, number)
        assert lines.readline().startswith("Saving")
        lines.close()  # as a terminal that has hung up
        for again in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            os.kill(server.pid, again)
    assert (status(server), saved_values(tmp_path / "saved")) == (0, [7])


def test_a_server_that_cannot_save_stays_up_and_says_so(serve, attach, tmp_path):
    server, lines = serve()
    with attach() as client:
        client.put(kibibytes(100, value=1), partition_id="p")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (4096, limits[1]))
        server.terminate()
        assert lines.readline().startswith("Saving")
        assert re.search("could not save.*File too large.*still serving", lines.readline())
    assert not list((tmp_path / "saved").glob("*.bin"))
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, limits)
    with attach() as client:
        client.put(kibibytes(100, value=2), partition_id="p")
    server.terminate()
    assert (status(server), saved_values(tmp_path / "saved")) == (0, [1, 2])


def test_a_second_server_on_the_folder_is_refused_until_the_first_has_died(serve, tmp_path):
    first, _ = serve()
    with pytest.raises(ValueError, match="another server keeps its checkpoint"):
        serve_queue(read_conf({}), tmp_path / "other.address", tmp_path / "saved")
    assert not (tmp_path / "other.address").exists()
    first.kill()
    first.join()
    serve()


def test_a_unit_that_is_signalled_with_the_server_stays_until_its_rows_are_saved(serve, attach, tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "_SAME_SIGNAL_S", 0)
    (server, lines), address = serve(), (tmp_path / "queue.address").read_text()
    unit, _ = serve(lambda: serving.serve_unit(address, None, 0, 4 << 20))
    with attach() as client:
        for value in (1, 2):
            client.put(kibibytes(100, value=value), partition_id="p")
        assert list(client.get_stats()["units"].values()) == [100 << 10] * 2
    with FileLock(tmp_path / "saved/queue.lock"):
        server.terminate()
        lines.readline()
        unit.terminate()
        unit.join(1)  # only a unit that fails to stay ends this early
    assert (status(server), status(unit), saved_values(tmp_path / "saved")) == (0, 0, [1, 2])


def test_a_server_replaces_and_removes_no_file_but_its_own_address(serve, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for file in (notes, tmp_path):
        with pytest.raises(ValueError, match="not an address file"):
            serve_queue(read_conf({}), file, None)
    server, _ = serve()
    notes.replace(tmp_path / "queue.address")
    server.terminate()
    assert (status(server), (tmp_path / "queue.address").read_text()) == (0, "mine")
    assert {file.name for file in tmp_path.iterdir()} == {"queue.address", "saved"}


def test_a_server_stops_whichever_of_its_threads_is_given_the_signal(serve):
    server, _ = serve()
    thread = min(thread.id for thread in psutil.Process(server.pid).threads() if thread.id != server.pid)
    assert ctypes.CDLL(None).tgkill(server.pid, thread, signal.SIGTERM) == 0
    assert status(server) == 0


@pytest.mark.slow
def test_a_wrong_setting_suggests_the_right_one(command):
    process = command("serve", "capacity=1GB")
    assert (process.wait(), process.stderr.read()) == (
        2,
        "error: capacity is not a setting. Did you mean capacity_bytes?\n",
    )


def test_transfer_queues_configuration_is_understood(caplog, monkeypatch):
    monkeypatch.setenv("TQ_PRE_ALLOC_SAMPLE_NUM", "64")
    settings = read_conf(
        {
            "enable": True,
            "metrics": {"enabled": True, "port": 9000},
            "controller": {"sampler": "RankAwareSampler", "polling_mode": True, "zmq_info": None},
            "backend": {
                "storage_backend": "MooncakeStore",
                "SimpleStorage": {"num_data_storage_units": 8},
                "MooncakeStore": {"master_server_address": "head:1", "global_segment_size": 4096, "auto_init": True},
            },
        }
    )
    assert (settings.backend, settings.capacity, settings.mooncake.master_server_address) == (
        "mooncake",
        4096,
        "head:1",
    )
    assert (settings.sampler, settings.polling_mode, settings.metrics_port, settings.expected_rows) == (
        "RankAwareSampler",
        True,
        9000,
        64,
    )
    assert caplog.messages == ["these TransferQueue settings have no effect here: backend.MooncakeStore.auto_init"]
    for conf, message in [({"backend": {"storage_backend": "Yuanrong"}}, "Yuanrong"), ({"polling": True}, "polling")]:
        with pytest.raises(ValueError, match=message):
            read_conf(conf)


def test_a_process_attaches_by_the_environment(server, init, monkeypatch):
    monkeypatch.setenv("TAILRACE_QUEUE_ADDRESS", server.address)
    assert tq.kv_list() == {}
    assert init() == {"address": server.address}


def test_metrics_count_rows_bytes_requests_and_expiries(init):
    assert tq.get_metrics_endpoint() is None
    init(metrics_port=0)
    client, name = tq.get_client(), 'a "quoted"\nname'
    meta = client.put(kibibytes(1, size=4), partition_id=name)
    client.get_data(meta[:3])
    client.get_meta(["x"], 2, name, lease_s=0.01)
    eventually(lambda: client.get_stats()["leases"]["expired"])
    with pytest.raises(TimeoutError):
        take(client, timeout_s=0)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{tq.get_metrics_endpoint()}/metrics"
    ) as page:
        families = text_string_to_metric_families(page.read().decode())
    found = {(s.name.removeprefix("tailrace_queue_"), *s.labels.values()): s.value for f in families for s in f.samples}
    expected = {
        ("rows", name): 4,
        ("bytes",): 4096,
        ("moved_bytes_total", "put"): 4096,
        ("moved_bytes_total", "get_data"): 3072,
        ("moved_rows_total", "get_meta"): 2,
        ("request_seconds_count", "get_meta"): 2,
        ("refusals_total", "get_meta"): 1,
        ("leases_total", "expired"): 2,
    }
    assert {key: found.get(key) for key in expected} == expected
