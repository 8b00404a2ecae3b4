"""How many groups a second the control plane can steer, with 1,024 simulated rollout workers.

    python benchmarks/scale.py [WORKERS]

First the decisions alone: the real admission, ledger and queue controller, in one process on one core, where the
simulation's own time counts against them. Then the whole supervisor on one core, with its sockets and threads, while
another process plays the workers (see stand_ins.py).
"""

import heapq
import os
import random
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import msgspec
import psutil
from harness import machine
from stand_ins import Stage, settings_for

from tailrace.queue.control.controller import Controller
from tailrace.queue.layout import Column, Unit
from tailrace.queue.messages import Commit, Fetch, Locate
from tailrace.run import start
from tailrace.run.admission import Admission
from tailrace.run.rows import PARTITION
from tailrace.run.workers.leases import LEASE_S
from tailrace.rundir.ledger import Ledger

TARGET, GROUPS_PER_STEP, STALENESS = 2000, 1024, 2
RESPONSES = ["segments", "tokens", "responses", "rollout_logprobs"]


class Decisions:
    """Every request that a run makes of the controller for a group. Time passes only in the simulation."""

    def __init__(self, workers: int, steps: int) -> None:
        self.admission = Admission(GROUPS_PER_STEP, STALENESS, step=0, last_step=steps)
        self.ledger, self.queue = Ledger(), Controller()
        self.queue.space.join(Unit("unit", "host", 1 << 50))
        self.now, self.rng, self.lines = 0.0, random.Random(0), []
        self.idle, self.busy = deque(range(workers)), []
        self.groups, self.rows, self.began = {}, {}, {}  # by row, by group, and by row

    def put(self, fields: list[str], size: int, **request: object) -> list[int]:
        stored = self.queue.space.reserve(64 * size * len(fields), "host", new_rows="partition" in request)
        columns = {
            name: Column("value", "uint8", (), 1, [64 * (index * size + row) for row in range(size)], [64] * size)
            for index, name in enumerate(fields)
        }
        rows = self.queue.commit(Commit(size, stored.block, columns, **request), stored).rows
        self.queue.space.release(stored)
        return rows

    def take(self, task: str, fields: list[str], lease_s: float | None, holder: object = ""):
        if batch := self.queue.fetch(Fetch(PARTITION, task, fields, 1, 1, 0, lease_s, holder=str(holder)), self.now):
            self.queue.locate(Locate(batch.rows, fields))
        return batch

    def admit(self) -> None:
        if groups := [self.ledger.admit(len(self.lines) + index, 0) for index in range(self.admission.room())]:
            for group, row in zip(groups, self.put(["job"], len(groups), partition=PARTITION), strict=True):
                self.admission.admit(group)
                self.groups[row], self.rows[group] = group, row
        while self.idle and (batch := self.take("rollout", ["job"], LEASE_S, self.idle[0])):
            self.began[batch.rows[0]] = self.admission.version
            heapq.heappush(self.busy, (self.now + self.rng.lognormvariate(0, 0.5), self.idle.popleft(), batch))

    def finish_one(self) -> None:
        self.now, worker, batch = heapq.heappop(self.busy)
        self.queue.leases.expire(self.now)
        self.put(RESPONSES, 1, rows=batch.rows, leases=batch.leases, ack=True)
        self.idle.append(worker)
        batch = self.take("reward", ["job", "responses"], LEASE_S)
        self.put(["scores"], 1, rows=batch.rows, leases=batch.leases, ack=True)
        (row,) = self.take("judge", ["job", "scores", "rollout_logprobs"], None).rows
        entry = self.ledger[group := self.groups.pop(row)]
        entry.min_version, entry.max_version = self.began.pop(row), self.admission.version
        self.admission.finish(group, entry.min_version)

    def train(self) -> None:
        while not self.admission.expire() and (groups := self.admission.take_step(more_prompts=True)):
            self.queue.locate(Locate(rows := [self.rows.pop(group) for group in groups], ["job", *RESPONSES, "scores"]))
            self.queue.clear(rows)
            self.queue.space.accounts["unit"].garbage.clear()
            self.lines += self.ledger.commit(self.admission.step, groups)
            self.admission.version = self.admission.step


def decisions(workers: int, steps: int = 100) -> float:
    run, began = Decisions(workers, steps), time.perf_counter()
    while run.admission.step < steps:
        run.admit()
        run.finish_one()
        run.train()
    seconds = time.perf_counter() - began
    assert len(run.lines) == steps * GROUPS_PER_STEP and not (run.queue.table.rows or run.queue.space.blocks)
    assert all(line.step - 1 - line.min_version <= STALENESS for line in run.lines)
    return len(run.lines) / seconds


def supervisor(workers: int, cores: list[int], steps: int = 10) -> None:
    with tempfile.TemporaryDirectory() as folder, Stage(cores[-1]) as stage:
        settings = settings_for(Path(folder), workers, steps, STALENESS)
        start.train(settings, stage)
        ledger = (Path(settings.run_dir) / "ledger.jsonl").read_bytes().splitlines()
        assert len({msgspec.json.decode(line)["row"] for line in ledger}) == steps * workers
    resting, (seconds, busy) = stage.resting_share(), stage.between_steps(3, steps - 3)
    groups = (steps - 6) * workers
    each = (busy - resting * seconds) / groups
    print(f"whole supervisor: {resting:.0%} of its core with all workers at rest, and {each * 1e6:,.0f} us a group")
    print(f"  so at most {(1 - resting) / each:,.0f} groups/s; the stand-ins managed {groups / seconds:,.0f}")


def main() -> None:
    workers, cores = int(sys.argv[1]) if sys.argv[1:] else 1024, sorted(os.sched_getaffinity(0))
    print(f"{machine()}; {workers:,} rollout workers")
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores[:1])
    print(f"admission, ledger and controller: {decisions(workers):,.0f} groups/s (target {TARGET:,})", flush=True)
    supervisor(workers, cores)


if __name__ == "__main__":
    main()
