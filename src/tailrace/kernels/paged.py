"""The Triton kernel for decoding: one new token of each sequence attends to the KV cache where it lies."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.scores import Scores


@triton.jit  # type: ignore[untyped-decorator]
def _decode(  # type: ignore[no-untyped-def]
    query,
    store,
    out,
    leaves,
    runs,
    slots,
    positions,
    sinks,
    window,
    scale,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One sequence and one KV head, with all the query heads that share it. ROWS and WIDTH pad SHARING and DIM."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    place, real = ((sequence * KV_HEADS + head) * SHARING + rows) * DIM + columns, (rows < SHARING) & (columns < DIM)
    queries = tl.load(query + place, real, other=0.0)
    oldest = tl.load(positions + sequence) - window + 1
    top, mass = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # each is a first key, whose value is 0
        own = tl.arange(0, ROWS)
        top = tl.maximum(top, tl.load(sinks + head * SHARING + own, own < SHARING, other=0.0).to(tl.float32))
        mass += 1.0
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    number = tl.load(leaves + sequence)
    while number >= 0:
        run = runs + number * 4
        start, stop = tl.load(run) + tl.maximum(oldest - tl.load(run + 2), 0), tl.load(run + 1)
        while start < stop:
            seen = start + tl.arange(0, KEYS) < stop
            slot = tl.load(slots + start + tl.arange(0, KEYS), seen, other=0)
            at, held = store + (slot[:, None] * 2 * KV_HEADS + head) * DIM + columns, seen[:, None] & (columns < DIM)
            keys, values = tl.load(at, held, other=0.0), tl.load(at + KV_HEADS * DIM, held, other=0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            if CAP is not None:  # CAP * tanh(scores / CAP). Triton's own tanh is in each maker's library.
                decay = tl.exp(tl.abs(scores) * (-2.0 / CAP))
                scores = tl.where(scores < 0, -CAP, CAP) * (1.0 - decay) / (1.0 + decay)
            scores = tl.where(seen[None, :], scores, -1e30)
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
            total = total * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
            top, mass = higher, mass * shrink + tl.sum(weights, 1)
            start += KEYS
        number = tl.load(run + 3)
    tl.store(out + place, (total / mass[:, None]).to(out.dtype.element_ty), real)


def decode(
    query: Tensor,
    store: Tensor,
    leaves: Tensor,
    runs: Tensor,
    slots: Tensor,
    positions: Tensor,
    scores: Scores,
) -> Tensor:
    """query: [N, heads, d]; store: [slots, 2, kv_heads, d] -> [N, heads, d].

    runs: [R, 4], for each node of the prefix tree: its start and stop in `slots`, the position of its first key, and
    the number of its parent's run or -1. leaves: [N], the number of each sequence's own run.
    """
    (size, heads, dim), kv_heads, out = query.shape, store.shape[2], query.new_empty(query.shape)
    rows, width = (max(16, triton.next_power_of_2(n)) for n in (heads // kv_heads, dim))  # the least that dot takes
    kernel: Any = _decode[size, kv_heads]
    shape = {"KV_HEADS": kv_heads, "SHARING": heads // kv_heads, "DIM": dim, "ROWS": rows, "WIDTH": width}
    keys = min(64, max(16, 16384 // (width * query.itemsize)))  # within any GPU's shared memory
    sinks = None if scores.sinks is None else scores.sinks.contiguous()
    constants = scores.window or 2**30, float(scores.scale), None if scores.cap is None else float(scores.cap)
    kernel(query.contiguous(), store, out, leaves, runs, slots, positions, sinks, *constants, **shape, KEYS=keys)
    return out
