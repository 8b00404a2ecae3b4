"""A finished group. Its text is decoded when it is first asked for, which need not be on the engine's thread."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import TypeVar

import torch

from tailrace.data import Prompt
from tailrace.data.decoder import Decoder
from tailrace.engine.interface import Response
from tailrace.observe.samples import Episode, Sample, SampleResponse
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
    def sample(self) -> Sample:
        shown = [_shown(response, self.decode) for response in self.responses]
        for response, episode in zip(shown, self.episodes, strict=False):
            response.episode = episode
        source = self.source
        thinking = opens_thoughts(self.decode.tail(source.tokens), self.prefill)
        return Sample(
            source.row, source.data_source, source.text, source.ground_truth, shown, starts_in_thoughts=thinking
        )

    def fields(self) -> dict[str, object]:
        return {
            "prompt": torch.tensor(self.prompt, dtype=torch.int32),
            "tokens": torch.tensor(
                [token for response in self.responses for token in response.tokens], dtype=torch.int32
            ),
            "loss_mask": torch.tensor([flag for response in self.responses for flag in response.loss_mask]),
            "rollout_logprobs": torch.tensor([logprob for response in self.responses for logprob in response.logprobs]),
            "sample": self.sample,
        }


def _shown(response: Response, decode: Decoder) -> SampleResponse:
    """A character that takes several tokens has the version of the last of them."""
    text, versions = decode(response.tokens), iter(response.versions)
    runs = _runs(next(versions) if sampled else None for sampled in response.loss_mask)
    ends = [*decode.offsets(response.tokens, text, accumulate(length for _, length in runs[:-1])), len(text)]
    spans, written = [], 0
    for (version, _), end in zip(runs, ends, strict=False):
        if end > written:
            spans.append((version, end - written))
            written = end
    return SampleResponse(text, len(response.tokens), not response.stopped, _runs(response.versions), spans=spans)


def _runs(values: Iterable[Value]) -> list[tuple[Value, int]]:
    return [(value, len(list(run))) for value, run in groupby(values)]
