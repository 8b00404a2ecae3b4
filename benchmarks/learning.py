"""The time until the demo's held-out accuracy is 50%, beside TRL's GRPOTrainer with the same hyper-parameters.

    python benchmarks/learning.py [--seeds 0 1 2]

Accuracy is taken after every second step, from the built-in engine's greedy responses, and is not timed. TRL's clock
stops for it. An asynchronous run cannot be stopped so, and is made twice: one run finds the step, and another, which
does not validate, is timed up to that step.
"""

import _thread
import argparse
import contextlib
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from floor import TRAINING, operations, peak_rate
from harness import CPU, DTYPE, MODEL, launched, machine, run_side, step_ended
from trl_peer import train_with_trl

import tailrace
from tailrace.config import load_settings
from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import Request, complete
from tailrace.engine.sampler import Sampling
from tailrace.model.files import fetch_model, load_tokenizer, stop_tokens
from tailrace.model.tiers import load_model

RECIPES = Path(__file__).parents[1] / "recipes"
sys.path.append(str(RECIPES))
from demo import problems, reward  # noqa: E402

GOAL, TARGET, EVERY = 0.5, 8.0, 2
SETTINGS = load_settings(RECIPES / "demo.yaml")

Line = dict[str, Any]


def demo_until(reached: Callable[[Line], bool], folder: Path, seed: int, *, validate: bool) -> list[Line]:
    """The metrics up to the first line that is `reached`. Fewer `train.steps` would change the learning rate."""
    data = {name: folder / f"{name}.jsonl" for name in ["train", "val"][: 1 + validate]}
    for file, rows in zip(data.values(), problems(), strict=False):
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def lines() -> list[Line]:
        with contextlib.suppress(FileNotFoundError):
            return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().split("\n")[:-1]]
        return []

    def watch() -> None:
        while not any(map(reached, lines())):
            time.sleep(0.5)
        _thread.interrupt_main()

    threading.Thread(target=watch, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        more = [f"seed={seed}", f"train.eval_every={EVERY}", "device=cpu"]
        tailrace.train(RECIPES / "demo.yaml", *more, run_dir=folder, data=data, reward=reward)
    if not (last := next(filter(reached, lines()), None)):
        sys.exit(f"Tailrace did not reach {GOAL:.0%}")
    return [line for line in lines() if 0 < line["step"] <= last["step"]]


def find_step(arguments: argparse.Namespace, folder: Path) -> Line:
    last = demo_until(lambda line: line.get("val/score", 0) >= GOAL, folder, arguments.seed, validate=True)[-1]
    return {"step": last["step"], "accuracy": last["val/score"]}


def with_tailrace(arguments: argparse.Namespace, folder: Path) -> Line:
    lines = demo_until(lambda line: line["step"] == arguments.step, folder, arguments.seed, validate=False)
    seconds = lines[-1]["time_s"]
    start_s = step_ended(folder, arguments.step) - seconds - launched()
    return {"seconds": seconds, "start_s": start_s, "tokens": sum(line["response_tokens"] for line in lines)}


class Judge:
    def __init__(self) -> None:
        self._folder, self._rows = fetch_model(MODEL), problems()[1]
        self._tokenizer = load_tokenizer(self._folder)
        self.stops = stop_tokens(self._folder, self._tokenizer)
        self.prompts = self._tokenizer.apply_chat_template(chats(self._rows), add_generation_prompt=True)["input_ids"]

    def score(self, tokens: list[int], response: object) -> float:
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return reward(text, str(response), {"truncated": tokens[-1] not in self.stops})

    def accuracy(self, model: torch.nn.Module) -> float:
        engine = Engine(load_model(self._folder, DTYPE, CPU), kv_tokens=16384)
        engine.load(1, {name: weight.detach() for name, weight in model.named_parameters()})
        limit = SETTINGS.rollout.max_response_tokens
        requests = [Request(prompt, limit, Sampling(0.0), stop_tokens=self.stops) for prompt in self.prompts]
        responses = zip(complete(engine, requests), self._rows, strict=True)
        right = sum(self.score(response.tokens, row["answer"]) for response, row in responses)
        return right / len(self._rows)


def chats(rows: list[Line]) -> list[list[Line]]:
    return [[{"role": "user", "content": row["prompt"]}] for row in rows]


def with_trl(arguments: argparse.Namespace, folder: Path) -> Line:
    judge, rows, rollout, train = Judge(), problems()[0], SETTINGS.rollout, SETTINGS.train
    found: Line = {"seconds": 0.0, "tokens": 0, "accuracy": 0.0}

    def rewards(completion_ids: list[list[int]], response: list[int], **_: object) -> list[float]:
        found["tokens"] += sum(map(len, completion_ids))
        return list(map(judge.score, completion_ids, response))

    def after_step(step: int, model: torch.nn.Module) -> bool:
        if step:
            found["seconds"] += time.time() - found["resumed"]
        else:
            found["start_s"] = time.time() - launched()
        if step and step % EVERY == 0:
            found.update(step=step, accuracy=judge.accuracy(model))
            print(found)
        found["resumed"] = time.time()
        return found["accuracy"] >= GOAL

    train_with_trl(
        {"prompt": chats(rows), "answer": [row["answer"] for row in rows]},
        rewards,
        after_step,
        responses_per_step=train.groups_per_step * rollout.group_size,
        micro_batch=arguments.trl_batch,
        output_dir=str(folder),
        seed=arguments.seed,
        num_generations=rollout.group_size,
        max_completion_length=rollout.max_response_tokens,
        temperature=rollout.temperature,
        max_steps=train.steps,
        learning_rate=train.lr,
        lr_scheduler_type=train.lr_schedule,
        adam_beta1=train.betas[0],
        adam_beta2=train.betas[1],
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm,
    )
    return found


SIDES = {"search": find_step, "Tailrace": with_tailrace, "TRL": with_trl}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--trl-batch", type=int, default=8, help="answers in each of TRL's micro-batches")
    parser.add_argument("--side", choices=SIDES, help="run one side alone, and print its figures as JSON")
    parser.add_argument("--seed", type=int, default=0, help="of that side")
    parser.add_argument("--step", type=int, help="up to which Tailrace is timed")
    arguments = parser.parse_args()

    if arguments.side:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            result = SIDES[arguments.side](arguments, Path(folder))
        print(json.dumps(result))
        return

    rate, prompts = peak_rate(TRAINING), Judge().prompts
    step_prompts = SETTINGS.train.groups_per_step * sum(map(len, prompts)) / len(prompts)
    print(f"{machine('trl')}; products at up to {rate / 1e9:.0f} GFLOP/s")
    totals = {"Tailrace": torch.zeros(2), "TRL": torch.zeros(2)}
    for seed in arguments.seeds:
        side = [*sys.argv[1:], "--seed", str(seed), "--side"]
        ours = run_side(*side, "search", tuned=False)
        ours |= run_side(*side, "Tailrace", "--step", str(ours["step"]), tuned=False)
        for name, found in {"Tailrace": ours, "TRL": run_side(*side, "TRL", tuned=True)}.items():
            totals[name] += torch.tensor([found["seconds"], found["seconds"] + found["start_s"]])
            floor_s = 4 * operations(found["step"] * step_prompts, found["tokens"]) / rate
            print(
                f"seed {seed} {name:<8} {found['accuracy']:.0%} at step {found['step']:2}: {found['seconds']:4.0f} s, "
                f"{floor_s / found['seconds']:4.0%} of the floor's speed, after {found['start_s']:.0f} s of start-up",
                flush=True,
            )
    training, whole = totals["TRL"] / totals["Tailrace"]
    print(f"{training:.1f}x sooner, and {whole:.1f}x with start-up; target {TARGET:g}x")


if __name__ == "__main__":
    main()
