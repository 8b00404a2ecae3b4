"""Attention over packed trees by the compiled CPU kernel, with its gradients."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels import cpu
from tailrace.kernels.scores import Scores, sinks_gradient


class SpanAttention:
    def __init__(self, spans: cpu.Spans) -> None:
        self._spans = spans

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """query: [T, heads, d]; key, value: [T, kv_heads, d] -> [T, heads, d]."""
        result: Tensor = _Attend.apply(query, key, value, scores.sinks, self._spans, scores)
        return result


class _Attend(torch.autograd.Function):
    """The sinks are an argument of their own, since autograd does not look inside `scores`."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, spans: cpu.Spans, scores: Scores
    ) -> Tensor:
        out, log_mass = cpu.attend((query, key, value), spans, scores)
        ctx.save_for_backward(query, key, value, sinks, out, log_mass)
        ctx.spans, ctx.scores = spans, replace(scores, sinks=None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, sinks, out, log_mass = ctx.saved_tensors
        d_sinks = sinks_gradient(sinks, log_mass, out, grad) if ctx.needs_input_grad[3] else None
        return *cpu.attend_backward(qkv, (out, log_mass), grad, ctx.spans, ctx.scores), d_sinks, None, None
