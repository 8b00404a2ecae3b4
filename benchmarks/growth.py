"""How time and memory grow with the prompt, the response, the number of steps and the size of the data.

python benchmarks/growth.py gsm8k/train.parquet [--parts lengths steps window start]
"""

import argparse
import contextlib
import json
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from floor import TRAINING, operations, peak_rate
from harness import CPU, DTYPE, GROUP_SIZE, MODEL, launched, machine, memory, run_side, step_ended
from passes import made_up_group, median_seconds, training_pass
from rollout import with_tailrace
from tasks import arbitrary
from transformers import AutoConfig, AutoModelForCausalLM, MistralConfig

import tailrace
from tailrace.config.settings import Settings
from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import Request
from tailrace.model.files import fetch_model, load_tokenizer
from tailrace.model.tiers import load_model
from tailrace.system.resources import release_freed_memory
from tailrace.trainer.parts import Part

PROMPT, SHORT, LONG = 1024, 64, 640
STEPS, WINDOW, ROWS = 500, 128, 2_000_000
SHARING_TARGET, START_TARGET_S = 4.0, 5.0


def group_operations(length: int) -> float:
    pairs = PROMPT**2 / 2 + GROUP_SIZE * length * (PROMPT + length / 2)
    return operations(PROMPT, GROUP_SIZE * length, pairs)


def lengths(_: str, __: Path) -> list[str]:
    short, long = (made_up_group(PROMPT, [length] * GROUP_SIZE) for length in (SHORT, LONG))
    backward = training_pass(load_model(fetch_model(MODEL), torch.float32, CPU), DTYPE)
    model, default = load_model(fetch_model(MODEL), DTYPE, CPU), Settings().train.pass_tokens
    backward([long], long.tokens)  # so that none of them pays for new memory
    jobs = {
        "shared": partial(backward, [short], default),
        # Each has a pass of its own, since the trainer would merge their prompts.
        "apart": lambda: [backward([Part(short.group, own)], default) for own in short.by_response],
        "long": partial(backward, [long], long.tokens),
        "split": partial(backward, [long], default),
        "sample": with_tailrace(model, [short.group.prompt.tokens], SHORT),
        "sample long": with_tailrace(model, [short.group.prompt.tokens], LONG),
    }
    s, needed = median_seconds(jobs, 2), group_operations(LONG) / group_operations(SHORT)
    floor_s = [3 * group_operations(length) / peak_rate(TRAINING) for length in (SHORT, LONG)]
    # A decode step reads all the weights for 8 rows, so that the steps count and not their arithmetic.
    prefill_s = operations(PROMPT, 0, PROMPT**2 / 2) / peak_rate(TRAINING)
    decode_s = [(group_operations(n) - group_operations(0)) / peak_rate(GROUP_SIZE) for n in (SHORT, LONG)]
    return [
        f"Training on {SHORT}-token answers: {s['shared']:.1f} s, {floor_s[0] / s['shared']:.0%} of the floor's speed. "
        f"{s['apart'] / s['shared']:.2f}x faster than with no sharing; target {SHARING_TARGET:g}x",
        f"On {LONG}-token answers: {s['long'] / s['shared']:.2f}x the time for {needed:.2f}x the arithmetic, "
        f"{floor_s[1] / s['long']:.0%} of the floor's speed",
        f"The same, split into micro-batches of {default} tokens: {s['split'] / s['shared']:.2f}x the time",
        f"Sampling them: {s['sample']:.1f} s, and then {s['sample long'] / s['sample']:.2f}x the time, where the floor "
        f"grows {(prefill_s + decode_s[1]) / (prefill_s + decode_s[0]):.2f}x",
    ]


def random_model(folder: Path, **changes: Any) -> Path:
    """Of the benchmarks' model's shape, and with its tokenizer."""
    source = AutoConfig.from_pretrained(fetch_model(MODEL))
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings"]
    shape = {name: getattr(source, name) for name in [*names, "num_attention_heads", "num_key_value_heads"]}
    AutoModelForCausalLM.from_config(MistralConfig(**shape | changes), dtype=DTYPE).save_pretrained(folder)
    load_tokenizer(fetch_model(MODEL)).save_pretrained(folder)
    return folder


