"""The `sft` workload: tokens of transcripts trained a second, end to end, beside TRL's SFTTrainer.

    python benchmarks/sft.py

Each step has 8 transcripts. They have 64 to 512 tokens of their own, a third of them the user's, after a system prompt
of 128 tokens that all share. Both sides train on the assistant's tokens alone. The first step is not counted, and
neither is padding. TRL runs with the allocator settings of Tailrace's workers, and with no gradient checkpointing.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import DTYPE, MODEL, machine, run_side, step_ended

import tailrace
from tailrace.model.files import fetch_model, load_tokenizer

TARGET_RATIO = 2.0
SYSTEM_TOKENS, SHORTEST, LONGEST = 128, 64, 512
LR = 2e-5
# Each is one token, with or without a space before it.
WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "with", "as", "on", "be", "at", "by", "this"]
SYSTEM_FRAME, TURNS_FRAME = 5, 11  # the tokens that the template adds


def transcripts(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Every step has the same evenly spaced lengths. The first, which only warms up, has short rows."""
    rng, rows = random.Random(0), []

    def message(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=tokens))}

    system = message("system", SYSTEM_TOKENS - SYSTEM_FRAME)
    lengths = torch.linspace(SHORTEST, arguments.longest, arguments.rows).round().int().tolist()
    for step in range(arguments.steps + 1):
        for length in rng.sample(lengths, len(lengths)) if step else [SHORTEST] * len(lengths):
            own = length - TURNS_FRAME
            prompt, completion = [system, message("user", own // 3)], [message("assistant", own - own // 3)]
            rows.append({"prompt": prompt, "completion": completion})
    return rows


def with_tailrace(arguments: argparse.Namespace, folder: str) -> dict[str, Any]:
    rows, run_dir = transcripts(arguments), Path(folder, "run")
    (file := Path(folder, "rows.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    tailrace.train(
        run_dir=run_dir,
        device="cpu",
        model=MODEL,
        algorithm="sft",
        data={"train": file, "shuffle": False},
        train={"groups_per_step": arguments.rows, "lr": LR, "micro_batch_tokens": arguments.micro_batch_tokens},
    )
    tokenizer = load_tokenizer(fetch_model(MODEL))
    counted = [row["prompt"] + row["completion"] for row in rows[arguments.rows :]]
    tokens = sum(map(len, tokenizer.apply_chat_template(counted)["input_ids"]))
    return {"tokens": tokens, "window": [step_ended(run_dir, 1), step_ended(run_dir, arguments.steps + 1)]}


def with_trl(arguments: argparse.Namespace, folder: str) -> dict[str, Any]:
    """Each step is a trainer's whole epoch, so that packing cannot move rows between steps."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    packed, rows = arguments.side == "TRL, packed", transcripts(arguments)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, optimizer = AutoTokenizer.from_pretrained(MODEL), torch.optim.AdamW(model.parameters(), LR, fused=True)
    clock: list[float] = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            clock.append(time.time())

        on_step_end = on_step_begin

    config = SFTConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=torch.bfloat16 == DTYPE,
        gradient_checkpointing=False,
        packing=packed,
        max_length=arguments.trl_pack,
        per_device_train_batch_size=1 if packed else arguments.trl_batch,
        gradient_accumulation_steps=arguments.rows,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokens = []
    for start in range(0, len(rows), arguments.rows):
        # By length, so that a batch needs the least padding. TRL's first step needs no more than a row to warm up.
        own = sorted(rows[start : start + arguments.rows], key=lambda row: len(json.dumps(row))) if start else rows[:1]
        given = {"processing_class": tokenizer, "callbacks": [Timer()], "optimizers": (optimizer, None)}
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(own), **given)
        tokens.append(sum(map(len, trainer.train_dataset["input_ids"])))
        trainer.train()
    assert len(clock) == 2 * len(tokens)
    return {"tokens": sum(tokens[1:]), "seconds": sum(clock[3::2]) - sum(clock[2::2])}


SIDES = {"Tailrace": with_tailrace, "TRL, padded": with_trl, "TRL, packed": with_trl}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1, help="steps that are counted")
    parser.add_argument("--rows", type=int, default=8, help="transcripts in a step")
    parser.add_argument("--longest", type=int, default=LONGEST, help="tokens of the longest, after the system prompt")
    parser.add_argument("--micro-batch-tokens", type=int, default=1536, help="Tailrace's setting of that name")
    parser.add_argument("--trl-batch", type=int, default=1, help="rows in each of TRL's padded micro-batches")
    parser.add_argument("--trl-pack", type=int, default=1024, help="tokens in each of TRL's packed ones")
    parser.add_argument("--side", choices=SIDES, help="run one side alone, and print its figures as JSON")
    arguments = parser.parse_args()

    if arguments.side:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            result = SIDES[arguments.side](arguments, folder)
        print(json.dumps(result))
        return

    results = {side: run_side(*sys.argv[1:], "--side", side, tuned=side != "Tailrace") for side in SIDES}
    assert len({result["tokens"] for result in results.values()}) == 1, "the sides trained on different tokens"
    begun, ended = results["Tailrace"]["window"]
    results["Tailrace"]["seconds"] = ended - begun
    print(machine("trl"))
    for name, result in results.items():
        seconds = result["seconds"]
        print(
            f"{name:<12} {result['tokens'] / seconds:6.1f} tokens/s {seconds / arguments.steps:6.1f} s a step "
            f"{result['gigabytes']:6.2f} GB {seconds / (ended - begun):5.2f}x"
        )
    print(f"Target: at least {TARGET_RATIO}x the faster of TRL's forms")


if __name__ == "__main__":
    main()
