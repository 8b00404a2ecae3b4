"""A finished group. Its text is decoded when it is first asked for, which need not be on the engine's thread."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import TypeVar

import torch

from tailrace.data import Prompt
from tailrace.data.decoder import Decoder
from tailrace.engine.interface import Answer
from tailrace.observe.samples import Episode, Sample, SampleAnswer
from tailrace.rewards.thoughts import opens_thoughts

Value = TypeVar("Value")


@dataclass
class Generated:
    source: Prompt
    prompt: list[int]
    """The tokens that the responses follow. Those of `source` lack an environment's first observation."""
    answers: list[Answer]
    decode: Decoder
    episodes: Sequence[Episode] = ()
    prefill: str = ""
    """The start of the assistant's message, if the responses continue one."""

    @cached_property
    def sample(self) -> Sample:
        shown = [_shown(answer, self.decode) for answer in self.answers]
        for answer, episode in zip(shown, self.episodes, strict=False):
            answer.episode = episode
        source = self.source
        thinking = opens_thoughts(self.decode.tail(source.tokens), self.prefill)
        return Sample(
            source.row, source.data_source, source.text, source.ground_truth, shown, starts_in_thoughts=thinking
        )

    def fields(self) -> dict[str, object]:
        return {
            "prompt": torch.tensor(self.prompt, dtype=torch.int32),
            "tokens": torch.tensor([token for answer in self.answers for token in answer.tokens], dtype=torch.int32),
            "sampled": torch.tensor([flag for answer in self.answers for flag in answer.sampled]),
            "sampler": torch.tensor([logprob for answer in self.answers for logprob in answer.logprobs]),
            "sample": self.sample,
        }


def _shown(answer: Answer, decode: Decoder) -> SampleAnswer:
    """A character that takes several tokens has the version of the last of them."""
    text, versions = decode(answer.tokens), iter(answer.versions)
    runs = _runs(next(versions) if sampled else None for sampled in answer.sampled)
    ends = [*decode.offsets(answer.tokens, text, accumulate(length for _, length in runs[:-1])), len(text)]
    spans, written = [], 0
    for (version, _), end in zip(runs, ends, strict=False):
        if end > written:
            spans.append((version, end - written))
            written = end
    return SampleAnswer(text, len(answer.tokens), not answer.stopped, _runs(answer.versions), spans=spans)


def _runs(values: Iterable[Value]) -> list[tuple[Value, int]]:
    return [(value, len(list(run))) for value, run in groupby(values)]
