"""Training passes on made-up groups, for the benchmarks that need exact lengths."""

import statistics
import time
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from tailrace.config import load_settings
from tailrace.trainer.batches import Group, Response
from tailrace.trainer.policy import Policy
from tailrace.trainer.step import Trainer


def made_up_group(prompt_tokens: int, lengths: list[int]) -> Group:
    """Each response is ready for the backward pass, and has an advantage."""

    def response(length: int) -> Response:
        per_token = {"rollout_logprobs": torch.full([length], -10.0), "advantage": torch.randn(1).repeat(length)}
        per_token["weight"] = torch.full([length], 1 / sum(lengths))
        return Response(torch.randint(1000, [length]), torch.ones(length, dtype=torch.bool), per_token=per_token)

    return Group(torch.randint(1000, [prompt_tokens]), [response(length) for length in lengths])


def training_pass(model: PreTrainedModel, dtype: torch.dtype) -> Callable[..., object]:
    """Returns the forward and backward pass over some groups, in micro-batches of so many tokens."""
    policy = Policy(model, dtype, load_settings())
    return lambda groups, tokens: Trainer(policy, load_settings(f"train.micro_batch_tokens={tokens}")).backward(groups)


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
