"""Attention over packed groups by torch's own kernel, on any device.

One mask over the whole row would spend most of its time on pairs that cannot see each other. The row is cut into
tiles instead: runs of queries, each with only the keys that it can see.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.device import is_cpu
from tailrace.model.attention import as_bias, dense_attention, in_view
from tailrace.model.fast.recompute import recomputable

_SHORT = 128  # neighbouring sequences share a tile up to this many tokens, since each call has a fixed cost
_LONG = 512  # a response beyond this many tokens is worth a tile with no mask in memory


@dataclass(frozen=True)
class _Tile:
    queries: range
    keys: Tensor
    bias: Tensor | None  # None: plainly causal, with the queries at the end of the keys


class Tiles:
    def __init__(self, groups: list[list[range]], positions: Tensor, window: int | None, like: Tensor) -> None:
        """`groups` has the rows of each prompt, and then of its responses. `positions` is on the CPU."""
        self._positions = positions
        self._sequence = torch.repeat_interleave(torch.tensor([len(span) for spans in groups for span in spans]))
        # On tiles this small, the CPU's bfloat16 kernel takes twice as long to go backward.
        like = like.new_empty(0, dtype=torch.float32 if is_cpu(like.device) else like.dtype)
        self._tiles = [tile for spans in groups for tile in self._cut(spans, window, like)]
        self._rows, self._dtype = torch.cat([tile.keys for tile in self._tiles]).to(like.device), like.dtype

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        tiles, rows, dtype = self._tiles, self._rows, query.dtype
        query, key, value = (x.to(self._dtype) for x in (query, key, value))
        # One gather and one split, since the gradient of each separate slice would be a zero-filled copy of the whole.
        queries = query.split([len(tile.queries) for tile in tiles])
        keys, values = (x.index_select(0, rows).split([len(tile.keys) for tile in tiles]) for x in (key, value))
        results = []
        for tile, q, k, v in zip(tiles, queries, keys, values, strict=True):
            if tile.bias is None and (skip := len(k) - len(q)):
                # The causal kernel wants a square. Blank queries stand in for the prompt's, and their rows are dropped.
                square = torch.cat([q.new_zeros(skip, *q.shape[1:]), q])
                results.append(dense_attention(square, k, v, None, scale)[skip:])
            else:
                results.append(dense_attention(q, k, v, tile.bias, scale))
        kept = [result.detach() for result in results]
        return recomputable(torch.cat(results).to(dtype), lambda: torch.cat(kept).to(dtype))

    def _cut(self, spans: list[range], window: int | None, like: Tensor) -> Iterator[_Tile]:
        prompt = spans[0]
        for run in _runs(spans):
            before = range(prompt.start, min(prompt.stop, run.start))
            alone, fits = run in spans, window is None or len(before) + len(run) <= window
            if alone and fits and (run == prompt or len(run) > max(_LONG, len(prompt))):
                yield _Tile(run, torch.tensor([*before, *run]), None)
                continue
            stride = len(run) if fits else max(_SHORT, window or 0)
            for start in range(run.start, run.stop, stride):
                queries = range(start, min(start + stride, run.stop))
                first = run.start if window is None else max(run.start, start - window + 1)
                rows, keys = torch.tensor(queries), torch.tensor([*before, *range(first, queries.stop)])
                visible = in_view(self._positions[rows], self._positions[keys], window)
                visible &= (keys < prompt.stop) | (self._sequence[keys] == self._sequence[rows, None])
                seen = visible.any(0)
                yield _Tile(queries, keys[seen], as_bias(visible[:, seen], like.dtype, like.device))


def _runs(spans: list[range]) -> list[range]:
    runs = spans[:1]
    for span in spans[1:]:
        if len(runs[-1]) + len(span) <= _SHORT:
            runs[-1] = range(runs[-1].start, span.stop)
        else:
            runs.append(span)
    return runs
