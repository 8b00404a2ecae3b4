"""LoRA, through peft. The trainer and the engines add the same adapters, so only those have to travel."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tailrace.config.settings import LoraSettings
from tailrace.errors import InputError
from tailrace.model import anatomy
from tailrace.model.fast import compiled
from tailrace.model.tensors import write_tensors
from tailrace.system.extras import require

_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # peft refuses to adapt their out_proj


def add_adapters(model: PreTrainedModel, settings: LoraSettings, seed: int = 0) -> Any:
    """In place, and freezes the rest. Returns peft's wrapper, which can switch the adapters off."""
    import peft

    targets = target_layers(model, settings)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=settings.rank, lora_alpha=settings.alpha, target_modules=targets)
    with torch.random.fork_rng(devices=[]):
        wrapper = peft.get_peft_model(model, config, autocast_adapter_dtype=False).eval()
    for name, parameter in model.named_parameters():
        if is_adapter(name):
            parameter.data.copy_(first_value(name, parameter.shape, seed))
    return wrapper


def first_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Distributed as peft has it, but the same whatever else is made, and wherever."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
    return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)


def check_adapters(model: PreTrainedModel, settings: LoraSettings) -> None:
    """Quick: it does not import peft."""
    require("lora", "peft", "lora.rank")
    target_layers(model, settings)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def own_name(name: str) -> str:
    """Of a parameter, before its layer had an adapter."""
    return name.replace(".base_layer.", ".")


def save_adapters(
    adapters: Mapping[str, Tensor], settings: LoraSettings, base: str, target: Path, revision: str | None = None
) -> None:
    """Writes peft's format, with only keys that its older versions know. `base` is the model's name or folder."""
    folder = Path(base).expanduser()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(folder.absolute()) if folder.exists() else base,
        "inference_mode": True,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({name.partition(".lora_")[0] for name in adapters}),
    }
    if revision:
        config["revision"] = revision
    target.mkdir(exist_ok=True)
    (target / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    state = {f"base_model.model.{name.replace('.default.', '.')}": tensor for name, tensor in adapters.items()}
    write_tensors(target / "adapter_model.safetensors", state, state.__getitem__)


def merge(name: str, weight: Tensor, adapters: Mapping[str, Tensor], settings: LoraSettings) -> Tensor:
    """W + B A alpha / rank, in place."""
    down, up = (adapters.get(f"{name.removesuffix('.weight')}.lora_{side}.default.weight") for side in "AB")
    return weight if down is None or up is None else weight.addmm_(up, down, alpha=settings.alpha / settings.rank)


def adapter_size(model: PreTrainedModel, settings: LoraSettings) -> int:
    """Count the adapters' parameters."""
    shapes = [model.get_parameter(f"{path}.weight").shape for path in target_layers(model, settings)]
    return settings.rank * sum(map(sum, shapes))


def target_layers(model: PreTrainedModel, settings: LoraSettings) -> list[str]:
    """Whole paths, in the decoder. Given a bare name or a pattern, peft would also take the experts of a mixture."""
    head = model.get_output_embeddings()
    modules = anatomy.decoder(model).named_modules(prefix=anatomy.decoder_name(model))
    paths = [path for path, module in modules if type(module) in (nn.Linear, compiled.Linear) and module is not head]
    if model.config.model_type in _MAMBA_TYPES:
        paths = [path for path in paths if not path.endswith(".out_proj")]
    if not paths:
        raise InputError("lora.rank is set, but the layers of model.path have no torch.nn.Linear to give an adapter")
    known = sorted({path.rpartition(".")[2] for path in paths})
    if unknown := [target for target in settings.targets if target not in known]:
        raise InputError(f"lora.targets names {unknown[0]}, but the linear layers of model.path are {', '.join(known)}")
    return [path for path in paths if path.rpartition(".")[2] in (settings.targets or known)]
