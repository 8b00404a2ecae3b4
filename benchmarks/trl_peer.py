"""TRL's GRPOTrainer, tuned for speed on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from harness import DTYPE, MODEL


def train_with_trl(
    prompts: dict[str, list[Any]],
    rewards: Callable[..., list[float]],
    after_step: Callable[[int, torch.nn.Module], bool],
    *,
    responses_per_step: int,
    micro_batch: int,
    **options: Any,
) -> None:
    """`after_step` is given the step and the model, and says whether to stop. Step 0 ends as training begins."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Watcher(TrainerCallback):
        def on_step_end(self, _: object, state: Any, control: Any, model: torch.nn.Module, **__: object) -> None:
            control.should_training_stop |= after_step(state.global_step, model)

        on_train_begin = on_step_end

    config = GRPOConfig(
        use_cpu=True,
        bf16=torch.bfloat16 == DTYPE,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=responses_per_step // micro_batch,
        beta=0.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    GRPOTrainer(MODEL, rewards, config, Dataset.from_dict(prompts), callbacks=[Watcher()]).train()
