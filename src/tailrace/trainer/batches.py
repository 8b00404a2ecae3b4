"""Scored groups, and their division among updates, trainers and micro-batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tailrace.model.network import hidden_states
from tailrace.model.packed import PackedLayout


@dataclass(frozen=True, eq=False)
class Response:
    tokens: Tensor
    """Token ids, with the stop token if there is one."""
    loss_mask: Tensor
    """For each of them, whether the model wrote it. What a tool wrote is attended to, and is in no loss."""
    reward: float | None = None
    per_token: dict[str, Tensor] = field(default_factory=dict)
    """By name, what is known of each sampled token: see `objective.py`."""

    @cached_property
    def length(self) -> int:
        """In sampled tokens."""
        return int(self.loss_mask.sum())


@dataclass(frozen=True)
class Group:
    """A prompt with its responses, or with those of them that go into one micro-batch."""

    prompt: Tensor
    responses: list[Response]

    @property
    def tokens(self) -> int:
        """Rows in the packed layout."""
        return len(self.prompt) + sum(len(response.tokens) - 1 for response in self.responses)


BLANK = [Group(torch.tensor([0]), [Response(torch.tensor([0]), torch.tensor([True]))])]
"""The least that can go through a model."""


def responses_of(groups: Iterable[Group]) -> list[Response]:
    return [response for group in groups for response in group.responses]


def hand_out(responses: Sequence[Response], name: str, values: Tensor) -> None:
    """`values` has a row for each sampled token of these responses."""
    for response, own in zip(responses, values.split([response.length for response in responses]), strict=True):
        response.per_token[name] = own


def forward(model: PreTrainedModel, batch: Sequence[Group]) -> tuple[Tensor, Tensor]:
    """For the N sampled tokens, in order -> the hidden states that predict them, [N, H], and their ids, [N]."""
    responses, device = responses_of(batch), model.device
    layout = PackedLayout(
        [(group.prompt, [response.tokens for response in group.responses]) for group in batch], device
    )
    loss_mask = torch.cat([response.loss_mask for response in responses]).to(device)
    targets = torch.cat([response.tokens for response in responses]).to(device, torch.long)
    # A student may sample one of the rows that pad its vocabulary, which a teacher may not have.
    hidden = hidden_states(model, layout.tokens.clamp(max=model.config.vocab_size - 1), layout.positions, layout)
    return hidden.index_select(0, layout.predictors[loss_mask]), targets[loss_mask]


def mini_batches(groups: Sequence[Group], count: int) -> list[Sequence[Group]]:
    """In order, and as equal as can be. A run's last step may be too short for them all."""
    count = min(count, len(groups))
    return [groups[index * len(groups) // count : (index + 1) * len(groups) // count] for index in range(count)]


def balance(groups: Sequence[Group], ranks: Sequence[int]) -> dict[int, list[Group]]:
    """About as many tokens for each rank: the largest goes to the rank that has the fewest. A group is split only if
    it is more than a rank's part by itself."""
    part = -(-sum(group.tokens for group in groups) // len(ranks))
    given: dict[int, list[Group]] = {rank: [] for rank in ranks}
    tokens = dict.fromkeys(ranks, 0)
    for group in _largest_first(groups, part):
        given[rank := min(ranks, key=tokens.__getitem__)].append(group)
        tokens[rank] += group.tokens
    return given


def micro_batches(groups: Iterable[Group], budget: int) -> list[list[Group]]:
    """First fit, largest first. A group is split, and its prompt computed again, only if it is over the budget by
    itself. A single response is never split, so it may exceed the budget."""
    batches: list[list[Group]] = []
    sizes: list[int] = []
    for group in _largest_first(groups, budget):
        tokens = group.tokens
        index = next((index for index, size in enumerate(sizes) if size + tokens <= budget), len(sizes))
        if index == len(sizes):
            batches.append([])
            sizes.append(0)
        batches[index].append(group)
        sizes[index] += tokens
    return batches


def _largest_first(groups: Iterable[Group], budget: int) -> list[Group]:
    return sorted((part for whole in groups for part in _split(whole, budget)), key=lambda part: -part.tokens)


def _split(whole: Group, budget: int) -> list[Group]:
    parts: list[Group] = []
    for response in whole.responses:
        if not parts or parts[-1].tokens + len(response.tokens) - 1 > budget:
            parts.append(Group(whole.prompt, []))
        parts[-1].responses.append(response)
    return parts
