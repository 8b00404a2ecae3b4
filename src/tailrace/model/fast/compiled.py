"""Stand-ins for transformers' layers on the CPU: the same function and parameter names, by the compiled kernels.

The backward pass is left only what is dear to compute again: a layer's two inputs, QKV, gate and up, and the result of
its attention.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from tailrace.kernels import cpu
from tailrace.kernels.scores import Scores
from tailrace.model.attention import Layout, window_of
from tailrace.model.fast import layers
from tailrace.model.fast.recompute import recomputable

_GRADIENT_SUM = "tailrace_gradient_sum"


def sum_gradient_in(weight: Tensor, total: Tensor) -> None:
    """From now on a `Linear` adds this weight's gradient to `total` as it computes it, and leaves `grad` alone."""
    setattr(weight, _GRADIENT_SUM, total)


class Linear(nn.Linear):
    def __init__(self, original: nn.Linear) -> None:
        super().__init__(original.in_features, original.out_features, bias=False, device="meta")
        self.weight, self.bias = original.weight, original.bias

    def forward(self, x: Tensor) -> Tensor:
        return project(x, [self])


def project(x: Tensor, projections: Sequence[Any]) -> Tensor:
    """The results of several linear layers, side by side."""
    if set(map(type, projections)) != {Linear}:  # one has an adapter
        return torch.cat([each(x) for each in projections], -1)
    weights = [each.weight for each in projections]
    result = _Project.apply(x, *weights) if torch.is_grad_enabled() else cpu.linear(x, weights)
    return result if projections[0].bias is None else result.add_(torch.cat([each.bias for each in projections]))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *weights)
        ctx.totals = [getattr(weight, _GRADIENT_SUM, None) for weight in weights]
        return cpu.linear(x, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        d_x, d_weights = None, []
        parts = grad.flatten(0, -2).split([len(weight) for weight in weights], 1)
        for part, weight, total, trained in zip(parts, weights, ctx.totals, ctx.needs_input_grad[1:], strict=True):
            d_x = cpu.matmul(part, weight, d_x, add=d_x is not None)
            d_weight = cpu.matmul(part.T, x.flatten(0, -2), total, add=total is not None) if trained else None
            d_weights.append(d_weight if total is None else None)
        assert d_x is not None
        return d_x.view(*grad.shape[:-1], -1), *d_weights


class RMSNorm(layers.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        constants = float(self.eps), float(self.zero_centred)
        if not torch.is_grad_enabled():
            return cpu.rms_norm(x, self.weight, *constants)
        recipe = partial(cpu.rms_norm, x.detach(), self.weight.detach(), *constants)
        return recomputable(_RMSNorm.apply(x, self.weight, constants), recipe)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, constants: tuple[float, float]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.constants = constants
        return cpu.rms_norm(x, weight, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        return *cpu.rms_norm_backward(x, weight, grad, *ctx.constants), None


def activation_of(mlp: Any) -> str | None:
    """Name its activation, if there is a kernel for that."""
    return next((name for name in cpu.ACTIVATIONS if type(mlp.act_fn) is type(ACT2FN[name])), None)


class GatedMLP(layers.GatedMLP):
    def __init__(self, original: Any, activation: str) -> None:
        super().__init__(original)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        both = project(x, [self.gate_proj, self.up_proj])
        if not torch.is_grad_enabled():
            return project(cpu.gated(both, self.activation), [self.down_proj])
        recipe = partial(cpu.gated, both.detach(), self.activation)
        return self.down_proj(recomputable(_Gated.apply(both, self.activation), recipe))


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(both)
        ctx.activation = activation
        return cpu.gated(both, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return cpu.gated_backward(ctx.saved_tensors[0], grad, ctx.activation), None


class Attention(nn.Module):
    """Queries, keys and values lie side by side in one tensor, from their projection to their use."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, child)
        self.head_dim, self.scaling = original.head_dim, original.scaling
        self._normed = hasattr(original, "q_norm")
        self._heads = [original.config.num_attention_heads, *[original.config.num_key_value_heads] * 2]

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        layout: Layout,
        **_: Any,
    ) -> tuple[Tensor, None]:
        qkv = project(hidden_states, [self.q_proj, self.k_proj, self.v_proj])
        if self._normed:
            query, key, value = self._split(qkv)
            qkv = torch.cat(
                [self.q_norm(query).flatten(1)[None], self.k_norm(key).flatten(1)[None], value.flatten(1)[None]], 2
            )
        rotate = _Rotate.apply if torch.is_grad_enabled() else cpu.rotate_
        query, key, value = self._split(rotate(qkv, *position_embeddings, sum(self._heads[:2])))
        result = layout.attend(query, key, value, Scores(self.scaling, window_of(attention_mask)))
        return project(result.reshape(1, len(result), -1), [self.o_proj]), None

    def _split(self, qkv: Tensor) -> Sequence[Tensor]:
        return qkv.view(qkv.shape[1], -1, self.head_dim).split_with_sizes(self._heads, 1)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        ctx.mark_dirty(x)
        ctx.angles, ctx.heads = (cos, sin), heads
        return cpu.rotate_(x, cos, sin, heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return cpu.rotate_(grad.clone(), cos, sin, ctx.heads, -1.0), None, None, None
