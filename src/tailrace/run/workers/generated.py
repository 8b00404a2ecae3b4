"""A finished group. Its text is decoded when it is first asked for, which need not be on the engine's thread."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import TypeVar

import torch

from tailrace import group as record
from tailrace.data.decoder import Decoder
from tailrace.engine.interface import Response
from tailrace.group import Episode, Group, Prompt
from tailrace.rewards.thoughts import opens_thoughts

Value = TypeVar("Value")


@dataclass
class Generated:
    source: Prompt
    prompt: list[int]
    """The tokens that the responses follow. Those of `source` lack an environment's first observation."""
    responses: list[Response]
    decode: Decoder
    episodes: Sequence[Episode] = ()
    prefill: str = ""
    """The start of the assistant's message, if the responses continue one."""

    @cached_property
    def group(self) -> Group:
        group, thinking = Group(self.source), opens_thoughts(self.decode.tail(self.source.tokens), self.prefill)
        root = group.add_segment(torch.tensor(self.prompt, dtype=torch.int32))
        for index, response in enumerate(self.responses):
            group.responses.append(_shown(response, self.decode, thinking))
            parent, runs = root, _runs(response.loss_mask)
            pieces = torch.tensor(response.tokens, dtype=torch.int32).split([length for _, length in runs])
            for (sampled, _), tokens in zip(runs, pieces, strict=True):
                parent = group.add_segment(tokens, parent, index if sampled else None)
        for shown, episode in zip(group.responses, self.episodes, strict=False):
            shown.episode = episode
        logprobs = [logprob for response in self.responses for logprob in response.logprobs]
        group.per_token["rollout_logprobs"] = torch.tensor(logprobs)
        return group


def _shown(response: Response, decode: Decoder, thinking: bool) -> record.Response:
    """A character that takes several tokens has the version of the last of them."""
    text, versions = decode(response.tokens), iter(response.versions)
    runs = _runs(next(versions) if sampled else None for sampled in response.loss_mask)
    ends = [*decode.offsets(response.tokens, text, accumulate(length for _, length in runs[:-1])), len(text)]
    spans, written = [], 0
    for (version, _), end in zip(runs, ends, strict=False):
        if end > written:
            spans.append((version, end - written))
            written = end
    return record.Response(
        length=len(response.tokens),
        truncated=not response.stopped,
        versions=_runs(response.versions),
        text=text,
        spans=spans,
        starts_in_thoughts=thinking,
    )


def _runs(values: Iterable[Value]) -> list[tuple[Value, int]]:
    return [(value, len(list(run))) for value, run in groupby(values)]
