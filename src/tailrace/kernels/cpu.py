"""The kernels in cpp/, as functions of tensors. They take float32 or bfloat16, and record no gradients."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.device import has_matrix_unit, is_cpu
from tailrace.kernels import build
from tailrace.kernels.scores import Scores

ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (1.5957691216, 0.0713548163)}
"""By transformers' name, a and b such that the function is x sigmoid(a x + b x³)."""

# A product keeps one running sum. Over a vocabulary that would round away the unlikely tokens, so it is taken in parts.
_DEEPEST, _PART = 16384, 1024
_HALF = {torch.float32: 0, torch.bfloat16: 1}


def supports(device: torch.device) -> bool:
    return is_cpu(device) and build.library() is not None


def call(name: str, dtype: torch.dtype, *arguments: Tensor | float) -> None:
    """Call a function of exports.cpp. A tensor is passed as its address, so it must lie as that function expects."""
    function = getattr(build.library(), name)
    if function.argtypes is None:
        function.argtypes = [ctypes.c_double if isinstance(a, float) else ctypes.c_int64 for a in (0, *arguments)]
    function(_HALF[dtype], *[each.data_ptr() if isinstance(each, Tensor) else each for each in arguments])


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None, *, add: bool = False) -> Tensor:
    """[M, K], [K, N] -> [M, N], on any device. `out` may be float32 whatever the factors are."""
    (rows, depth), columns = left.shape, right.shape[1]
    if out is None:
        out = left.new_empty(rows, columns)
    if not multiplies(left) or not all(1 in x.stride() and x.numel() for x in (left, right, out)):
        if out.dtype == left.dtype:
            return out.addmm_(left, right) if add else torch.mm(left, right, out=out)
        return out.add_(left @ right) if add else out.copy_(left @ right)
    assert (right.dtype, len(right), out.shape) == (left.dtype, depth, (rows, columns))
    assert out.dtype in (left.dtype, torch.float32)
    if depth > _DEEPEST and left.dtype == torch.float32:
        parts = zip(left.split(_PART, 1), right.split(_PART), strict=True)
        for number, (columns_of_left, rows_of_right) in enumerate(parts):
            matmul(columns_of_left, rows_of_right, out, add=add or number > 0)
        return out
    a, b, c = (left, right.T, out) if right.stride(0) != 1 else (right.T, left, out.T)  # a weight is best left in place
    factors: list[Tensor | int] = [a, *a.stride(), b, *b.stride(), c, *c.stride()]
    call("product", left.dtype, *factors, _HALF[out.dtype], add, *c.shape, depth)
    return out