def run(data: str | Path, folder: Path, model: str | Path, count: int, tokens: int) -> None:
    tailrace.train(
        run_dir=folder,
        device="cpu",
        model=str(model),
        data={"train": data},
        reward={"function": arbitrary, "workers": 1},
        rollout={"group_size": 4, "max_response_tokens": tokens},
        train={"steps": count, "groups_per_step": 2},
    )


def steps(data: str, folder: Path) -> list[str]:
    """A whole run, with its checkpoints, on a narrow model of four layers."""
    model = random_model(folder / "small", hidden_size=144, intermediate_size=384, num_hidden_layers=4)
    readings, ended = [], threading.Event()

    def watch() -> None:
        while not ended.wait(1):
            readings.append((time.time(), memory(psutil.Process())))

    threading.Thread(target=watch, daemon=True).start()
    run(data, folder / "run", model, STEPS + 1, 16)
    ended.set()
    ends = [step_ended(folder / "run", step or 1) for step in range(0, STEPS + 1, STEPS // 5)]
    peaks = [max(size for when, size in readings if ends[n] < when < ends[n + 1]) for n in range(5)]
    return [f"Peak memory in each fifth of {STEPS} steps: {', '.join(f'{peak / 1e6:.0f}' for peak in peaks)} MB"]


def window(_: str, folder: Path) -> list[str]:
    """Freed memory is handed back before each reading, or growth could hide in it."""
    lines = []
    for size in (WINDOW, None):
        model = load_model(random_model(folder / str(size), sliding_window=size), DTYPE, CPU)
        engine = Engine(model, kv_tokens=(GROUP_SIZE + 1) * 11 * WINDOW)
        for index in range(GROUP_SIZE):
            engine.add(Request(list(range(WINDOW)), 11 * WINDOW, seed=f"/{index}"))
        readings = []
        for _ in range(10):
            for _ in range(WINDOW):
                engine.step()
            release_freed_memory()
            readings.append(psutil.Process().memory_info().rss / 1e6)
        lines.append(f"From {WINDOW} to {10 * WINDOW} tokens with window {size}: {readings[-1] - readings[0]:+.0f} MB")
    return lines


def first_step(data: str, folder: Path) -> float:
    run(data, folder, MODEL, 1, 2)
    return step_ended(folder, 1) - launched()


def start(data: str, folder: Path) -> list[str]:
    """The large file is the small one over and over, with no dictionary that could find that out."""
    table, large = pq.read_table(data), str(folder / "large.parquet")
    pq.write_table(pa.concat_tables([table] * (ROWS // len(table) + 1))[:ROWS], large, use_dictionary=False)
    times = [[run_side(file, "--part", "first_step", tuned=False)["found"] for file in (data, large)] for _ in range(3)]
    small_s, large_s = torch.tensor(times).median(0).values
    return [
        f"From launch to the end of step 1: {small_s:.1f} s with {len(table):,} rows, and {large_s - small_s:.1f} s "
        f"more with {ROWS:,} ({Path(large).stat().st_size / 1e6:.0f} MB); target {START_TARGET_S:g} s"
    ]


PARTS = {part.__name__: part for part in (lengths, steps, window, start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's training split, as parquet in verl's layout")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--part", help="run it in this process, and print JSON")
    arguments = parser.parse_args()

    if arguments.part:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            found = (PARTS | {"first_step": first_step})[arguments.part](arguments.data, Path(folder))
        print(json.dumps({"found": found}))
        return
    print(machine())
    for name in arguments.parts:
        found = run_side(arguments.data, "--part", name, tuned=name == "lengths")["found"]
        print(*found, sep="\n", flush=True)


if __name__ == "__main__":
    main()
