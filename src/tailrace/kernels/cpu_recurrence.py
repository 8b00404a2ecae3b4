"""The functions of `recurrence.py` by the compiled kernels, and the norm that follows a gated delta rule."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.chains import Chains
from tailrace.kernels.cpu import call

_NULL = 0


class _Schedule(NamedTuple):
    links: Tensor
    """[R, 4], wave by wave, and in each the longest first."""
    waves: Tensor
    """Where each wave starts, and where the last one stops."""
    slots: int


def _plan(chains: Chains, training: bool) -> _Schedule:
    """In training only a parent's state is kept: those are numbered anew, and a leaf's target is -1."""
    links = [link for wave in chains.waves for link in sorted(wave, key=lambda link: -link.length)]
    waves = torch.tensor([0, *accumulate(map(len, chains.waves))])
    if not training:
        return _Schedule(torch.tensor(links), waves, chains.slots)
    numbers = {slot: number for number, slot in enumerate(sorted({link.source for link in links} - {-1}))}
    table = [[start, stop, numbers.get(source, -1), numbers.get(target, -1)] for start, stop, source, target in links]
    return _Schedule(torch.tensor(table), waves, len(numbers))


def _by_rows(x: Tensor) -> Tensor:
    """Rows may lie apart, as those of one part of a wider tensor do, but each must be in one piece."""
    return x if x[0].is_contiguous() else x.contiguous()


def _check_store(states: Tensor, chains: Chains, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    assert states.is_contiguous() and (states.shape[1:], states.dtype) == (shape, dtype) and len(states) >= chains.slots


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, chains: Chains, states: Tensor | None, silu: bool
) -> Tensor:
    assert x.shape == (chains.rows, len(weight)) and (bias is None or bias.shape == (len(weight),))
    schedule = chains.plan(_plan, states is None)
    inputs = _by_rows(x), weight.float().contiguous(), None if bias is None else bias.float().contiguous()
    if states is None:
        return _Convolve.apply(*inputs, schedule, silu)
    _check_store(states, chains, (weight.shape[1] - 1, len(weight)), x.dtype)
    _convolve(*inputs, states, schedule, silu, out := x.new_empty(x.shape), _NULL, _NULL, _NULL)
    return out


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, schedule: _Schedule, silu: bool, *rest: Tensor | int
) -> None:
    inputs = x, x.stride(0), weight, _NULL if bias is None else bias, states
    call("convolve", x.dtype, *inputs, schedule.links, len(schedule.links), *weight.shape, silu, *rest)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, schedule: _Schedule, silu: bool) -> Tensor:
        states = x.new_empty(schedule.slots, weight.shape[1] - 1, len(weight))
        _convolve(x, weight, bias, states, schedule, silu, out := x.new_empty(x.shape), _NULL, _NULL, _NULL)
        ctx.save_for_backward(x, weight, bias, states)
        ctx.schedule, ctx.silu = schedule, silu
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, states = ctx.saved_tensors
        d_x, d_weights = x.new_empty(x.shape), weight.new_empty(weight.shape[1] + 1, len(weight))
        gradients = grad.contiguous(), d_x, d_weights, weight.new_zeros(states.shape)
        _convolve(x, weight, bias, states, ctx.schedule, ctx.silu, *gradients)
        return d_x, d_weights[:-1].T, None if bias is None else d_weights[-1], None, None


class _Tokens(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor | None

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]


def recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    chains: Chains,
    states: Tensor | None,
) -> Tensor:
    assert (
        query.dtype == key.dtype == value.dtype and query.shape == key.shape and len(key) == len(value) == chains.rows
    )
    assert value.shape[1] % key.shape[1] == 0 and log_decay.shape == value.shape[:2]
    assert beta is None or beta.shape == log_decay.shape
    schedule = chains.plan(_plan, states is None)
    gates = log_decay.float().contiguous(), None if beta is None else beta.float().contiguous()
    tokens = _Tokens(_by_rows(query), _by_rows(key), _by_rows(value), *gates)
    if states is None:
        return _Recur.apply(schedule, *tokens)
    _check_store(states, chains, tokens.state_shape, torch.float32)
    _recur(tokens, states, schedule, out := value.new_empty(value.shape), *[_NULL] * 6)
    return out


def _recur(tokens: _Tokens, states: Tensor, schedule: _Schedule, *rest: Tensor | int) -> None:
    qkv, beta = tokens[:3], _NULL if tokens.beta is None else tokens.beta
    inputs = *qkv, *(x.stride(0) for x in qkv), tokens.log_decay, beta, states
    structure = schedule.links, schedule.waves, len(schedule.waves) - 1, tokens.key.shape[1], *tokens.state_shape
    call("recur", tokens.value.dtype, *inputs, *structure, *rest)


class _Recur(torch.autograd.Function):
    """Beside its inputs it keeps only the states at which the tree forks."""

    @staticmethod
    def forward(ctx: Any, schedule: _Schedule, *inputs: Any) -> Tensor:
        tokens = _Tokens(*inputs)
        states = tokens.log_decay.new_empty(schedule.slots, *tokens.state_shape)
        _recur(tokens, states, schedule, out := tokens.value.new_empty(tokens.value.shape), *[_NULL] * 6)
        ctx.save_for_backward(states, *inputs)
        ctx.schedule = schedule
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, *inputs = ctx.saved_tensors
        tokens = _Tokens(*inputs)
        (rows, heads, _), (_, key_heads, key_size) = grad.shape, tokens.key.shape
        d_query, d_key = (grad.new_empty(rows, heads, key_size) for _ in range(2))
        d_value = grad.new_empty(grad.shape)
        d_log_decay, d_beta = (states.new_empty(rows, heads) for _ in range(2))
        gradients = grad.contiguous(), d_query, d_key, d_value, d_log_decay, d_beta, torch.zeros_like(states)
        _recur(tokens, states, ctx.schedule, *gradients)
        if key_heads < heads:
            d_query, d_key = (each.unflatten(1, (key_heads, -1)).sum(2) for each in (d_query, d_key))
        return None, d_query, d_key, d_value, d_log_decay, None if tokens.beta is None else d_beta


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x²) + eps) * weight * silu(gate), along the last dimension."""
    assert (gate.dtype, gate.shape, weight.shape) == (x.dtype, x.shape, x.shape[-1:])
    return _GatedNorm.apply(x.contiguous(), gate.contiguous(), weight.float().contiguous(), float(eps))


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.rest = x.numel() // len(weight), len(weight), eps
        call("gated_norm", x.dtype, x, gate, weight, out := torch.empty_like(x), *ctx.rest)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        d_x, d_gate, parts = torch.empty_like(x), torch.empty_like(x), weight.new_zeros(32, len(weight))
        gradients = grad.contiguous(), d_x, d_gate, parts
        call("gated_norm_backward", x.dtype, x, gate, weight, *gradients, len(parts), *ctx.rest)
        return d_x, d_gate, parts.sum(0), None
