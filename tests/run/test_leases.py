from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tailrace.queue.client import Client
from tailrace.queue.server import Server
from tailrace.run.rows import PARTITION, read_rows, to_batch
from tailrace.run.workers.leases import Leases


@pytest.fixture
def client():
    with Server() as server, Client(server.address) as client:
        client.put(to_batch([{"prompt": torch.arange(n), "job": {"n": n}} for n in (1, 2)]), partition_id=PARTITION)
        yield client


def results(client, count):
    return [row.decode("result", str) for row in read_rows(client, client.get_meta(["result"], count, PARTITION))]


def test_a_lost_result_is_issued_again_and_its_late_arrival_changes_nothing(client):
    first, second = (Leases(client, "rollout", ["prompt", "job"], "a worker", lease_s=s) for s in (1.0, 10.0))
    done, lost = next(first.arrivals(lambda: 2, batches=1))
    first.finish(done, {"result": "first"})
    (again,) = next(second.arrivals(lambda: 2, batches=1))
    assert (again.decode("job", dict), again.fields["prompt"].tolist()) == ({"n": 2}, [0, 1])
    second.finish(again, {"result": "second"})
    first.finish(lost, {"result": "late"})
    assert results(client, 2) == ["first", "second"]


def test_a_slow_worker_keeps_its_rows_and_takes_no_more_than_its_limit(client):
    slow = Leases(client, "rollout", ["job"], "a worker", lease_s=1.0)
    arrivals = slow.arrivals(lambda: 1, batches=1)
    (row,) = next(arrivals)
    with ThreadPoolExecutor() as threads:
        following = threads.submit(next, arrivals)
        with pytest.raises(TimeoutError):
            following.result(timeout=2.5)
        slow.finish(row, {"result": "slow"})
        assert following.result(timeout=30)[0].decode("job", dict) == {"n": 2}
    assert results(client, 1) == ["slow"]


def test_a_result_waits_for_room_in_a_full_queue_and_is_not_made_twice(caplog):
    big = {"result": torch.zeros(600_000, dtype=torch.uint8)}
    with Server(capacity_bytes=1 << 20) as server, Client(server.address) as client, ThreadPoolExecutor() as threads:
        client.put(to_batch([{"job": 1}, {"job": 2}]), partition_id=PARTITION)
        leases = Leases(client, "rollout", ["job"], "a worker", lease_s=3.0)
        first, second = next(leases.arrivals(lambda: 2, batches=1))
        leases.finish(first, big)
        waiting = threads.submit(leases.finish, second, big)
        with pytest.raises(TimeoutError):
            waiting.result(timeout=3.5)
        client.clear_samples(first.meta)
        waiting.result(60)
        assert client.get_meta(["result"], 1, PARTITION).global_indexes == second.meta.global_indexes
    assert "the queue is full" in caplog.text
