"""Attention over packed trees by the compiled CPU kernel, with its gradients."""

from typing import Any

import torch
from torch import Tensor

from tailrace.kernels import cpu
from tailrace.kernels.scores import Scores


class SpanAttention:
    def __init__(self, spans: cpu.Spans) -> None:
        self._spans = spans

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """query: [T, heads, d]; key, value: [T, kv_heads, d] -> [T, heads, d]."""
        result: Tensor = _Attend.apply(query, key, value, self._spans, scores)
        return result


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: cpu.Spans, scores: Scores) -> Tensor:
        out, log_mass = cpu.attend((query, key, value), spans, scores)
        ctx.save_for_backward(query, key, value, out, log_mass)
        ctx.spans, ctx.scores = spans, scores
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, out, log_mass = ctx.saved_tensors
        return *cpu.attend_backward(qkv, (out, log_mass), grad, ctx.spans, ctx.scores), None, None
