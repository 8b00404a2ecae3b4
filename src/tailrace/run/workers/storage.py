"""The storage worker: the queue's payloads, in a process that can be replaced."""

import contextlib
import time

from tailrace.queue import StorageUnit
from tailrace.run.plan import Plan
from tailrace.run.workers import watchdog
from tailrace.run.workers.link import Link


def work(plan: Plan, rank: int, link: Link) -> None:
    """It ends if the queue has given it up, as after a freeze. The supervisor then issues every group again."""
    with StorageUnit(plan.queue_address) as unit, contextlib.suppress(ConnectionError):
        link.doing("idle", "storing")
        while unit.wanted():
            watchdog.tick()
            time.sleep(0.5)
