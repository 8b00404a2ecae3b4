import os
import threading

import psutil
import pytest

import tailrace.queue as tq
from tests.queue.common import eventually, kibibytes, take


def test_holders_have_the_priority_of_other_processes(start, settings_of, need):
    _, client = start(**settings_of("ray"), capacity_bytes="1MiB")
    ray = need("ray")
    holders = [ray.get_actor(name, "tailrace-queue") for name in client.get_stats()["units"]]
    assert set(ray.get([holder.__ray_call__.remote(lambda _: os.nice(0)) for holder in holders])) == {os.nice(0)}


def test_a_lost_node_loses_only_its_own_rows(cluster, start, settings_of):
    doomed = cluster.add_node(num_cpus=0, object_store_memory=80 << 20, node_ip_address="127.0.0.1")
    _, client = start(**settings_of("ray"), capacity_bytes="30MiB", unit_timeout_s=5)
    for value in range(3):
        client.put(kibibytes(200, value=value), partition_id="p", custom_meta=[{"value": value}])
    assert list(client.get_stats()["units"].values()) == [200 << 10] * 3
    cluster.remove_node(doomed, allow_graceful=False)
    lost = eventually(lambda: client.get_lost_rows("p"))
    with pytest.raises(tq.RowLost):
        client.get_data(lost)
    client.put(kibibytes(200, value=lost.custom_meta[0]["value"]), lost)
    assert [row["x"][0] for row in client.get_rows(take(client, 3))] == [0, 1, 2]


def test_direct_transport_goes_round_the_object_store(start, settings_of, need):
    server, client = start(**settings_of("ray direct"), capacity_bytes="8MiB")
    ray, meta = need("ray"), client.put(kibibytes(512), partition_id="p")
    (holder,) = (ray.get_actor(name, "tailrace-queue") for name, used in client.get_stats()["units"].items() if used)
    _, (reference,) = ray.get(holder.load.remote([(1, 0, 512 << 10)]))
    assert ray.experimental.get_object_locations([reference])[reference]["object_size"] < 64 << 10
    assert client.get_rows(meta)[0]["x"][0] == 1
    server.close()
    with pytest.raises(ray.exceptions.RayActorError):
        eventually(lambda: ray.get(holder.free.remote([])))


def test_direct_transport_leaves_no_thread_spinning(start, settings_of, need):
    _, client = start(**settings_of("ray direct"), capacity_bytes="8MiB")
    client.get_rows(client.put(kibibytes(512), partition_id="p"))
    ray = need("ray")
    holders = [ray.get_actor(name, "tailrace-queue") for name in client.get_stats()["units"]]
    pids = [os.getpid(), *ray.get([holder.__ray_call__.remote(lambda _: os.getpid()) for holder in holders])]
    awake = {thread.id for pid in pids for thread in psutil.Process(pid).threads()} - {threading.get_native_id()}

    def each_has_slept():
        awake.intersection_update([thread for thread in awake if is_running(thread)])
        return not awake

    eventually(each_has_slept)


def is_running(thread):
    try:
        return psutil.Process(thread).status() == psutil.STATUS_RUNNING
    except psutil.NoSuchProcess:
        return False
