"""Trained weights, wherever they are kept, as a model's folder and what differs from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tailrace.config.settings import LoraSettings
from tailrace.errors import InputError
from tailrace.model import lora
from tailrace.model.export import write_model
from tailrace.model.loading import empty_network
from tailrace.model.tensors import Reader
from tailrace.rundir.export import read_record
from tailrace.rundir.tensors import SavedTensors


@dataclass(frozen=True)
class SavedModel:
    base: Path
    """A folder that has been through `fetch_model`."""
    step: int | None
    digest: str
    """Identifies the weights."""
    trained: SavedTensors | None = None
    """These replace the base's weights of the same names."""
    adapters: Mapping[str, Tensor] = field(default_factory=dict)
    lora: LoraSettings = field(default_factory=LoraSettings)
    template_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_base(self) -> bool:
        return not (self.trained or self.adapters or self.template_options)

    def write(self, target: Path, dtype: torch.dtype = torch.float32) -> None:
        """Fill an empty folder with a Hugging Face model. It holds one tensor at a time, besides any adapters."""
        record, reader = read_record(self.base), Reader(self.base)
        network = empty_network(self.base, torch.float32, "eager")
        shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
        trained = self.trained.names if self.trained else set()
        adapted = {f"{name.partition('.lora_')[0]}.weight" for name in self.adapters}
        if unknown := (trained | adapted) - shapes.keys():
            raise InputError(f"the saved weights have {min(unknown)}, which the model in {self.base} does not")

        def value(name: str) -> Tensor:
            if self.trained and name in trained:
                tensor = self.trained.read(name)
            else:
                tensor = lora.merge(name, reader.fill(name, torch.empty(shapes[name])), self.adapters, self.lora)
            if dtype == torch.float16 and (tensor.half().isinf() & tensor.isfinite()).any():
                raise InputError(f"{name} has values that are too large for float16: use bfloat16")
            return tensor

        if self.trained:
            self.trained.verify()
        write_model(shapes, value, self.base, target, self.template_options, dtype)
        if read_record(self.base) != record:
            raise InputError(f"a run has renewed {self.base} while it was being read: try again")
