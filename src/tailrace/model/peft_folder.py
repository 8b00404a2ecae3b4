"""Reading LoRA adapters that peft, or a run, has saved. Whatever is more than W + B A alpha / rank is refused."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from safetensors.torch import load_file
from torch import Tensor, nn

from tailrace.config.settings import LoraSettings
from tailrace.errors import InputError
from tailrace.system.disk import reading

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_VARIANTS = (
    *("rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters", "trainable_token_indices"),
    *("layer_replication", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens", "arrow_config"),
)
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other ways to begin also change the base's weights
_REMEDY = "merge it into its base model with peft's merge_and_unload(), and save that to a new folder"


class _Config(msgspec.Struct):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    base_model_name_or_path: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class Adapter:
    folder: Path
    base: str
    """The base model's name on the hub, or its folder."""
    revision: str | None
    settings: LoraSettings
    tensors: dict[str, Tensor]
    """In float32, by the names that they have in a network with adapters."""

    @property
    def layers(self) -> set[str]:
        return {name.partition(".lora_")[0] for name in self.tensors}

    def check_fits(self, network: nn.Module) -> None:
        weights = dict(network.named_parameters())  # which leaves out a head that is tied to the embedding
        for layer in sorted(self.layers):
            weight, rank = weights.get(f"{layer}.weight"), self.settings.rank
            if weight is None or not isinstance(network.get_submodule(layer), nn.Linear):
                raise InputError(
                    f"model.path: {self.folder} adapts {layer}, and {self.base} has no linear layer of that name with "
                    f"weights of its own: {_REMEDY}"
                )
            for side, shape in (("A", (rank, weight.shape[1])), ("B", (weight.shape[0], rank))):
                factor = self.tensors.get(f"{layer}.lora_{side}.default.weight")
                if factor is None or factor.shape != shape:
                    raise InputError(
                        f"model.path: {self.folder} does not fit {self.base}, in which {layer} needs a lora_{side} "
                        f"of the shape {list(shape)}"
                    )


def is_adapter_folder(folder: Path) -> bool:
    """One with a model's weights too is not, since nothing says whether they have it merged already."""
    return (folder / CONFIG).exists() and not any(folder.glob("model*.safetensors"))


def read_adapter(folder: Path) -> Adapter:
    with reading(folder / CONFIG):
        written = msgspec.json.decode((folder / CONFIG).read_bytes(), type=dict[str, Any])
        if variant := _variant(written):
            raise InputError(f"model.path: {folder} is not a plain LoRA adapter, as it has {variant}: {_REMEDY}")
        config = msgspec.convert(written, _Config)
    if config.r <= 0 or config.lora_alpha <= 0:
        raise InputError(f"model.path: {folder / CONFIG} needs an r and a lora_alpha above 0")
    if not config.base_model_name_or_path:
        raise InputError(f"model.path: {folder / CONFIG} does not name its model in base_model_name_or_path")
    if not (folder / WEIGHTS).exists():
        raise InputError(f"model.path: {folder} has no {WEIGHTS}; pickled (.bin) weights are not read")
    tensors = {}
    with reading(folder / WEIGHTS):
        for key, tensor in load_file(folder / WEIGHTS).items():
            if not (parts := _KEY.fullmatch(key)):
                raise InputError(f"model.path: {folder} is not a plain LoRA adapter, as it has {key}: {_REMEDY}")
            tensors[f"{parts[1]}.lora_{parts[2]}.default.weight"] = tensor.float().clone()
    if not tensors:
        raise InputError(f"model.path: {folder / WEIGHTS} has no tensors")
    alpha = config.lora_alpha * math.sqrt(config.r) if config.use_rslora else config.lora_alpha
    targets = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in tensors})
    settings = LoraSettings(rank=config.r, alpha=alpha, targets=targets)
    return Adapter(folder, config.base_model_name_or_path, config.revision, settings, tensors)


def _variant(written: dict[str, Any]) -> str | None:
    """Name the first setting that makes it something else. peft's switches for new variants all begin with `use_`."""
    if written.get("peft_type") != "LORA":
        return f"peft_type={written.get('peft_type')}"
    if written.get("init_lora_weights", True) not in _LEAVE_THE_BASE:
        return f"init_lora_weights={written['init_lora_weights']}"
    switches = [key for key in written if key.startswith("use_") and key != "use_rslora"]
    return next((key for key in (*_VARIANTS, *switches) if written.get(key)), None)
