"""Loading a model onto a worker's own device."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from tailrace.device import choose_device, choose_dtype, set_device
from tailrace.model.network import load_model, meta_model
from tailrace.run.plan import Plan
from tailrace.trainer.frozen import FrozenModel


def take_device(plan: Plan) -> tuple[torch.device, torch.dtype]:
    """Returns the precision to compute in, too."""
    device = choose_device(plan.settings.device)
    set_device(device, repeatable=plan.settings.max_staleness == 0)
    return device, choose_dtype(plan.settings.model.dtype, device)


def load_for(plan: Plan, folder: Path) -> PreTrainedModel:
    device, dtype = take_device(plan)
    model = load_model(folder, dtype, device)
    plan.check_models()  # the files may have changed while they were read
    return model


def load_frozen(plan: Plan, folder: Path) -> FrozenModel:
    return FrozenModel(load_for(plan, folder), plan.settings, meta_model(plan.model_folder).config.vocab_size)
