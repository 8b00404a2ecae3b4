"""AdamW on the CPU, with the same bits on every machine.

Each replica applies the summed gradient by itself, and they must stay equal although their CPUs may differ and one may
have no compiler. So each operation is rounded to float32 by itself, in one order, by cpp/adamw.h and by NumPy alike.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels import cpu

_PIECE = 1 << 15  # elements that NumPy takes at once, so that they stay in the cache


class AdamW(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    step: float
    """Counted from 1."""
    clipping: float
    """What the gradient is first multiplied by."""


class _Factors(NamedTuple):
    """The constants of one update, in the order in which the kernel takes them."""

    clipping: float
    new_mean: float
    old_square: float
    new_square: float
    unbias: float
    eps: float
    stride: float
    kept: float

    @classmethod
    def of(cls, options: AdamW) -> "_Factors":
        lr, beta1, beta2, eps, weight_decay, step, clipping = map(float, options)
        unbias, stride = 1 / math.sqrt(1 - beta2**step), lr / (1 - beta1**step)
        return cls(clipping, 1 - beta1, beta2, 1 - beta2, unbias, eps, stride, 1 - lr * weight_decay)


def adamw_(weights: Tensor, grad: Tensor, means: Tensor, squares: Tensor, rounded: Tensor, options: AdamW) -> float:
    """Update float32 weights and their moments, clear the gradient, and return the new weights' norm.

    `rounded` gets the new weights in bfloat16, unless it is `weights` itself.
    """
    tensors, factors = (weights, grad, means, squares), _Factors.of(options)
    assert all(each.shape == weights.shape and each.is_contiguous() for each in (*tensors, rounded))
    assert all(each.dtype == torch.float32 for each in tensors)
    if cpu.supports(weights.device):
        norm = torch.empty((), dtype=torch.float64)
        cpu.call("adamw", rounded.dtype, *tensors, rounded, norm, weights.numel(), *factors)
        return float(norm)
    pieces = zip(*(each.detach().view(-1).split(_PIECE) for each in tensors), strict=True)
    total = sum(_with_numpy(piece, factors) for piece in pieces)
    if rounded is not weights:
        rounded.copy_(weights)
    return math.sqrt(total)


@np.errstate(all="ignore")
def _with_numpy(tensors: tuple[Tensor, ...], factors: _Factors) -> float:
    """Return the sum of the new weights' squares. Which operations torch fuses would depend on the CPU."""
    weights, grad, means, squares = (each.numpy() for each in tensors)
    clipping, new_mean, old_square, new_square, unbias, eps, stride, kept = np.array(factors, np.float32)
    grad *= clipping
    means += (grad - means) * new_mean
    squares *= old_square
    squares += grad * grad * new_square
    weights *= kept
    weights -= stride * means / (np.sqrt(squares) * unbias + eps)
    grad.fill(0)
    return float(np.square(weights).sum())
