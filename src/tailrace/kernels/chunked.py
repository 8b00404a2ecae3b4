"""The functions of `recurrence.py` in plain torch, for any device. Autograd gives their gradients."""

from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.kernels.chains import Chains, Link

CHUNK = 64


class _Taps(NamedTuple):
    """Indices into the T inputs, then a row of zeros, then the rows of the `stored` states."""

    stored: Tensor
    earlier: Tensor
    """[K - 1, T]: the inputs that come before each token on its path, oldest first."""
    targets: Tensor
    finals: Tensor
    """[targets, K - 1]: what each of those states is left with."""


def _plan_taps(chains: Chains, kept: int, device: torch.device) -> _Taps:
    stored: list[int] = []
    histories = {-1: [chains.rows] * kept}
    earlier = torch.arange(chains.rows) + torch.arange(-kept, 0)[:, None]
    rows: list[int] = []
    windows: list[list[int]] = []
    for start, stop, source, target in chains.links:
        if source not in histories:
            first = chains.rows + 1 + kept * len(stored)
            histories[source] = list(range(first, first + kept))
            stored.append(source)
        opening = range(start, min(stop, start + kept))  # only these tokens reach back past the run
        line = [*histories[source], *opening]
        rows += opening
        windows += [line[offset : offset + kept] for offset in range(len(opening))]
        histories[target] = [*histories[source][stop - start :], *range(max(start, stop - kept), stop)]
    earlier[:, rows] = torch.tensor(windows, dtype=torch.long).view(len(rows), kept).T
    targets = sorted({link.target for link in chains.links})
    parts = stored, earlier, targets, [histories[target] for target in targets]
    return _Taps(*(torch.as_tensor(part, dtype=torch.long, device=device) for part in parts))


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, chains: Chains, states: Tensor | None, silu: bool
) -> Tensor:
    taps = chains.plan(_plan_taps, weight.shape[1] - 1, x.device)
    stored = [] if states is None else [states[taps.stored].flatten(0, 1)]
    inputs = torch.cat([x, x.new_zeros(1, x.shape[1]), *stored])
    *earlier_weights, own_weight = weight.float().T.contiguous()
    out = x * own_weight if bias is None else torch.addcmul(bias.float(), x, own_weight)
    for rows, tap_weight in zip(taps.earlier, earlier_weights, strict=True):
        out = out.addcmul(inputs.index_select(0, rows), tap_weight)
    if states is not None:
        states[taps.targets] = inputs[taps.finals]
    return (F.silu(out) if silu else out).to(x.dtype)


class _Batch(NamedTuple):
    """Runs that do not depend on each other, longest first, cut into chunks: all first chunks, then all second ones."""

    sources: Tensor
    fresh: Tensor | None
    """Which runs start from zeros, if any do."""
    targets: Tensor
    rows: Tensor
    """[chunks, chunk size]. Row T fills up a run's last chunk."""
    counts: list[int]
    """How many runs have a first chunk, a second, and so on."""


def _plan_batch(links: list[Link], padding: int, device: torch.device) -> _Batch:
    starts, stops, sources, targets = torch.tensor(links).T
    size = min(CHUNK, links[0].length)
    firsts = starts + torch.arange(0, links[0].length, size)[:, None]
    exists = firsts < stops
    rows = firsts[exists][:, None] + torch.arange(size)
    rows[rows >= stops.expand_as(firsts)[exists][:, None]] = padding
    fresh = (sources < 0).view(-1, 1, 1, 1).to(device) if sources.min() < 0 else None
    return _Batch(sources.clamp(min=0).to(device), fresh, targets.to(device), rows.to(device), exists.sum(1).tolist())


def _plan_batches(chains: Chains, device: torch.device) -> tuple[list[_Batch], Tensor]:
    """Return the batches in order, and where each token lies among all their rows."""
    batches = [
        _plan_batch(list(links), chains.rows, device)
        for wave in chains.waves
        for _, links in groupby(sorted(wave, key=lambda link: -link.length), key=lambda link: link.length == 1)
    ]
    return batches, torch.cat([batch.rows.flatten() for batch in batches]).argsort()[: chains.rows]


def recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    chains: Chains,
    states: Tensor | None,
) -> Tensor:
    batches, places = chains.plan(_plan_batches, value.device)
    (_, heads, value_size), (_, key_heads, key_size) = value.shape, key.shape
    if states is None:
        states = log_decay.new_zeros(chains.slots, heads, key_size, value_size)
    query, key = query.float(), key.float()
    if beta is not None:
        query, key = _unit(query) * key_size**-0.5, _unit(key)
    query, key = (x.repeat_interleave(heads // key_heads, 1) for x in (query, key))
    inputs = [query, key, value.float(), log_decay[..., None], *([] if beta is None else [beta.float()[..., None]])]
    # A row of zeros leaves a state as it is.
    inputs = [F.pad(x, (0, 0, 0, 0, 0, 1)) for x in inputs]

    results = []
    for batch in batches:
        state = states.index_select(0, batch.sources)
        if batch.fresh is not None:
            state.masked_fill_(batch.fresh, 0)
        chunks = [
            x.index_select(0, batch.rows.flatten()).unflatten(0, batch.rows.shape).transpose(1, 2) for x in inputs
        ]
        out, state = _step(state, *chunks) if batch.rows.shape[1] == 1 else _scan(batch.counts, state, *chunks)
        states.index_copy_(0, batch.targets, state)
        results.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(results).index_select(0, places).to(value.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One token of each run. state: [runs, H, dk, dv]; the rest: [runs, H, 1, size] -> the outputs and the states."""
    state = state * log_decay.exp()
    written = value if beta is None else beta * (value - key @ state)
    state = state.addcmul(key.mT, written)
    return query @ state, state


def _scan(
    counts: list[int],
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """state: [runs, H, dk, dv]; the rest: [chunks, H, chunk size, size] -> the outputs and the runs' last states.

    In a chunk that starts from S, let a[i] be the decay up to token i, D[i, j] that from j to i, and w[j] what
    token j writes. Then out[i] = a[i] q[i] S + sum over j <= i of D[i, j] (q[i] . k[j]) w[j]. The delta rule writes
    w[i] = beta[i] (v[i] - a[i] k[i] S - sum over j < i of D[i, j] (k[i] . k[j]) w[j]), which is a triangular system.
    """
    size = key.shape[2]
    # Each span is summed by itself: the difference of two running sums would lose a weak decay after a strong one.
    between = log_decay.expand(-1, -1, -1, size).tril(-1).cumsum(2).exp().tril()
    decay = log_decay.cumsum(2).exp()
    mixing = None
    if beta is not None:
        identity = torch.eye(size, device=key.device)
        system = beta * between * (key @ key.mT)
        mixing = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
        value = mixing @ value
    erasers = [None] * len(counts) if mixing is None else ((mixing * decay.mT) @ key).split(counts)
    parts = value, query * decay, between * (query @ key.mT), key.mT * between[:, :, -1:], decay[:, :, -1:]

    results, finished = [], []
    for eraser, written, reader, scores, writer, total in zip(erasers, *(x.split(counts) for x in parts), strict=True):
        if len(written) < len(state):
            state, done = state.split([len(written), len(state) - len(written)])
            finished.append(done)
        if eraser is not None:
            written = written - eraser @ state
        results.append(reader @ state + scores @ written)
        state = torch.addcmul(writer @ written, state, total)
    return torch.cat(results), torch.cat([state, *reversed(finished)])
