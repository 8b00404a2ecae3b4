"""A process that calls `init()` attaches to the queue of its ancestors, or of its Ray cluster."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tailrace.queue as tq
from tailrace.queue.pool import parse_address
from tailrace.system.resources import RAY_FULL_PRIORITY
from tests import services
from tests.queue.common import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
forks = multiprocessing.get_context("fork")


def put(key):
    tq.init()
    tq.kv_put(key, "p", {"x": 1})


def keys():
    return sorted(tq.kv_list().get("p", ()))


def run(job):
    (child := forks.Process(target=job)).start()
    child.join()
    assert child.exitcode == 0


def test_a_program_that_is_run_attaches_with_no_secret_in_its_environment(init):
    secret = parse_address(init()["address"])[0].hex()
    assert not any(secret in value for value in os.environ.values())
    script = "import tailrace.queue as tq; tq.init(); tq.kv_put('a', 'p', {'x': 1}); tq.close()"
    kept = {name: value for name, value in os.environ.items() if "QUEUE" not in name}
    subprocess.run(["sh", "-c", '"$@"; exit $?', "-", sys.executable, "-c", script], env=kept, check=True)
    assert keys() == ["a"]


def test_a_pool_that_started_earlier_attaches_to_each_queue_in_turn(init):
    with forks.Pool(1) as pool:
        for key in "ab":
            init()
            pool.apply(put, [key])
            assert keys() == [key]
            tq.close()


def test_a_forked_child_can_close_and_attach_again_without_init(init):
    def job():
        tq.close()
        tq.kv_put("a", "p", {"x": 1})

    init()
    run(job)
    run(job)
    assert keys() == ["a"]


def test_an_orphan_attaches(init):
    def job():
        tq.close()
        parent = os.getpid()
        if not os.fork():
            eventually(lambda: os.getppid() != parent)
            put("orphan")
            os._exit(0)

    init()
    run(job)
    assert eventually(keys) == ["orphan"]


def test_a_queue_that_was_attached_to_is_passed_on(server, client, init):
    with forks.Pool(1) as pool:
        init(address=server.address)
        pool.apply(put, ["a"])
    assert list(client.kv_list()["p"]) == ["a"]


def test_a_closed_queue_is_no_longer_offered(init):
    before = dict(os.environ)
    with forks.Pool(1) as pool:
        closed = init()
        tq.close()
        assert dict(os.environ) == before
        assert pool.apply(tq.init) != closed


def test_only_its_owner_can_read_the_offer(init):
    init()
    (offer,) = (link for link in Path("/proc/self/fd").iterdir() if "address-of-queue" in str(link.resolve()))
    assert offer.stat().st_mode & 0o777 == 0o600


def test_without_proc_the_environment_has_the_address(init, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    assert init(capacity_bytes=0)["address"] == os.environ["TAILRACE_QUEUE_ADDRESS"]
    tq.close()
    assert "TAILRACE_QUEUE_ADDRESS" not in os.environ


def test_ray_workers_on_any_node_share_one_queue(need, init, monkeypatch):
    monkeypatch.setitem(sys.modules, "transfer_queue", tq)
    ray = need("ray")

    @ray.remote(num_cpus=0)
    class Worker:
        def __init__(self):
            from tailrace.queue.compat.discovery import family

            family.find = lambda: None  # this cluster descends from the test, which a real one does not

        def put(self, key):
            address = tq.init()["address"]
            tq.kv_put(key, "p", {"x": 1})
            return address

    init()  # before Ray, which tells it when it starts
    with services.ray_cluster(runtime_env=RAY_FULL_PRIORITY) as cluster:
        cluster.add_node(num_cpus=0, resources={"far": 1}, node_ip_address="127.0.0.2", object_store_memory=80 << 20)
        near, far = Worker.remote(), Worker.options(resources={"far": 1}).remote()
        for _ in range(2):
            ray.get([near.put.remote("a"), far.put.remote("b")])
            assert keys() == ["a", "b"]
            tq.close()
            init()
        controller = ray.get_actor("TransferQueueController", namespace="transfer_queue")
        assert ray.get(controller.get_config.remote()) == init()
        tq.close()

        for worker in (near, far):
            ray.get(worker.__ray_call__.remote(lambda _: tq.close()))
        assert len(set(ray.get([near.put.remote("c"), far.put.remote("d")]))) == 1  # both try to start it
        assert keys() == ["c", "d"]

        tq.close()
        for worker in (near, far):
            ray.get(worker.__ray_call__.remote(lambda _: tq.close()))
        foreign = ray.remote(num_cpus=0)(type("Controller", (), {"get_config": lambda _: None}))
        eventually(lambda: not ray.util.list_named_actors(all_namespaces=True))
        foreign = foreign.options(name="TransferQueueController", namespace="transfer_queue").remote()
        assert "@127.0.0.2:" in ray.get(far.put.remote("e"))  # as verl's task runner starts it
        assert keys() == ["e"]
        tq.close()
