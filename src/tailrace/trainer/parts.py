"""The trainer's views of the record: a group with fewer responses, and the part of a group that one pass trains."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tailrace.group import Group, Prompt, Response, Segment
from tailrace.model.network import hidden_states
from tailrace.model.packed import PackedLayout


@dataclass(frozen=True, eq=False)
class Part:
    """Some loss segments of a group. Their ancestors are computed with them, as context that is in no loss."""

    group: Group
    segments: Sequence[int]
    """In the record's order: response by response, and then by index."""

    @classmethod
    def whole(cls, group: Group) -> "Part":
        return cls(group, [index for own in group.loss_segments() for index in own])

    @cached_property
    def by_response(self) -> list[list[int]]:
        """Its segments, in one list for each response that has any of them."""
        return [list(own) for _, own in groupby(self.segments, lambda index: self.group.segments[index].response)]

    @property
    def lengths(self) -> list[int]:
        """How many loss tokens each of those responses has here."""
        return [sum(len(self.group.segments[index].tokens) for index in own) for own in self.by_response]

    @cached_property
    def rows(self) -> Tensor:
        """[loss tokens]: their rows in the group's per-token fields."""
        order, own = Part.whole(self.group).segments, set(self.segments)
        sizes = torch.tensor([len(self.group.segments[index].tokens) for index in order])
        return torch.tensor([index in own for index in order]).repeat_interleave(sizes).nonzero()[:, 0]

    @cached_property
    def chains(self) -> list[list[Segment]]:
        """The segments of each response, from below the prompt to its end."""
        segments = self.group.segments
        child = {segment.parent: index for index, segment in enumerate(segments)}
        found = []
        for *_, last in self.by_response:
            while last in child:
                last = child[last]
            found.append([segments[index] for index in self.group.path(last)[1:]])
        return found

    @cached_property
    def tokens(self) -> int:
        """How many rows it takes in the packed layout."""
        below = sum(len(segment.tokens) for chain in self.chains for segment in chain)
        return len(self.group.segments[0].tokens) + below - len(self.chains)


_TOKEN = torch.tensor([0])
BLANK = [Part.whole(Group(Prompt(0, [0]), [Response()], [Segment(_TOKEN), Segment(_TOKEN, 0, 0)]))]
"""The least that can go through a model."""


def with_responses(group: Group, kept: Sequence[int]) -> Group:
    """Return a copy that has only these responses, which ascend. The others' segments stay, in no loss."""
    numbers: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
    loss_segments = group.loss_segments()
    rows = Part(group, [index for response in kept for index in loss_segments[response]]).rows
    return replace(
        group,
        responses=[group.responses[response] for response in kept],
        segments=[replace(segment, response=numbers.get(segment.response)) for segment in group.segments],
        per_token={
            name: values if len(rows) == len(values) else values[rows] for name, values in group.per_token.items()
        },
    )


def set_field(groups: Iterable[Group], name: str, values: Tensor) -> None:
    """Give each group its rows of `values`, which has one for each loss token of them all."""
    start = 0
    for group in groups:
        stop = start + sum(group.loss_lengths())
        group.per_token[name] = values[start:stop]
        start = stop


def forward(model: PreTrainedModel, parts: Sequence[Part]) -> tuple[Tensor, Tensor]:
    """For the N loss tokens, in order, return the hidden states that predict them, [N, H], and their ids, [N]."""
    groups = [
        (part.group.segments[0].tokens, [torch.cat([segment.tokens for segment in chain]) for chain in part.chains])
        for part in parts
    ]
    layout = PackedLayout(groups, model.device)
    segments = [segment for part in parts for chain in part.chains for segment in chain]
    loss_mask = torch.cat([torch.full([len(each.tokens)], each.response is not None) for each in segments])
    targets = torch.cat([segment.tokens for segment in segments])[loss_mask].to(model.device, torch.long)
    # A student may sample one of the rows that pad its vocabulary, which a teacher may not have.
    hidden = hidden_states(model, layout.tokens.clamp(max=model.config.vocab_size - 1), layout.positions, layout)
    return hidden.index_select(0, layout.predictors[loss_mask.to(model.device)]), targets
