"""Groups as people read them, and the metrics that follow from them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import comb
from statistics import fmean, pstdev
from typing import Any, Literal

import msgspec
from msgspec.structs import replace


class Episode(msgspec.Struct):
    """What happened in an answer of several turns."""

    turns: list[str] = []
    """What the model itself wrote."""
    calls: int = 0
    errors: int = 0
    timeouts: int = 0
    """Of the calls."""
    reward: float = 0.0
    """The sum of the environment's."""
    problem: Literal["timeout", "error"] | None = None
    """How the environment failed, if it did."""
    provoked: bool = False
    """Whether the environment hung or crashed in `step`, on what the model wrote."""


class SampleAnswer(msgspec.Struct):
    text: str
    tokens: int
    """With those of tools and the environment."""
    truncated: bool
    versions: list[tuple[int, int]]
    """Runs of (version, number of sampled tokens), in order."""
    reward: float | None = None
    extras: dict[str, float] = {}
    problem: str | None = None
    """Why the reward is missing: "timeout" or "error"."""
    episode: Episode | None = None
    spans: list[tuple[int | None, int]] = []
    """The text as runs of (version, number of characters). What a tool or the environment wrote has no version."""

    @property
    def accuracy(self) -> float | None:
        """As the scorer reports it, since a shaped reward can differ among answers that are all wrong."""
        return None if self.reward is None else self.extras.get("acc", self.extras.get("score", self.reward))


class Sample(msgspec.Struct):
    """One line of a file in samples/."""

    row: int
    data_source: str
    prompt: str
    ground_truth: Any
    answers: list[SampleAnswer]
    starts_in_thoughts: bool = False
    """Whether the rendered prompt opened `<think>`, so that the responses lack that tag."""

    def versions(self) -> list[int]:
        return [version for answer in self.answers for version, _ in answer.versions]

    def has_signal(self) -> bool:
        """Whether some answers are more right than others."""
        return len({answer.accuracy for answer in self.answers} - {None}) > 1

    def without_text(self) -> "Sample":
        """All that the metrics and the trainers need, which is small whatever the answers' length."""

        def brief(answer: SampleAnswer) -> SampleAnswer:
            episode = answer.episode and replace(answer.episode, turns=[""] * len(answer.episode.turns))
            return replace(answer, text="", episode=episode, spans=[])

        return replace(self, prompt="", ground_truth=None, answers=list(map(brief, self.answers)))

    def with_text_of(self, whole: "Sample") -> "Sample":
        pairs = zip(self.answers, whole.answers, strict=True)
        answers = [replace(own, text=other.text, episode=other.episode, spans=other.spans) for own, other in pairs]
        return replace(whole, answers=answers)


def step_metrics(step: int, samples: Sequence[Sample]) -> dict[str, int | float | None]:
    answers = [answer for sample in samples for answer in sample.answers]
    rewards = [answer.reward for answer in answers if answer.reward is not None]
    lags = [(step - 1 - version, tokens) for answer in answers for version, tokens in answer.versions]
    return {
        **_extras("reward", answers),
        "reward/mean": fmean(rewards) if rewards else None,
        "reward/std": pstdev(rewards) if rewards else None,
        **_episodes([answer.episode for answer in answers if answer.episode]),
        "groups/no_signal": sum(not sample.has_signal() for sample in samples),
        "response_length/mean": fmean(answer.tokens for answer in answers),
        "response_length/truncated": fmean(answer.truncated for answer in answers),
        "staleness/max": max(lag for lag, _ in lags),
        "staleness/mean": fmean([lag for lag, _ in lags], [tokens for _, tokens in lags]),
        "staleness/mixed_answers": sum(len(answer.versions) > 1 for answer in answers),
    }


def validation_metrics(
    samples: Sequence[Sample], *, rewarded: bool = True, problems: Sequence[Hashable] = ()
) -> dict[str, int | float | None]:
    """`problems` has for each sample a key, equal for rows that pose the same one. It turns on mean@k and pass@k."""
    by_source: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        by_source[sample.data_source] += [answer.reward for answer in sample.answers if answer.reward is not None]
    answers = [answer for sample in samples for answer in sample.answers]
    rewards = [answer.reward for answer in answers if answer.reward is not None]
    return {
        **_extras("val", answers),
        **{f"val/{source}/score": fmean(r) for source, r in by_source.items() if r and len(by_source) > 1},
        **(_at_k(samples, problems) if problems else {}),
        "val/score": fmean(rewards) if rewards else None,
        "val/prompts": len(samples),
        "val/missing": len(answers) - len(rewards) if rewarded else 0,
        "val/truncated": fmean(answer.truncated for answer in answers),
    }


def _at_k(samples: Sequence[Sample], keys: Sequence[Hashable]) -> dict[str, float]:
    sources: dict[str, dict[Hashable, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for sample, key in zip(samples, keys, strict=True):
        sources[sample.data_source][key] += [answer.accuracy for answer in sample.answers]
    metrics = {}
    for source, problems in sources.items():
        k = min(map(len, problems.values()))
        scored = [[accuracy for accuracy in tries if accuracy is not None] for tries in problems.values()]
        if any(scored):
            metrics[f"val/{source}/mean@{k}"] = fmean(fmean(tries) for tries in scored if tries)
        if any(scored) and {accuracy for tries in scored for accuracy in tries} <= {-1, 0, 1}:
            # The chance that k of a problem's tries, drawn without replacement, are not all wrong.
            counts = [(len(tries), sum(accuracy != 1 for accuracy in tries)) for tries in problems.values()]
            metrics[f"val/{source}/pass@{k}"] = fmean(1 - comb(wrong, k) / comb(total, k) for total, wrong in counts)
    return metrics


def _episodes(episodes: Sequence[Episode]) -> dict[str, float]:
    if not episodes:
        return {}
    counts = {f"tools/{name}": sum(getattr(e, name) for e in episodes) for name in ("calls", "errors", "timeouts")}
    return {"turns/mean": fmean(len(episode.turns) for episode in episodes), **counts}


def _extras(prefix: str, answers: Sequence[SampleAnswer]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for answer in answers:
        for name, value in answer.extras.items():
            values[name].append(value)
    return {f"{prefix}/{name}": fmean(found) for name, found in values.items()}
