"""Attention as its formula says, with one mask over all the tokens and in float64."""

import torch


def attention(query, key, value, visible, scores):
    """query: [Q, heads, d]; key, value: [K, kv_heads, d]; visible: [Q, K] -> [Q, heads, d]."""
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    logits = torch.einsum("qhd,khd->hqk", query.double(), key) * scores.scale
    if scores.cap is not None:
        logits = scores.cap * torch.tanh(logits / scores.cap)
    logits = logits.masked_fill(~visible, -torch.inf)
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.double()[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., : len(key)], value)
