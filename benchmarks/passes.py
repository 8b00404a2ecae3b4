"""Training passes on made-up groups, for the benchmarks that need exact lengths."""

import statistics
import time
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from tailrace.config import load_settings
from tailrace.group import Group, Prompt, Response
from tailrace.trainer.parts import Part
from tailrace.trainer.policy import Policy
from tailrace.trainer.step import Trainer


def made_up_group(prompt_tokens: int, lengths: list[int]) -> Part:
    """Return the whole of a group that is ready for the backward pass. Each response has an advantage."""
    prompt = torch.randint(1000, [prompt_tokens])
    group = Group(Prompt(0, prompt.tolist()), [Response(length=length) for length in lengths])
    root = group.add_segment(prompt)
    for index, length in enumerate(lengths):
        group.add_segment(torch.randint(1000, [length]), root, index)
    group.per_token = {
        "rollout_logprobs": torch.full([sum(lengths)], -10.0),
        "advantage": torch.randn(len(lengths)).repeat_interleave(torch.tensor(lengths)),
        "weight": torch.full([sum(lengths)], 1 / sum(lengths)),
    }
    return Part.whole(group)


def training_pass(model: PreTrainedModel, dtype: torch.dtype) -> Callable[..., object]:
    """Returns the forward and backward pass over some parts of groups, in micro-batches of so many tokens."""
    policy = Policy(model, dtype, load_settings())
    return lambda parts, tokens: Trainer(policy, load_settings(f"train.micro_batch_tokens={tokens}")).backward(parts)


def median_seconds(jobs: dict[str, Callable[[], object]], repeats: int, warm_up: int = 0) -> dict[str, float]:
    """They take turns, so that a noisy moment hits them all."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(warm_up + repeats):
        for name, job in jobs.items():
            began = time.perf_counter()
            job()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(own[warm_up:]) for name, own in seconds.items()}
