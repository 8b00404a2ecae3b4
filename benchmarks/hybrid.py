"""Rollout and a training pass of a hybrid model, beside plain transformers in the same precision.

    python benchmarks/hybrid.py

The model is random. It has Qwen3.5's layer pattern and head sizes, three gated delta layers to one of attention, and
149M parameters. Rollout makes 8 responses of 128 tokens to each of 4 prompts of 100. Training takes the gradient,
without an optimiser step, of 8 responses of 128 tokens to one prompt of 1,024. Each side has a process of its own, with
the same allocator settings, and does a little of its work before the clock starts.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import CPU, DTYPE, GROUP_SIZE, NEW_TOKENS, PROMPTS, machine, run_side
from passes import made_up_group, median_seconds, training_pass
from rollout import TOKENS, with_generate, with_tailrace
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3_5TextConfig

from tailrace.group import Group
from tailrace.model.tiers import load_model

ROLLOUT_TARGET, TRAINING_TARGET = 2.0, 3.0
ROLLOUT_PROMPT, TRAINING_PROMPT, WARM_UP_PROMPT = 100, 1024, 64
CONFIG = {
    "vocab_size": 8192,
    "tie_word_embeddings": True,
    "hidden_size": 1024,
    "intermediate_size": 2560,
    "num_hidden_layers": 8,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}

Job = Callable[[], object]


def random_prompts() -> list[list[int]]:
    return torch.randint(CONFIG["vocab_size"], [PROMPTS, ROLLOUT_PROMPT]).tolist()


def tailrace_rollout(arguments: argparse.Namespace) -> Job:
    model = load_model(arguments.model, DTYPE, CPU)
    with_tailrace(model, random_prompts(), new_tokens=2)()
    return with_tailrace(model, random_prompts())


def generate(arguments: argparse.Namespace) -> Job:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=DTYPE)
    model.generate(torch.zeros(PROMPTS * GROUP_SIZE, 2, dtype=torch.long), max_new_tokens=2)
    return with_generate(model, random_prompts())


def tailrace_training(arguments: argparse.Namespace) -> Job:
    backward = training_pass(load_model(arguments.model, torch.float32, CPU), DTYPE)
    tokens = TRAINING_PROMPT + GROUP_SIZE * NEW_TOKENS
    backward([made_up_group(WARM_UP_PROMPT, [NEW_TOKENS] * 2)], tokens)
    return partial(backward, [made_up_group(TRAINING_PROMPT, [NEW_TOKENS] * GROUP_SIZE)], tokens)


def padded_pass(model: PreTrainedModel, group: Group, batch: int) -> None:
    """The responses are equally long, so nothing is lost to padding. There are logits only for their tokens."""
    prompt, *responses = (segment.tokens for segment in group.segments)
    factors = (group.per_token["advantage"] * group.per_token["weight"]).view(len(responses), -1)
    for targets, own_factors in zip(torch.stack(responses).long().split(batch), factors.split(batch), strict=True):
        tokens = torch.cat([prompt.expand(len(targets), -1), targets[:, :-1]], 1)
        with torch.autocast("cpu", DTYPE, enabled=DTYPE.itemsize == 2):
            logits = model(tokens, use_cache=False, logits_to_keep=targets.shape[1]).logits
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        losses.dot(own_factors.flatten()).backward()


def padded_loop(arguments: argparse.Namespace) -> Job:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).train()
    padded_pass(model, made_up_group(WARM_UP_PROMPT, [NEW_TOKENS] * 2).group, arguments.padded_batch)
    group = made_up_group(TRAINING_PROMPT, [NEW_TOKENS] * GROUP_SIZE).group
    return partial(padded_pass, model, group, arguments.padded_batch)


SIDES = {
    "Tailrace rollout": tailrace_rollout,
    "generate": generate,
    "Tailrace training": tailrace_training,
    "padded loop": padded_loop,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--padded-batch", type=int, default=1, help="paths in each of the padded loop's micro-batches")
    parser.add_argument("--side", choices=SIDES, help="run one side alone, and print its figures as JSON")
    parser.add_argument("--model", type=Path, help="the folder that a side loads")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    if arguments.side:
        print(json.dumps(median_seconds({"seconds": SIDES[arguments.side](arguments)}, arguments.repeats)))
        return
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**CONFIG))
        model.save_pretrained(folder)
        print(f"{machine()}; {model.num_parameters() / 1e6:.0f}M parameters")
        del model
        options = f"--model={folder}", f"--repeats={arguments.repeats}", f"--padded-batch={arguments.padded_batch}"
        comparisons = [
            ("Tailrace rollout", "generate", TOKENS, ROLLOUT_TARGET),
            ("Tailrace training", "padded loop", GROUP_SIZE * NEW_TOKENS, TRAINING_TARGET),
        ]
        for ours, theirs, tokens, target in comparisons:
            found = {name: run_side(*options, "--side", name, tuned=True) for name in (ours, theirs)}
            for name, result in found.items():
                seconds = result["seconds"]
                goal = f"{seconds / found[ours]['seconds']:5.2f}x, target {target:g}x" if name == theirs else ""
                rate = f"{tokens / seconds:6.1f} response tokens/s"
                print(f"{name:<17} {seconds:6.1f} s {rate} {result['gigabytes']:5.2f} GB {goal}", flush=True)


if __name__ == "__main__":
    main()
