"""What the rollout and validation workers share: prompts in and finished groups out, in one turn or several."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from os.path import commonprefix
from typing import Generic, TypeVar

import torch

from tailrace.config import EvalSettings, RolloutSettings
from tailrace.data import Prompt
from tailrace.data.template import spell
from tailrace.model.files import load_tokenizer, stop_tokens
from tailrace.observe.samples import Episode, Sample, SampleAnswer
from tailrace.resources import release_freed_memory
from tailrace.rollout.interface import Answer, Request
from tailrace.run.plan import Plan
from tailrace.run.workers.engines import start_engine
from tailrace.run.workers.episodes import Episodes
from tailrace.run.workers.replies import Event

Key = TypeVar("Key")
Speller = Callable[[list[int]], str]


@dataclass(frozen=True)
class Generated:
    prompt: list[int]
    answers: list[Answer]
    sample: Sample

    @classmethod
    def of(cls, prompt: Prompt, tokens: list[int], answers: list[Answer], spell: Speller) -> "Generated":
        shown = [_shown(answer, spell) for answer in answers]
        return cls(tokens, answers, Sample(prompt.row, prompt.data_source, prompt.text, prompt.ground_truth, shown))

    def fields(self) -> dict[str, object]:
        return {
            "prompt": torch.tensor(self.prompt, dtype=torch.int32),
            "tokens": torch.tensor([token for answer in self.answers for token in answer.tokens], dtype=torch.int32),
            "sampled": torch.tensor([flag for answer in self.answers for flag in answer.sampled]),
            "sampler": torch.tensor([logprob for answer in self.answers for logprob in answer.logprobs]),
            "sample": self.sample,
        }


def _shown(answer: Answer, spell: Speller) -> SampleAnswer:
    text, versions, spans, done, written = spell(answer.tokens), iter(answer.versions), [], 0, 0
    for version, length in _runs(next(versions) if sampled else None for sampled in answer.sampled):
        done += length
        # A character can take several tokens. It then counts for the last of them.
        so_far = text if done == len(answer.tokens) else spell(answer.tokens[:done])
        end = len(commonprefix([so_far, text]))  # noqa: RUF071
        if end > written:
            spans.append((version, end - written))
            written = end
    return SampleAnswer(text, len(answer.tokens), not answer.stopped, _runs(answer.versions), spans=spans)


def _runs(values: Iterable[Key]) -> list[tuple[Key, int]]:
    return [(value, len(list(run))) for value, run in groupby(values)]


class Generation(Generic[Key]):
    """When it is not `busy` and has unfinished groups, wait for an event from `post`, and call it."""

    def __init__(self, plan: Plan, how: RolloutSettings | EvalSettings, post: Callable[[Event], None]) -> None:
        settings, rollout = plan.settings, plan.settings.rollout
        self._tokenizer = load_tokenizer(plan.model_folder)
        self._stop_tokens = stop_tokens(plan.model_folder, self._tokenizer)
        self._spell = partial(spell, self._tokenizer, stop_tokens=self._stop_tokens)
        self._group_size, self._max_tokens = how.group_size, rollout.max_response_tokens
        self.engine = start_engine(plan, how, self._stop_tokens)
        self._episodes: Episodes | None = None
        if settings.multi_turn:
            self._episodes = Episodes(settings, self.engine, self._tokenizer, self._stop_tokens, post)
        self.unfinished: dict[int, tuple[Key, Prompt]] = {}
        self._ids = count()
        release_freed_memory()
        gc.freeze()  # a full collection over all that transformers has made would stop decoding for half a second

    @property
    def busy(self) -> bool:
        return self.engine.busy

    def add(self, key: Key, prompt: Prompt, seed: str) -> None:
        request = Request(next(self._ids), prompt.tokens, self._group_size, self._max_tokens, seed)
        self.unfinished[request.id] = key, prompt
        if self._episodes:
            self._episodes.begin(request, prompt)
        else:
            self.engine.add(request)

    def step(self) -> list[tuple[Key, Generated]]:
        finished = [self._finish(request, answers) for request, answers in self.engine.step()]
        if self._episodes:
            self._episodes.advance()
        return finished

    def close(self, deadline_s: float) -> None:
        """Close every open environment, and wait for that at most `deadline_s` in all.

        Any thread may call it, whatever the engine's thread is doing. From then on no environment is opened, and a
        group that still needs a tool or its environment never finishes.
        """
        if self._episodes:
            self._episodes.close(deadline_s)

    def _finish(self, request: Request, answers: list[Answer]) -> tuple[Key, Generated]:
        key, prompt = self.unfinished.pop(request.id)
        generated = Generated.of(prompt, request.prompt, answers, self._spell)
        episodes: list[Episode] = self._episodes.finish(request, answers) if self._episodes else []
        for answer, episode in zip(generated.sample.answers, episodes, strict=False):
            answer.episode = episode
        return key, generated
