"""Real runs of a tiny model, with every worker in its own process."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid

import psutil

TIMING = ("time_s", "step_time_s", "tokens_per_s", "rollout/tokens_per_s", "idle/trainer", "idle/rollout")
TIMING += ("queue/unfinished", "queue/ready", "queue/bytes")
REWARDS = '''
import asyncio, os, pathlib, zlib

def varied(solution_str):
    return zlib.crc32(solution_str.encode()) % 1000 / 1000

async def gated(solution_str, extra_info, data_source):
    """Waits for as long as there is a file hold-ROW or hold-SOURCE beside this one."""
    here = pathlib.Path(__file__).parent
    while (here / f"hold-{extra_info['index']}").exists() or (here / f"hold-{data_source}").exists():
        await asyncio.sleep(0.02)
    return varied(solution_str)

async def paced(solution_str, data_source):
    """Slow for as long as there is a file hold-pace."""
    if data_source == "train" and (pathlib.Path(__file__).parent / "hold-pace").exists():
        await asyncio.sleep(0.4)
    return varied(solution_str)

def odd_rows_have_no_signal(solution_str, extra_info):
    return 0.0 if extra_info["index"] % 2 else varied(solution_str)

def while_up(solution_str):
    """Like a service, which is down for as long as there is a file hold-down."""
    if (pathlib.Path(__file__).parent / "hold-down").exists():
        raise ConnectionError("the service is down")
    return varied(solution_str)

def broken(solution_str):
    return {}["no such key"]
'''


def untimed(lines):
    return [{key: value for key, value in line.items() if key not in TIMING} for line in lines]


class Run:
    def __init__(self, folder, model):
        self.folder, self.dir, self._mark, self._processes = folder, folder / "run", uuid.uuid4().hex, []
        self.model = model
        self._environment = {"TAILRACE_TEST_RUN": self._mark}
        (folder / "rewards.py").write_text(REWARDS)
        self.write_prompts("train", range(12))
        self.write_prompts("val", range(100, 104))
        self.words = [
            f"run_dir={self.dir}",
            f"model.path={model}",
            "model.dtype=float32",
            "device=cpu",
            f"data.train={folder / 'train.jsonl'}",
            self.reward("varied"),
            "rollout.group_size=4",
            "rollout.max_response_tokens=8",
            "train.groups_per_step=2",
            "train.lr=1e-3",
        ]
        self.validating = f"data.val={folder / 'val.jsonl'}"

    def move_to(self, disk):
        self.dir = disk / "run"
        self.words[0] = f"run_dir={self.dir}"

    def write_prompts(self, name, indexes):
        rows = [{"prompt": f"say {n % 10}", "answer": n % 10, "index": n, "data_source": name} for n in indexes]
        (self.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def reward(self, name):
        return f"reward.function={self.folder / 'rewards.py'}:{name}"

    def hold(self, name):
        (gate := self.folder / f"hold-{name}").touch()
        return gate

    def start(self, *words, command="train", stdout=subprocess.PIPE):
        process = subprocess.Popen(
            [sys.executable, "-m", "tailrace", command, *self.words, *words],
            stdout=stdout,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | self._environment,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def end(self, process, status):
        """Wait for the exit status and for every process of the run to be gone, and return the output."""
        output = "" if not process.stdout or process.stdout.closed else process.communicate(timeout=200)[0]
        process.wait(200)
        assert process.returncode == status, output
        self.until(lambda: not self._survivors(), alive=False)
        return output

    def train(self, *words, status=0):
        return self.end(self.start(*words), status)

    def until(self, condition, alive=True):
        deadline = time.monotonic() + 120
        while not condition():
            assert not alive or self._processes[-1].poll() is None, self._processes[-1].communicate()[0]
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def lines(self, name):
        file = self.dir / f"{name}.jsonl"
        return [json.loads(line) for line in (file.read_text() if file.exists() else "").split("\n")[:-1]]

    def steps(self):
        return [line for line in self.lines("metrics") if line["step"]]

    def pid(self, role, rank=0):
        workers = json.loads((self.dir / "workers.json").read_text())
        return next((w["pid"] for w in workers if (w["role"], w["rank"]) == (role, rank)), None)

    def trained_rows(self):
        assert {entry["outcome"] for entry in self.lines("ledger")} == {"trained"}
        return sorted(entry["row"] for entry in self.lines("ledger"))

    def exported_step(self):
        return json.loads((self.dir / "model/tailrace.json").read_text())["step"]

    def saved_steps(self):
        return sorted(int(folder.name[5:]) for folder in self.dir.glob("checkpoints/step-??????"))

    def inject(self, code):
        """Runs the code at the start of each Python process of the runs that `start` begins from now on."""
        (folder := self.folder / "injected").mkdir(exist_ok=True)
        with (folder / "sitecustomize.py").open("a") as file:
            file.write(textwrap.dedent(code))
        self._environment["PYTHONPATH"] = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])

    def advance(self, steps):
        goal = len(self.steps()) + steps
        self.until(lambda: len(self.steps()) >= goal)

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def _survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.environ().get("TAILRACE_TEST_RUN") == self._mark)
        return found
