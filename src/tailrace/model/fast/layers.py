"""Stand-ins for transformers' layers on any device: the same function and parameter names, in less time or memory."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tailrace.model.fast.recompute import recomputable

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def use_activation_checkpointing(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


class RMSNorm(nn.Module):
    """x / sqrt(mean(x²) + eps) * weight, in float32. Only x is kept for the backward pass."""

    def __init__(self, original: Any, zero_centred: bool) -> None:
        """If it is zero-centred, it scales by one plus its weight."""
        super().__init__()
        self.weight = original.weight
        self.zero_centred = zero_centred
        self.eps = original.eps if self.zero_centred else original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.float() + 1 if self.zero_centred else self.weight.float()
        if not torch.is_grad_enabled():
            return torch.rms_norm(x.float(), weight.shape, weight, self.eps).to(x.dtype)
        length = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True, dtype=torch.float32)
        inverse_rms = (length.square() / x.shape[-1] + self.eps).rsqrt()
        recipe = partial(_normalised, x.detach(), weight.detach(), inverse_rms)
        return recomputable(_RMSNorm.apply(x, weight, inverse_rms), recipe)


def _normalised(x: Tensor, weight: Tensor, inverse_rms: Tensor) -> Tensor:
    return (x * inverse_rms).mul_(weight).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, inverse_rms)
        return _normalised(x, weight, inverse_rms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        normed = x * inverse_rms
        product = grad * normed
        along = (product @ weight)[..., None] / x.shape[-1]
        grad_x = (grad * weight).addcmul_(normed, along, value=-1).mul_(inverse_rms)
        return grad_x.to(x.dtype), product.flatten(0, -2).sum(0), None


class GatedMLP(nn.Module):
    """down(act(gate(x)) * up(x)). The cheap elementwise part is computed again, which halves what is kept."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = original.gate_proj, original.up_proj, original.down_proj
        self.act_fn = original.act_fn

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        # Recomputation stops at the last tensor that the backward pass needs, which is before the matrix product.
        return _recomputed(self._down, gate, up) if torch.is_grad_enabled() else self._down(gate, up)

    def _down(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(gate) * up)
