"""Tensors that are cheaper to compute again than to keep for the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

_RECIPE = "tailrace_recipe"


def recomputable(tensor: Tensor, recipe: Callable[[], Tensor]) -> Tensor:
    """Mark a fresh tensor that `recipe` makes again, out of tensors that the backward pass keeps anyway."""
    setattr(tensor, _RECIPE, recipe)
    return tensor


def gathered(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return `tensor[rows]`. Rows may repeat many times, so the backward pass keeps `tensor` and gathers again."""
    kept = tensor.detach()
    return recomputable(tensor.index_select(0, rows), lambda: kept.index_select(0, rows))


def keeping_recipes() -> AbstractContextManager[None]:
    """Within this block, an operation that saves a marked tensor, or a view of one, saves its recipe instead."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Tensor | Callable[[], Tensor]:
    recipe = getattr(tensor if tensor._base is None else tensor._base, _RECIPE, None)
    if recipe is None:
        return tensor.detach()
    view = tensor.size(), tensor.stride(), tensor.storage_offset()
    return lambda: recipe().as_strided(*view)


def _unpack(saved: Tensor | Callable[[], Tensor]) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved()
