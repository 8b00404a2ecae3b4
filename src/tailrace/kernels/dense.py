"""Attention of some queries over some keys under one mask, in plain torch, on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.device import is_cpu
from tailrace.kernels.scores import Scores


def in_view(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """[..., Q], [..., K] -> [..., Q, K]. With a window of 4, position 9 sees 6 to 9."""
    distance = query_positions[..., :, None] - key_positions[..., None, :]
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def as_bias(visible: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A mask to add to the scores. It is finite, so that a query which sees nothing gives no NaN."""
    return torch.where(visible.to(device), 0.0, -1e30).to(dtype)


def dense_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scores: Scores) -> Tensor:
    """query: [Q, heads, d]; key, value: [K, kv_heads, d]; bias: [Q, K], or None for causal -> [Q, heads, d]."""
    if not is_cpu(query.device):  # with a mask or in float32, their fused kernels do not take shared KV heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    shared = key.shape[1] != query.shape[1]
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    result = F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None, scale=scores.scale, enable_gqa=shared
    )
    return result.squeeze(0).transpose(0, 1)
