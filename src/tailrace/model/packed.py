"""The training layout: groups end to end with no padding, each a prompt followed by all of its responses.

tokens     p p p a a a b b c c c      A response sees the prompt and itself. Its last token is only ever a target,
positions  0 1 2 3 4 5 3 4 3 4 5      so it is left out.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tailrace.kernels import cpu, varlen
from tailrace.model.fast.compiled import SpanAttention
from tailrace.model.tiles import Tiles

_Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class PackedLayout:
    def __init__(self, groups: Sequence[tuple[Tensor, Sequence[Tensor]]], device: torch.device) -> None:
        """`groups` holds (prompt, responses), each a 1-D tensor of at least one token."""
        pieces, positions, predictors = [], [], []
        self._groups: list[list[range]] = []  # the rows of each prompt, then of its responses
        self.size = 0
        for prompt, responses in groups:
            spans = [range(self.size, self.size + len(prompt))]
            pieces.append(prompt)
            positions.append(torch.arange(len(prompt)))
            for response in responses:
                span = range(spans[-1].stop, spans[-1].stop + len(response) - 1)
                spans.append(span)
                pieces.append(response[:-1])
                positions.append(torch.arange(len(span)) + len(prompt))
                predictors += [spans[0][-1], *span]
            self._groups.append([span for span in spans if span])
            self.size = spans[-1].stop
        self._positions = torch.cat(positions)
        self._plans: dict[int | None, _Attend] = {}
        self.tokens = torch.cat(pieces).to(device, torch.long)
        self.positions = self._positions.to(device)
        self.predictors = torch.tensor(predictors, device=device)
        """For each response token in order, the row whose hidden state predicts it."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, scale: float) -> Tensor:
        if window not in self._plans:
            self._plans[window] = self._plan(window, query)
        return self._plans[window](query, key, value, scale)

    def _plan(self, window: int | None, like: Tensor) -> _Attend:
        if varlen.supports(like):
            return varlen.Sequences(self._groups, window, like.device)
        if not cpu.supports(like.device):
            return Tiles(self._groups, self._positions, window, like)
        table = []
        for prompt, *responses in self._groups:
            table.append([prompt.start, (responses or [prompt])[-1].stop, prompt.start, prompt.stop, 0])
            table += [
                [response.start, response.stop, response.start, response.stop, len(prompt)] for response in responses
            ]
        spans = cpu.Spans(torch.tensor(table), torch.arange(self.size), self._positions)
        return lambda query, key, value, scale: SpanAttention.apply(query, key, value, spans, window, scale)
