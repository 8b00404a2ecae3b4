"""The attention that every transformers layer calls. What a token sees is decided by a layout, not by a mask."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from tailrace.device import is_cpu

IMPLEMENTATION = "tailrace"


class Layout(Protocol):
    """How a flat row of tokens is made of sequences: packed groups in training, KV slots in rollout."""

    size: int
    """The number of real tokens."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, scale: float) -> Tensor:
        """query: [size, heads, d]; key, value: [size, kv_heads, d] -> [size, heads, d]."""


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,
    *,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    output: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query: [1, heads, T, d]; key, value: [1, kv_heads, T, d] -> [size, heads, d], and no attention weights.

    With `output`, [at least size, heads, d], the real tokens' rows are written into it, the rest are left alone, and
    that same tensor is returned. This is the one way out for every layout and window, so no path can forget it.
    """
    query, key, value = (x.squeeze(0).transpose(0, 1)[: layout.size] for x in (query, key, value))
    result = layout.attend(query, key, value, module.layer_idx, sliding_window, scaling)  # type: ignore[arg-type]
    if output is None:
        return result, None
    output[: layout.size] = result
    return output, None


AttentionInterface.register(IMPLEMENTATION, attention)


def in_view(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """[..., Q], [..., K] -> [..., Q, K]. With a window of 4, position 9 sees 6 to 9."""
    distance = query_positions[..., :, None] - key_positions[..., None, :]
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def as_bias(visible: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A mask to add to the scores. It is finite, so that a query which sees nothing gives no NaN."""
    return torch.where(visible.to(device), 0.0, -1e30).to(dtype)


def dense_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """query: [Q, heads, d]; key, value: [K, kv_heads, d]; bias: [Q, K], or None for causal -> [Q, heads, d]."""
    if not is_cpu(query.device):  # with a mask or in float32, their fused kernels do not take shared KV heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    shared = key.shape[1] != query.shape[1]
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    result = F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None, scale=scale, enable_gqa=shared
    )
    return result.squeeze(0).transpose(0, 1)
