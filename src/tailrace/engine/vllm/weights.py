"""The policy's weights in host memory that vLLM's workers can map.

vLLM's own are fused, split and rearranged, so an update is applied here, to whole tensors, and vLLM then loads these as
it would a checkpoint.
"""

import math
import mmap
import os
from collections.abc import Iterator, MutableMapping
from pathlib import Path

import torch
from torch import Tensor

from tailrace.config.settings import LoraSettings
from tailrace.model.lora import is_adapter, merge
from tailrace.model.network import empty_model
from tailrace.model.tensors import Reader, as_stored
from tailrace.model.weights import Change, apply_change

Place = tuple[int, tuple[int, ...], str]
"""A tensor's offset in bytes, its shape and its type."""


class CpuWeights:
    def __init__(self, folder: Path, dtype: torch.dtype, lora: LoraSettings) -> None:
        model, size = empty_model(folder, dtype), 0
        self.places: dict[str, Place] = {}
        for name, parameter in model.named_parameters():
            self.places[name] = size, tuple(parameter.shape), str(dtype).removeprefix("torch.")
            size += math.ceil(parameter.numel() * dtype.itemsize / mmap.PAGESIZE) * mmap.PAGESIZE
        self._descriptor = os.memfd_create("tailrace-weights")  # it has no name, so it cannot be left behind
        os.posix_fallocate(self._descriptor, 0, size)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self._tensors, self._reader = _mapped(self.path, self.places), Reader(folder)
        for name, tensor in self._tensors.items():
            self._reader.fill(name, tensor)
        self.tied = "lm_head.weight" not in self.places
        # A tied head is sent too, so that a platform that keeps a rearranged copy of it makes that again.
        self.places.setdefault("lm_head.weight", self.places["model.embed_tokens.weight"])
        self.dtype, self._lora, self._adapters = dtype, lora, dict[str, Tensor]()
        self._config, self._class = model.config, type(model)

    def apply(self, changes: MutableMapping[str, Change]) -> None:
        """By the names of the trainer's parameters. It empties `changes` as it goes."""
        adapted = {name.partition(".lora_")[0] for name in changes if is_adapter(name)}
        while changes:
            name, change = changes.popitem()
            apply_change(change, self._adapter(name) if is_adapter(name) else self._tensors[name])
        for layer in adapted:
            self._merge(layer)

    @torch.no_grad()
    def logprobs(self, tokens: list[int]) -> Tensor:
        """Of each token but the first, by plain transformers on these very tensors."""
        model = self._class.from_pretrained(
            None, config=self._config, state_dict=dict(self._tensors), dtype=self.dtype, attn_implementation="eager"
        )
        ids = torch.tensor(tokens)
        return model(ids[None, :-1], use_cache=False).logits[0].float().log_softmax(1).gather(1, ids[1:, None])[:, 0]

    def close(self) -> None:
        os.close(self._descriptor)

    def _adapter(self, name: str) -> Tensor:
        if name not in self._adapters:
            layer, _, factor = name.partition(".lora_")
            outputs, inputs = self._tensors[f"{layer}.weight"].shape
            shape = (self._lora.rank, inputs) if factor.startswith("A") else (outputs, self._lora.rank)
            self._adapters[name] = torch.zeros(shape, dtype=self.dtype)
        return self._adapters[name]

    def _merge(self, layer: str) -> None:
        """Into the first weight each time, so that rounding never adds up."""
        name = f"{layer}.weight"
        factors = {key: factor.float() for key, factor in self._adapters.items() if key.startswith(f"{layer}.")}
        weight = self._reader.fill(name, self._tensors[name])
        weight.copy_(merge(name, weight.float(), factors, self._lora))


def read_shared(path: str, places: dict[str, Place]) -> Iterator[tuple[str, Tensor]]:
    """In any process on this machine: the tensors of a `CpuWeights`, layer by layer and named as in a checkpoint."""
    for name, tensor in _mapped(path, places).items():
        yield from as_stored(name, tensor)


def _mapped(path: str, places: dict[str, Place]) -> dict[str, Tensor]:
    with Path(path).open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return {
        name: torch.frombuffer(memory, dtype=getattr(torch, dtype), count=math.prod(shape), offset=offset).view(shape)
        for name, (offset, shape, dtype) in places.items()
    }
