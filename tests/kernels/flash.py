"""A stand-in for FlashAttention's kernel for sequences of varying length."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def flash(
    query, key, value, query_ends, key_ends, most_queries, most_keys, *, scale, window_size, enable_gqa, return_aux=None
):
    """FlashAttention's rules: a sequence's last query is level with its last key, and log(sum(exp(scores))), which is
    [heads, tokens], passes no gradient."""
    assert (query_ends.diff().max(), key_ends.diff().max(), key_ends.dtype) == (most_queries, most_keys, torch.int32)
    results, masses, (back, ahead) = [], [], window_size
    for (start, stop), (first, last) in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        distance = torch.arange(start - stop, 0)[:, None] - torch.arange(first - last, 0)
        mask = (distance >= -ahead) & ((distance <= back) | (back == -1))
        q, k, v = (x.transpose(0, 1) for x in (query[start:stop], key[first:last], value[first:last]))
        results.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa))
        if return_aux is not None and return_aux.lse:
            scores = q.detach().float() @ k.detach().float().repeat_interleave(len(q) // len(k), 0).mT * scale
            masses.append(scores.masked_fill(~mask, -torch.inf).logsumexp(-1))
    out = torch.cat(results, 1).transpose(0, 1)
    return (out, torch.cat(masses, 1)) if masses else out
