"""A stand-in for FlashAttention's kernel for sequences of varying length."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def flash(query, key, value, query_ends, key_ends, most_queries, most_keys, *, scale, window_size, enable_gqa):
    """FlashAttention's rule: a sequence's last query is level with its last key."""
    assert (query_ends.diff().max(), key_ends.diff().max(), key_ends.dtype) == (most_queries, most_keys, torch.int32)
    results, (back, ahead) = [], window_size
    for (start, stop), (first, last) in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        distance = torch.arange(start - stop, 0)[:, None] - torch.arange(first - last, 0)
        mask = (distance >= -ahead) & ((distance <= back) | (back == -1))
        heads = (x.transpose(0, 1) for x in (query[start:stop], key[first:last], value[first:last]))
        results.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(results, 1).transpose(0, 1)
