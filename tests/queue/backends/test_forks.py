"""Mooncake and Ray do not survive a fork, and the child shares its parent's connections to them."""

import gc
import multiprocessing

import pytest

import tailrace.queue as tq
from tailrace.system.resources import RAY_FULL_PRIORITY
from tests.queue.common import kibibytes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def garbage_left_to_the_child():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def written(init, settings_of):
    """written(backend) -> a row of ones in this process's default queue."""

    def written(backend):
        init(**settings_of(backend), capacity_bytes="1MiB")
        return tq.get_client().put(kibibytes(128), partition_id="p")

    return written


def refused_in_a_fork(meta):
    def child():
        with pytest.raises(RuntimeError, match="forked process"):
            tq.get_client().get_data(meta)
        tq.close()
        gc.collect()

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(60)
    assert process.exitcode == 0 and tq.get_client().get_rows(meta)[0]["x"][0] == 1


def test_a_child_may_drop_its_mooncake_client(written):
    refused_in_a_fork(written("mooncake"))


def test_a_child_that_collects_garbage_leaves_its_parent_on_ray(written, need):
    meta, ray = written("ray"), need("ray")

    @ray.remote(num_cpus=0, runtime_env=RAY_FULL_PRIORITY)
    class Echo:
        def say(self, word):
            return word

    def said(word):
        cycle = [Echo.remote()]
        cycle.append(cycle)  # as when a traceback holds the frame that made an actor
        return ray.get(cycle[0].say.remote(word), timeout=120)

    assert said("before") == "before"
    refused_in_a_fork(meta)
    assert said("after") == "after"
