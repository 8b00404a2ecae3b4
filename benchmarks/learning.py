"""The `learn` workload: the seconds until held-out accuracy reaches a goal, as the median over seeds.

    python benchmarks/learning.py [--task lists] [--against COMMIT] [--sides Tailrace TRL]

Every side has the demo's settings. After every second step all its processes are stopped, and so is its clock, while
the same judge scores the trainer's weights by their greedy responses. Each run is appended to `--results`, and one that
is already there, with the same code, options and machine, is not made again.

The floor is that of sampling and training on every response. Tailrace can be faster, since it computes shared tokens
once and leaves out the groups that have no advantage.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from floor import TRAINING, operations, peak_rate
from harness import CPU, DTYPE, MODEL, ROOT, machine
from ruamel.yaml import YAML
from sides import OURS, Run, Side, add_side_arguments, chosen_sides
from tasks import RECIPES, TASKS, Rows, Task

from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import Request, complete
from tailrace.engine.sampler import Sampling
from tailrace.model.files import fetch_model, load_tokenizer, stop_tokens
from tailrace.model.tiers import load_model

SETTINGS = YAML(typ="safe").load(RECIPES / "demo.yaml")
TARGETS = {"demo": "2x commit 2cff30a, and 8x TRL", "lists": "1.5x commit 2cff30a"}
EVERY = 2
# A pause must not outlast the leases on the rows of Tailrace's queue. So the judge takes this many problems in each,
# and the side runs for a moment between them, with its clock going.
AT_ONCE, BETWEEN_PAUSES_S = 50, 0.1

Result = dict[str, Any]


def with_messages(rows: Rows) -> Rows:
    return [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]


class Judge:
    def __init__(self, task: Task) -> None:
        self._reward, self._rows = task.reward, with_messages(task.problems()[1])
        self._tokenizer = load_tokenizer(folder := fetch_model(MODEL))
        self._stops = stop_tokens(folder, self._tokenizer)
        self._engine = Engine(load_model(folder, DTYPE, CPU), kv_tokens=8192)
        chats = [row["prompt"] for row in self._rows]
        self.prompts = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def accuracy(self, run: Run) -> float:
        with run.paused():
            self._engine.load(self._engine.version + 1, run.weights())
        limit, responses = SETTINGS["rollout"]["max_response_tokens"], []
        requests = [Request(prompt, limit, Sampling(0.0), stop_tokens=self._stops) for prompt in self.prompts]
        for first in range(0, len(requests), AT_ONCE):
            time.sleep(BETWEEN_PAUSES_S)
            with run.paused():
                responses += complete(self._engine, requests[first : first + AT_ONCE])
        return statistics.fmean(self._score(each.tokens, row) for each, row in zip(responses, self._rows, strict=True))

    def _score(self, tokens: list[int], row: dict[str, Any]) -> float:
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return self._reward(text, str(row["answer"]), {"truncated": tokens[-1] not in self._stops})


def learn(side: Side, task: Task, seed: int, judge: Judge) -> Result:
    """Train until the goal or the last step."""
    rate, tokens, curve = peak_rate(TRAINING), 0, []
    with Run(side, SETTINGS | {"seed": seed}, with_messages(task.problems()[0]), task.reward) as run:
        for step, step_tokens in run.steps():
            tokens += step_tokens
            if step % EVERY:
                continue
            seconds, start_s = run.seconds, run.began - run.launched
            accuracy = judge.accuracy(run)
            curve.append((step, round(seconds, 1), accuracy))
            print(f"  seed {seed}, {side.label}: {accuracy:.0%} at step {step}, {seconds:.0f} s", file=sys.stderr)
            if accuracy >= task.goal or step == SETTINGS["train"]["steps"]:
                break
    prompt_tokens = step * SETTINGS["train"]["groups_per_step"] * statistics.fmean(map(len, judge.prompts))
    floor_s = 4 * operations(prompt_tokens, tokens) / rate  # one pass to sample, and three to train
    found = {"reached": accuracy >= task.goal, "seconds": seconds, "start_s": start_s, "floor_s": floor_s}
    return found | {"curve": curve}


def median_seconds(results: list[Result], *, start_up: bool) -> tuple[float, bool]:
    """Also return whether it is only a lower bound, since runs that missed the goal would have taken longer still."""
    spent = [each["seconds"] + (each["start_s"] if start_up else 0) for each in results]
    needed = [seconds if each["reached"] else math.inf for seconds, each in zip(spent, results, strict=True)]
    median = statistics.median(needed)
    return (median, False) if median < math.inf else (statistics.median(spent), True)


def compare(ours: list[Result], theirs: list[Result], *, start_up: bool) -> str:
    (our_s, we_missed), (their_s, they_missed) = (median_seconds(each, start_up=start_up) for each in (ours, theirs))
    if we_missed and they_missed:
        return "unknown"
    return f"{'under ' if we_missed else 'over ' if they_missed else ''}{their_s / our_s:.2f}x"


def summarise(results: dict[str, list[Result]]) -> None:
    for name, own in results.items():
        seconds, missed = median_seconds(own, start_up=False)
        share = sum(each["floor_s"] for each in own) / sum(each["seconds"] for each in own)
        reached = sum(each["reached"] for each in own)
        line = f"{name:<9} median {'over ' if missed else ''}{seconds:.0f} s; "
        line += f"{reached} of {len(own)} reached the goal; {share:.0%} of the floor's speed"
        if name != OURS and OURS in results:
            alone, whole = (compare(results[OURS], own, start_up=start_up) for start_up in (False, True))
            line += f"; {OURS}'s speed-up is {alone}, and with start-up {whole}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=TASKS, default="demo")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--results", type=Path, default=ROOT / "runs/learning.jsonl")
    add_side_arguments(parser)
    arguments = parser.parse_args()

    task, file = TASKS[arguments.task], arguments.results
    file.parent.mkdir(parents=True, exist_ok=True)
    earlier = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
    with chosen_sides(arguments) as sides:
        print(f"{machine()}\nThe task is {arguments.task}, and the goal {task.goal:.0%}.")
        judge, results = Judge(task), defaultdict(list)
        for seed, side in itertools.product(arguments.seeds, sides):
            key = {"task": arguments.task, "goal": task.goal, "settings": SETTINGS, "seed": seed}
            key |= {"side": side.label, "code": side.code, "machine": machine()}
            result = next((each for each in earlier if each["key"] == key), None)
            note = " (an earlier run)" if result else ""
            if not result:
                result = {"key": key, **learn(side, task, seed, judge)}
                with file.open("a") as lines:
                    lines.write(json.dumps(result) + "\n")
            results[side.name].append(result)
            step, seconds, accuracy = result["curve"][-1]
            print(
                f"seed {seed} {side.label:<9} {'reached' if result['reached'] else 'MISSED'}: {accuracy:.0%} at step "
                f"{step}, {seconds:.0f} s after {result['start_s']:.0f} s of start-up{note}",
                flush=True,
            )
    summarise(results)
    print(f"Targets: {TARGETS[arguments.task]}")


if __name__ == "__main__":
    main()
