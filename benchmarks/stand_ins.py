"""A launcher whose workers are threads of a few other processes, and compute nothing.

They speak to the real supervisor as real workers do: signs of life, leases, rows through the real storage worker, and
a seat at the coordinator. A group has 8 responses of 500 tokens, and takes about a second.
"""

import json
import os
import pickle
import random
import socket
import sys
import threading
import time
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil
import torch

from tailrace.comm import WeightReceiver
from tailrace.config import load_settings
from tailrace.config.settings import Settings
from tailrace.device import ACCELERATORS
from tailrace.group import Group, Response, Segment
from tailrace.run.fleet.launcher import Machine
from tailrace.run.messages import Done, Train
from tailrace.run.plan import WEIGHTS
from tailrace.run.rows import connect, to_fields, without_text
from tailrace.run.workers import storage, watchdog
from tailrace.run.workers.leases import Leases
from tailrace.run.workers.link import Link
from tailrace.system.child import Child
from tailrace.system.resources import allow_many_connections

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import tiny

RESPONSES, TOKENS, REST_S = 8, 500, 10


def settings_for(folder: Path, workers: int, steps: int, staleness: int) -> Settings:
    rows = ({"prompt": "say " * 100 + str(row % 10), "answer": 1} for row in range(steps * workers))
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train = {"steps": steps, "groups_per_step": workers, "checkpoint_every": 0}
    places = {"run_dir": folder / "run", "data": folder / "train.jsonl", "model": tiny.save(folder / "model")}
    sizes = {"train": train, "rollout": {"workers": workers}, "max_staleness": staleness}
    return load_settings(places, sizes, "reward=numeric", "launcher=ray")  # so it looks for no device on this machine


def rollout(plan, link: Link) -> None:
    leases = Leases(connect(plan.queue_address), "rollout", ["job"], link.name)
    _seat = WeightReceiver(plan.comm_address, f"{WEIGHTS}/0")
    tokens = torch.ones(TOKENS, dtype=torch.int32)
    segments = [Segment(tokens[:100]), *(Segment(tokens, 0, index) for index in range(RESPONSES))]
    per_token = {"rollout_logprobs": torch.zeros(RESPONSES * TOKENS)}
    link.doing("idle", "waiting for prompts")
    for (row,) in leases.arrivals(lambda: 1, batches=1):
        link.doing("generating", "generating")
        job = row.job()
        time.sleep(random.lognormvariate(0, 0.3))
        response = Response(text="word" * TOKENS, length=TOKENS, versions=[(job.min_version, TOKENS)])
        leases.finish(row, to_fields(Group(job.prompt, [response] * RESPONSES, segments, per_token)))
        link.doing("idle", "waiting for prompts")


def reward(plan, link: Link) -> None:
    leases = Leases(connect(plan.queue_address), "reward", ["job", "responses"], link.name)
    link.doing("scoring", "scoring")
    for rows in leases.arrivals(lambda: 256, batches=1):
        for row in rows:
            for response in (responses := row.group().responses):
                response.reward = random.random()
            leases.finish(row, {"scores": list(map(without_text, responses))})


def trainer(plan, link: Link, others: list[Link], note) -> None:
    while len(others) < plan.settings.rollout.workers or not all(other._doing[1] == "idle" for other in others):
        time.sleep(1)
    for name in ("rest", "rested"):  # nothing is admitted until the trainer is ready
        time.sleep(REST_S)
        note(name)
    link.send(Done())
    for command in link.commands("scored groups"):
        if isinstance(command, Train):
            note(command.step)
        link.send(Done({"response_tokens": 1, "skipped": 0}))


def end_on_fault(hook) -> None:
    """Its signs of life would go on, and the supervisor would wait for the stand-in to start."""
    if not isinstance(hook.exc_value, OSError | EOFError):  # which is how a run's end reaches them
        sys.__excepthook__(*hook[:3])
        os._exit(1)


def perform(core: int, connection: Connection) -> None:
    os.sched_setaffinity(0, [core])
    allow_many_connections()
    sys.setswitchinterval(1)  # each thread that waits for the GIL wakes this often, and there are thousands
    threading.excepthook = end_on_fault
    watchdog.look = lambda *_: watchdog.Stuck(0, "")  # or each stand-in's every beat would go through all those threads
    supervisor, engines = psutil.Process().parents()[1], []

    def note(name: object) -> None:
        connection.send((name, (time.monotonic(), sum(supervisor.cpu_times()[:2]))))

    with socket.socket(fileno=os.dup(connection.fileno())) as parent:
        while True:
            _, (descriptor,), _, _ = socket.recv_fds(parent, 1, 1)
            role, plan = pickle.loads((own := Connection(descriptor)).recv_bytes())
            link = Link(own, plan.name)
            engines += [link] * (role == "rollout")
            loop = {
                "rollout": rollout,
                "reward": reward,
                "trainer": partial(trainer, others=engines, note=note),
                "storage": lambda plan, link: storage.work(plan, 0, link),
            }[role]
            threading.Thread(target=loop, args=(plan, link), daemon=True).start()


class StandIn:
    pid = 0

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def kill(self) -> str:
        return "was dismissed"


class Stage:
    kind, devices, interface = ACCELERATORS[0], None, "127.0.0.1"

    def __init__(self, core: int) -> None:
        self._children = {name: Child(partial(perform, core)) for name in ("rollout", "storage", "reward")}
        self._notes = {}

    def __enter__(self) -> "Stage":
        return self

    def __exit__(self, *_: object) -> None:
        while (connection := self._children["rollout"].connection).poll():
            self._notes.update([connection.recv()])
        for child in self._children.values():
            child.kill()

    def reserve(self, bundles) -> None:
        pass

    def lacks(self, bundle) -> bool:
        return False

    def start(self, worker_id, place, plan) -> tuple[StandIn, Machine]:
        ours, theirs = Pipe()
        child = self._children.get(worker_id.role, self._children["rollout"])
        with theirs, socket.socket(fileno=os.dup(child.connection.fileno())) as line:
            ours.send((worker_id.role, plan))
            socket.send_fds(line, [b"+"], [theirs.fileno()])
        return StandIn(ours), Machine(f"node {worker_id.rank // 8}", 64)

    def between_steps(self, first: object, last: object) -> tuple[float, float]:
        """Seconds by the clock, and of the supervisor's core."""
        return tuple(after - before for before, after in zip(self._notes[first], self._notes[last], strict=True))

    def resting_share(self) -> float:
        seconds, busy = self.between_steps("rest", "rested")
        return busy / seconds
