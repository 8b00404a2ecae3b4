"""What the pool does for any service. The tests of rewards, tools and doctor cover it in use."""

import os
import time
from contextlib import closing
from functools import partial

from tailrace.system.child import setting_up
from tailrace.usercode import worker
from tailrace.usercode.pool import Pool
from tailrace.usercode.scheduler import Policy
from tailrace.usercode.worker import Service
from tests.queue.common import eventually


def open_pool(handle):
    policy = Policy("code", 600, max_processes=2)
    return closing(Pool(lambda: Service(handle, str), policy, str, lambda request, failure: failure.kind))


def test_a_process_that_freezes_halfway_through_a_message_holds_up_nothing(tmp_path):
    def handle(request):
        if request == "freeze":
            os.write(worker._pool.fileno(), b"\0\0\1\0half")
            (tmp_path / "frozen").touch()
            time.sleep(600)
        return request

    with open_pool(handle) as pool:
        frozen = pool.submit("freeze")
        eventually((tmp_path / "frozen").exists)
        assert pool.submit("well").result(60) == "well"
    assert frozen.result(0) == pool.submit("late").result(0) == "closed"


def test_its_processes_are_set_up_as_the_children_of_the_thread_that_made_it():
    with setting_up(partial(os.chdir, "/")), open_pool(lambda _: os.path.realpath(".")) as pool:
        assert pool.submit("").result(60) == "/"
