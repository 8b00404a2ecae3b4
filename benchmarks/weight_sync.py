"""Weight sync for SmolLM2-135M in bfloat16 at lr 1e-6: the size of a delta, and the pause in decoding.

    python benchmarks/weight_sync.py gsm8k/train.parquet

A trainer in another process takes real steps on real responses and publishes each. The engine decodes 32 responses all
the while, as a rollout worker does. Each side has half the cores.
"""

import argparse
import gc
import json
import multiprocessing
import statistics
import sys
import threading
import time
import zlib
from collections.abc import Mapping
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from harness import CPU, GROUP_SIZE, MODEL, NEW_TOKENS, PROMPTS, machine, run_side, tokenised

from tailrace.comm import Coordinator, WeightPublisher, WeightReceiver
from tailrace.comm.deltas import Update
from tailrace.config.settings import Settings
from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import Request
from tailrace.group import Group, Prompt, Response
from tailrace.model.files import fetch_model
from tailrace.model.tiers import load_model
from tailrace.run.workers.rollout import follow_weights
from tailrace.system.resources import usable_cores
from tailrace.trainer.policy import Policy
from tailrace.trainer.step import Trainer

TARGET_SHARE, TARGET_STEPS, STEPS, LR = 0.03, 3.0, 5, 1e-6


def checksums(weights: Mapping[str, torch.Tensor]) -> dict[str, int]:
    return {name: zlib.crc32(weight.detach().view(torch.uint8).numpy()) for name, weight in weights.items()}


def train(address: str, pipe: Any) -> None:
    torch.set_num_threads(max(1, usable_cores() // 2))
    policy = Policy(load_model(fetch_model(MODEL), torch.float32, CPU), torch.bfloat16, Settings())
    trainer = Trainer(policy, Settings())
    publisher = WeightPublisher(address, "weights")
    publisher.publish(1, policy.weights(), copy=policy.overwrites_weights)
    for version in range(2, STEPS + 2):
        prompt, responses = pipe.recv()
        group = Group(Prompt(0, prompt), [Response(reward=torch.rand(()).item()) for _ in responses])
        root = group.add_segment(torch.tensor(prompt))
        for index, response in enumerate(responses):
            group.add_segment(torch.tensor(response.tokens), root, index)
        group.per_token["rollout_logprobs"] = torch.cat([torch.tensor(each.logprobs) for each in responses])
        trainer.step([group], LR)
        publisher.publish(version, policy.weights(), copy=policy.overwrites_weights)
    pipe.send(checksums(policy.weights()))
    threading.Event().wait()


class Measured(WeightReceiver):
    def __init__(self, address: str) -> None:
        super().__init__(address, "weights")
        self.sizes: list[int] = []

    def receive(self, timeout_s: float = 600.0) -> Update:
        self.sizes.append((update := super().receive(timeout_s)).nbytes)
        return update


def measure(data: str) -> dict[str, Any]:
    (use_cores := partial(torch.set_num_threads, max(1, usable_cores() // 2)))()
    folder, address, (ours, theirs) = fetch_model(MODEL), Coordinator().address, multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=train, args=(address, theirs), daemon=True).start()
    prompts = tokenised(data, 99)
    engine = Engine(load_model(folder, torch.bfloat16, CPU), kv_tokens=8192)
    gc.freeze()  # as start_driver does
    receiver, swaps = Measured(address), SimpleQueue()
    threading.Thread(target=follow_weights, args=(receiver, engine, swaps.put, use_cores), daemon=True).start()
    gaps, sent = ([], []), 0  # until the first update, which is whole, is in; and from then on
    while engine.version <= STEPS:
        groups = []
        for _ in range(PROMPTS):
            prompt = prompts.pop()
            requests = [Request(prompt, NEW_TOKENS, seed=f"{len(prompts)}/{index}") for index in range(GROUP_SIZE)]
            groups.append((prompt, [engine.add(request) for request in requests]))
        while not all(sequence.under_way for sequence in engine.scheduler.sequences):
            engine.step()  # a prefill is no decode step
        finished = {}
        while engine.busy:
            began, version = time.perf_counter(), engine.version
            if not swaps.empty():
                swaps.get()()
            for completion in engine.step():
                finished[completion.id] = completion
                engine.release(completion.id)
            gaps[version > 0].append(time.perf_counter() - began)
        for prompt, ids in groups[: STEPS - sent]:
            sent += 1
            ours.send((prompt, [finished[id] for id in ids]))
    assert checksums(dict(engine.model.network.named_parameters())) == ours.recv()
    return {"sizes": receiver.sizes, "step_s": statistics.median(gaps[1]), "longest_s": list(map(max, gaps))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's training split, as parquet in verl's layout")
    parser.add_argument("--here", action="store_true", help="measure in this process as it is, and print JSON")
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps(measure(arguments.data)))
        return
    found: Any = run_side(*sys.argv[1:], "--here", tuned=True)
    (full, *deltas), step_s = found["sizes"], found["step_s"]
    print(machine())
    print(f"The engine's weights are bitwise the trainer's. The first update was whole: {full / 1e6:.0f} MB.")
    print("Deltas:", *(f"{size / full:.2%}" for size in deltas), f"  target {TARGET_SHARE:.0%}")
    whole, later = (seconds / step_s - 1 for seconds in found["longest_s"])
    print(f"A decode step takes {step_s * 1e3:.0f} ms. The longest took this many more:")
    print(f"{later:.1f} among the deltas, {whole:.1f} with the whole update   target {TARGET_STEPS:g}")


if __name__ == "__main__":
    main()
