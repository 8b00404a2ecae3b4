"""The losses and gradients of SFT, DPO, IPO and SimPO, beside TRL's on the same batch, in float32.

    python benchmarks/trl_parity.py [--real]

The model is a small random one with SmolLM2's tokenizer and template. The real SmolLM2 magnifies rounding, so `--real`
also shows how far each side is from TRL in float64.

Each side tokenises the rows itself. TRL gets them in forms in which its loss ends where Tailrace's does, at the
end-of-turn token: given messages, it would also train on the new line that the template writes after that.
"""

import argparse
import contextlib
import gc
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from harness import CPU, MODEL, machine
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from tailrace.config import load_settings
from tailrace.model.files import fetch_model, load_tokenizer
from tailrace.model.tiers import load_model
from tailrace.rollout.dataset import given_group
from tailrace.run.prompts import open_prompts
from tailrace.trainer.frozen import FrozenModel
from tailrace.trainer.policy import Policy
from tailrace.trainer.step import Trainer

TOLERANCE = 1e-5
SMALL = {"num_hidden_layers": 3, "hidden_size": 72, "head_dim": 8, "intermediate_size": 128}
BETAS = {"dpo": 0.1, "ipo": 0.1, "simpo": 2.0}
SYSTEM = {"role": "system", "content": "You answer briefly, and in plain words."}
PAIRS = [
    ("What is 7 + 5?", "It is 12.", "Thirteen, I think."),
    ("Name a colour.", "Blue.", "A table is not a colour."),
    ("What is the capital of France?", "The capital is Paris.", "The capital is Rome."),
]

Result = tuple[float, dict[str, torch.Tensor]]


def rows_for(loss: str) -> list[dict[str, Any]]:
    asked = [[SYSTEM, {"role": "user", "content": question}] for question, _, _ in PAIRS]
    if loss != "sft":
        return [{"prompt": own, "chosen": pair[1], "rejected": pair[2]} for own, pair in zip(asked, PAIRS, strict=True)]
    chats = [[*own, {"role": "assistant", "content": pair[1]}] for own, pair in zip(asked, PAIRS, strict=True)]
    return [{"messages": chats[0]}, {"messages": chats[1] + chats[2][1:]}]


def with_tailrace(loss: str, model: Path, reference: Path, scratch: Path) -> Result:
    (file := scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_for(loss)))
    algorithm = {"name": "sft"} if loss == "sft" else {"name": "dpo", "loss": loss, "beta": BETAS[loss]}
    settings = load_settings({"algorithm": algorithm, "data": file})
    rows = open_prompts(settings, model, load_tokenizer(model), (), training=True)
    groups = [given_group(rows.get(row), 0) for row in range(len(rows))]
    policy = Policy(load_model(model, torch.float32, CPU), torch.float32, settings)
    if settings.has_reference:
        frozen = FrozenModel(load_model(reference, torch.float32, CPU), settings, policy.model.vocabulary)
        for group in groups:
            group.per_token["reference"] = frozen.score(group)[0].clone()
    trainer = Trainer(policy, settings)
    sums = trainer.backward(*trainer.prepare(groups))
    return float(sums[0]), {name: master.grad for name, master in policy.optimizer.masters.items()}


def labelled(tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """Find the assistant's tokens by their characters in the ChatML text."""
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    turns = [range(*found.span(1)) for found in re.finditer(r"assistant\n(.*?<\|im_end\|>)", text, re.DOTALL)]
    encoded = tokenizer(text, return_offsets_mapping=True, add_special_tokens=False)
    places = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    labels = [token if any(start in turn for turn in turns) else -100 for token, (start, _) in places]
    return {"input_ids": encoded["input_ids"], "labels": labels}


def with_trl(loss: str, model: Path, reference: Path, scratch: Path, dtype: torch.dtype) -> Result:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    gradients = {}

    class Keeper(TrainerCallback):
        def on_pre_optimizer_step(self, *_: object, model: torch.nn.Module, **__: object) -> None:
            gradients.update({name: parameter.grad for name, parameter in model.named_parameters()})

    tokenizer, rows = AutoTokenizer.from_pretrained(model), rows_for(loss)
    if loss == "sft":
        rows = [labelled(tokenizer, row["messages"]) for row in rows]
    else:
        for row in rows:
            row["prompt"] = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
    options = {
        "output_dir": str(scratch),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": len(rows),
        "max_steps": 1,
        "max_grad_norm": 0.0,
        "optim": "sgd",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    given = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer, "callbacks": [Keeper()]}
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    if loss == "sft":
        trainer = SFTTrainer(network, SFTConfig(**options), **given)
    elif loss == "simpo":
        config = CPOConfig(loss_type="simpo", cpo_alpha=0.0, beta=BETAS[loss], simpo_gamma=0.5, **options)
        trainer = CPOTrainer(network, config, **given)
    else:
        config = DPOConfig(loss_type="sigmoid" if loss == "dpo" else loss, beta=BETAS[loss], **options)
        frozen = AutoModelForCausalLM.from_pretrained(reference, dtype=dtype)
        trainer = DPOTrainer(network, frozen, config, **given)
    return trainer.train().training_loss, gradients


def small_model(folder: Path, seed: int) -> Path:
    config = AutoConfig.from_pretrained(fetch_model(MODEL), **SMALL, dtype="float32")
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(fetch_model(MODEL)).save_pretrained(folder)
    return folder


def distance(one: Result, other: Result) -> tuple[float, float, float]:
    """Return that of the losses, the largest of any gradient, and the gradients' as a share of their norm."""
    assert one[1].keys() == other[1].keys()
    errors = [one[1][name] - gradient for name, gradient in other[1].items()]
    norms = [float(torch.nn.utils.get_total_norm(own)) for own in (errors, list(other[1].values()))]
    return abs(one[0] - other[0]), max(float(error.abs().max()) for error in errors), norms[0] / norms[1]


def compare(loss: str, scratch: Path, *, real: bool) -> tuple[float, dict[str, tuple[float, float, float]]]:
    """Return TRL's loss, and the distances. The reference is another model, so that no margin is 0."""
    if real:
        models = [fetch_model(MODEL), fetch_model(MODEL.removesuffix("-Instruct"))]
    else:
        models = [small_model(scratch / f"model-{seed}", seed) for seed in (0, 1)]
    ours, theirs = with_tailrace(loss, *models, scratch), with_trl(loss, *models, scratch, torch.float32)
    compared = {"Tailrace from TRL": distance(ours, theirs)}
    if real:
        gc.collect()  # the trainers' models are in cycles
        exact = with_trl(loss, *models, scratch, torch.float64)
        compared |= {"Tailrace from float64": distance(ours, exact), "TRL from float64": distance(theirs, exact)}
    return theirs[0], compared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="*", default=["sft", *BETAS])
    parser.add_argument("--real", action="store_true", help="use SmolLM2-135M, and compare with TRL in float64 too")
    arguments = parser.parse_args()
    print(machine("trl"))
    for loss in arguments.losses:
        gc.collect()
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
            value, compared = compare(loss, Path(scratch), real=arguments.real)
        for sides, found in compared.items():
            figures = "loss {:.1e}, any gradient {:.1e}, the whole gradient {:.1e} of its norm".format(*found)
            print(f"{loss:<6} loss {value:9.6f}  {sides:<22} {figures}")
    print(f"Target: at most {TOLERANCE:.0e} from TRL")


if __name__ == "__main__":
    main()