def linear(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """[..., K], each [N, K] -> [..., sum of N]. It is `matmul` for each, with the least Python."""
    x, sizes, depth = x.contiguous(), [weight.shape[0] for weight in weights], x.shape[-1]
    out = x.new_empty(*x.shape[:-1], width := sum(sizes))
    if not multiplies(x) or not x.numel():
        return torch.cat([x @ weight.T for weight in weights], -1, out=out)
    place, rows, half = out.data_ptr(), x.numel() // depth, _HALF[x.dtype]
    for weight, size in zip(weights, sizes, strict=True):
        assert weight.dtype == x.dtype and weight.stride() == (depth, 1)
        call("product", x.dtype, weight, depth, 1, x, depth, 1, place, 1, width, half, False, size, rows, depth)
        place += size * x.itemsize
    return out


def multiplies(x: Tensor) -> bool:
    """Whether products of such tensors are best left to the compiled kernel."""
    return supports(x.device) and not (x.dtype == torch.bfloat16 and has_matrix_unit())  # torch's products use that


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """x / sqrt(mean(x²) + eps) * (weight + offset), along the last dimension."""
    x, size = x.contiguous(), x.shape[-1]
    assert (weight.dtype, weight.shape) == (x.dtype, (size,))
    call("rms_norm", x.dtype, x, weight, out := torch.empty_like(x), x.numel() // size, size, eps, offset)
    return out


def rms_norm_backward(x: Tensor, weight: Tensor, grad: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the weight."""
    x, size = x.contiguous(), x.shape[-1]
    d_x, parts = torch.empty_like(x), torch.zeros(32, size)
    shape = len(parts), x.numel() // size, size
    call("rms_norm_backward", x.dtype, x, weight, grad.contiguous(), d_x, parts, *shape, eps, offset)
    return d_x, parts.sum(0)


def rotate_(x: Tensor, cos: Tensor, sin: Tensor, heads: int, direction: float = 1.0) -> Tensor:
    """Rotary positions for the first `heads` of each row. x: [1, T, at least heads * d]; cos, sin: [1, T, d]."""
    (_, rows, size), dim = x.shape, cos.shape[2]
    assert x.is_contiguous() and cos.dtype == sin.dtype == x.dtype and cos.shape[1] == rows and heads * dim <= size
    call("rotate", x.dtype, x, cos.contiguous(), sin.contiguous(), rows, size, heads, dim, direction)
    return x


def gated(both: Tensor, activation: str) -> Tensor:
    """A gate and then an up, [..., 2 N] -> act(gate) * up, [..., N]."""
    out = both.new_empty(*both.shape[:-1], size := both.shape[-1] // 2)
    call("gated", both.dtype, both.contiguous(), out, out.numel() // size, size, *ACTIVATIONS[activation])
    return out


def gated_backward(both: Tensor, grad: Tensor, activation: str) -> Tensor:
    out, size = both.new_empty(both.shape), grad.shape[-1]
    tensors = both.contiguous(), grad.contiguous(), out
    call("gated_backward", both.dtype, *tensors, grad.numel() // size, size, *ACTIVATIONS[activation])
    return out


class Spans(NamedTuple):
    """Which tokens see which keys. All are int64."""

    table: Tensor
    """[S, 5]: the start and stop of a run of tokens, those of a run of `slots`, and the position of its first key.

    A token sees the keys of every span that it is in, if they are neither past its reach nor out of its window.
    """
    slots: Tensor
    """Rows of the keys and values."""
    positions: Tensor
    """[T], of the tokens."""
    reach: Tensor | None = None
    """[T], the last position that each token sees: its own, or inside an image the image's last. None: its own."""


def attend(qkv: Sequence[Tensor], spans: Spans, scores: Scores) -> tuple[Tensor, Tensor]:
    """query: [T, heads, d]; key, value: [slots, kv_heads, d] -> [T, heads, d], and log(sum(exp(scores)))."""
    results = qkv[0].new_empty(qkv[0].shape), torch.empty(qkv[0].shape[:2])
    _attend(qkv, results, spans, scores, (0, 0, 0, 0))
    return results


def attend_backward(
    qkv: Sequence[Tensor], results: Sequence[Tensor], grad: Tensor, spans: Spans, scores: Scores
) -> tuple[Tensor, Tensor, Tensor]:
    """For tokens that are each other's keys. Each key is in one span, and a tree's first span has all its tokens.

    The sinks are not read, since the second of the results holds all that they did. See `sinks_gradient` for theirs.
    """
    d_query, d_key, d_value = (grad.new_empty(grad.shape) for _ in qkv)
    _attend(qkv, results, spans, scores, (grad.contiguous(), d_query, d_key, d_value))
    kv_heads = qkv[1].shape[1]
    return d_query, d_key.unflatten(1, (kv_heads, -1)).sum(2), d_value.unflatten(1, (kv_heads, -1)).sum(2)


def _attend(
    qkv: Sequence[Tensor],
    results: Sequence[Tensor],
    spans: Spans,
    scores: Scores,
    gradients: Sequence[Tensor | int],
) -> None:
    tokens, heads, dim = qkv[0].shape
    reach = spans.positions if spans.reach is None else spans.reach.contiguous()
    assert spans.positions.shape == reach.shape == (tokens,) and reach.dtype == torch.long
    assert qkv[0].dtype == qkv[1].dtype == qkv[2].dtype and qkv[1].shape == qkv[2].shape and qkv[1].shape[2] == dim
    assert scores.sinks is None or scores.sinks.shape == (heads,)
    sinks = 0 if scores.sinks is None else scores.sinks.float().contiguous()
    qkv = [x if x.stride()[1:] == (dim, 1) else x.contiguous() for x in qkv]
    inputs = qkv[0], qkv[0].stride(0), qkv[1], qkv[1].stride(0), qkv[2], qkv[2].stride(0)
    structure = spans.positions, reach, spans.slots, spans.table, len(spans.table), tokens, heads, qkv[1].shape[1], dim
    constants = scores.window or 2**30, float(scores.scale), float(scores.cap or 0)
    call("attend", qkv[0].dtype, *inputs, *results, sinks, *structure, *constants, *gradients)


def softmax_error_(logits: Tensor, targets: Tensor, temperature: float | Tensor) -> tuple[Tensor, Tensor]:
    """[N, V], [N] -> the targets' log-probabilities and the entropies. The logits become p - onehot(target).

    The temperature is one for all, or [N, 1].
    """
    assert logits.is_contiguous() and targets.dtype == torch.long and len(targets) == len(logits)
    if not 0 <= targets.min() <= targets.max() < logits.shape[1]:
        raise IndexError(f"a target is not among the {logits.shape[1]} tokens of the vocabulary")
    results = torch.empty(len(logits)), torch.empty(len(logits))
    temperatures = _for_each_row(temperature, logits)
    call("softmax_error", logits.dtype, logits, targets.contiguous(), *results, *logits.shape, temperatures)
    return results


def softmax_(logits: Tensor, temperature: float | Tensor) -> tuple[Tensor, Tensor]:
    """[N, V] -> log(sum(exp(logits / temperature))) and the entropies. The logits become their probabilities."""
    assert logits.is_contiguous()
    results = torch.empty(len(logits)), torch.empty(len(logits))
    call("softmax", logits.dtype, logits, *results, *logits.shape, _for_each_row(temperature, logits))
    return results


def _for_each_row(temperature: float | Tensor, logits: Tensor) -> Tensor:
    return torch.as_tensor(temperature, dtype=torch.float32).expand(len(logits), 1).contiguous()


def likeliest(logits: Tensor, k: int, temperature: float) -> tuple[Tensor, Tensor]:
    """[N, V] -> the likeliest ids in no order, [N, k], and log-probabilities of those and of the rest, [N, k + 1]."""
    assert 0 < k <= logits.shape[1]
    results = torch.empty(len(logits), k, dtype=torch.long), torch.empty(len(logits), k + 1)
    call("likeliest", logits.dtype, logits.contiguous(), *results, *logits.shape, k, float(temperature))
    return results


def sample(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """[N, V], [N] in [0, 1) -> tokens and their log-probabilities. A temperature of 0 takes the likeliest."""
    assert len(uniforms) == len(logits)
    results = torch.empty(len(logits), dtype=torch.long), torch.empty(len(logits))
    inputs = logits.contiguous(), uniforms.float().contiguous()
    call("sample", logits.dtype, *inputs, *results, *logits.shape, float(temperature))
    return results
