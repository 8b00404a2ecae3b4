"""What the benchmarks share: the model, the prompts, a description of the machine, and its gauges."""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet
import torch

from tailrace.device import KINDS, choose_dtype, process_environment
from tailrace.model.files import fetch_model, load_tokenizer
from tailrace.system.resources import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP_SIZE, NEW_TOKENS = 4, 8, 128
CPU = torch.device("cpu")
DTYPE = choose_dtype("auto", CPU)  # for both sides: where bfloat16 is emulated, it would only handicap the peer


def conversations(path: str, count: int) -> list[list[dict[str, str]]]:
    """The first prompts of a parquet file in verl's layout."""
    return pyarrow.parquet.read_table(path, columns=["prompt"])["prompt"][:count].to_pylist()


def tokenised(path: str, count: int) -> list[list[int]]:
    tokenizer = load_tokenizer(fetch_model(MODEL))
    return tokenizer.apply_chat_template(conversations(path, count), add_generation_prompt=True)["input_ids"]


def machine(*packages: str) -> str:
    cpu = f"{usable_cores()} cores of {torch.cpu.get_capabilities()['cpu_name']}"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", *packages))
    return f"{cpu} ({torch.backends.cpu.get_cpu_capability()}), {str(DTYPE).removeprefix('torch.')}; {versions}"


def run_side(*arguments: str, tuned: bool, python: Sequence[str] = (sys.executable,)) -> dict[str, Any]:
    """Run this script again by itself. Returns the JSON of its last line, and its peak memory over all processes.

    `tuned` gives it the allocator settings that Tailrace gives its workers, which speed up a peer as well. If it
    reports the clock times of a `window`, the result also has the share of it for which each core was `idle`.
    """
    fetch_model(MODEL)
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "BENCHMARK_LAUNCHED": str(time.time())}
    if tuned:
        environment["GLIBC_TUNABLES"] = process_environment(KINDS["cpu"])["GLIBC_TUNABLES"]
    peak, times, idle = 0, [], []
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([*python, sys.argv[0], *arguments], stdout=output, env=environment)
        cores = process.cpu_affinity()
        while process.poll() is None:
            peak = max(peak, memory(process))
            times.append(time.time())
            idle.append([core.idle + core.iowait for core in psutil.cpu_times(percpu=True)])
            time.sleep(2)  # a reading walks every page table, so reading more often would slow what it measures
        if process.returncode:
            sys.exit(f"{' '.join(arguments)} failed")
        output.seek(0)
        result = {**json.loads(output.read().splitlines()[-1]), "gigabytes": peak / 1e9}
    if window := result.get("window"):
        ends = [np.interp(window, times, own) for own in np.array(idle).T[cores]]
        result["idle"] = [(last - first) / (window[1] - window[0]) for first, last in ends]
    return result


def launched() -> float:
    """The clock time at which `run_side` started this process."""
    return float(os.environ["BENCHMARK_LAUNCHED"])


def memory(process: psutil.Process) -> int:
    """With its descendants', and with shared pages counted once."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)])
    return 0


def step_ended(run_dir: str | Path, step: int) -> float:
    """The clock time at which a step of a Tailrace run ended, which is when its samples were written."""
    return Path(run_dir, f"samples/step-{step:06d}.jsonl").stat().st_mtime
