"""Groups as people read them, and the metrics that follow from them."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from math import comb
from statistics import fmean, pstdev
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

Metrics = dict[str, int | float | None]

_STEP_NAMES = ("mean", "std", "errors", "timeouts")
_VALIDATION_NAMES = ("prompts", "missing", "truncated", "kl")


class Episode(msgspec.Struct):
    """What happened in a response of several turns."""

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


class SampleResponse(msgspec.Struct):
    text: str
    tokens: int
    """With those of tools and the environment."""
    truncated: bool
    versions: list[tuple[int, int]]
    """Runs of (version, number of sampled tokens), in order."""
    reward: float | None = None
    extras: dict[str, float] = {}
    problem: str | None = None
    """Why the scorer gave no score: "timeout" or "error"."""
    episode: Episode | None = None
    spans: list[tuple[int | None, int]] = []
    """The text as runs of (version, number of characters). What a tool or the environment wrote has no version."""
    imputed: bool = False
    """Whether it has no score, and `reward.missing` gave it its reward."""

    @property
    def accuracy(self) -> float | None:
        """As the scorer reports it, since a shaped reward can differ among responses that are all wrong."""
        if self.reward is None or self.imputed:
            return None
        return self.extras.get("acc", self.extras.get("score", self.reward))


class Sample(msgspec.Struct):
    """One line of a file in samples/."""

    row: int
    data_source: str
    prompt: str
    ground_truth: Any
    responses: list[SampleResponse] = msgspec.field(name="answers")
    starts_in_thoughts: bool = False
    """Whether the rendered prompt opened `<think>`, so that the responses lack that tag."""

    def versions(self) -> list[int]:
        return [version for response in self.responses for version, _ in response.versions]

    def has_signal(self) -> bool:
        """Whether some responses are more right than others, or `reward.missing` has set one apart from the rest."""
        if len({response.accuracy for response in self.responses} - {None}) > 1:
            return True
        scores = [
            response.reward for response in self.responses if response.reward is not None and not response.imputed
        ]
        imputed = [response.reward for response in self.responses if response.reward is not None and response.imputed]
        return bool(scores) and any(not min(scores) <= reward <= max(scores) for reward in imputed)

    def without_text(self) -> "Sample":
        """All that the metrics and the trainers need, which is small whatever the responses' length."""

        def brief(response: SampleResponse) -> SampleResponse:
            episode = response.episode and replace(response.episode, turns=[""] * len(response.episode.turns))
            return replace(response, text="", episode=episode, spans=[])

        return replace(self, prompt="", ground_truth=None, responses=list(map(brief, self.responses)))

    def with_text_of(self, whole: "Sample") -> "Sample":
        pairs = zip(self.responses, whole.responses, strict=True)
        responses = [replace(own, text=other.text, episode=other.episode, spans=other.spans) for own, other in pairs]
        return replace(whole, responses=responses)


def step_metrics(step: int, samples: Sequence[Sample]) -> dict[str, int | float | None]:
    responses = [response for sample in samples for response in sample.responses]
    rewards = [response.reward for response in responses if response.reward is not None]
    lags = [(step - 1 - version, tokens) for response in responses for version, tokens in response.versions]
    return {
        **_beside("reward", _step_extras(responses), taken=_STEP_NAMES),
        "reward/mean": fmean(rewards) if rewards else None,
        "reward/std": pstdev(rewards) if rewards else None,
        **_episodes([response.episode for response in responses if response.episode]),
        "groups/no_signal": sum(not sample.has_signal() for sample in samples),
        "response_length/mean": fmean(response.tokens for response in responses),
        "response_length/truncated": fmean(response.truncated for response in responses),
        "staleness/max": max(lag for lag, _ in lags),
        "staleness/mean": fmean([lag for lag, _ in lags], [tokens for _, tokens in lags]),
        "staleness/mixed_answers": sum(len(response.versions) > 1 for response in responses),
    }


def validation_metrics(
    samples: Sequence[Sample], *, rewarded: bool = True, problems: Sequence[Hashable] = ()
) -> dict[str, int | float | None]:
    """An unscored response counts in every mean as 0, or as the lowest value of the others if that is less.

    `problems` has for each sample a key, equal for rows that pose the same one. It turns on mean@k and pass@k.
    """
    responses = [response for sample in samples for response in sample.responses]
    metrics: dict[str, int | float | None] = {
        "val/score": None,
        "val/prompts": len(samples),
        "val/missing": sum(response.reward is None for response in responses) if rewarded else 0,
        "val/truncated": fmean(response.truncated for response in responses),
    }
    if not rewarded:
        return metrics
    floor = _floor(response.reward for response in responses)
    by_source: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        by_source[sample.data_source] += [floor if a.reward is None else a.reward for a in sample.responses]
    metrics["val/score"] = fmean(reward for rewards in by_source.values() for reward in rewards)
    if len(by_source) > 1:
        metrics |= {f"val/{source}/score": fmean(rewards) for source, rewards in by_source.items()}
    if problems:
        metrics |= _at_k(samples, problems)
    taken = [*_VALIDATION_NAMES, *(key.removeprefix("val/") for key in metrics)]
    return {**_beside("val", _validation_extras(samples), taken=taken), **metrics}


def renamed_extras(extras: Mapping[str, float], taken: Collection[str]) -> dict[str, float]:
    """Return a scorer's extras, with `extra/` before each name that one of our own metrics has."""
    renamed = {}
    for name, value in extras.items():
        free = name
        while free in taken or (free != name and free in extras):
            free = f"extra/{free}"
        renamed[free] = value
    return renamed


def _beside(prefix: str, extras: Mapping[str, float], taken: Collection[str]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in renamed_extras(extras, taken).items()}


def _floor(values: Iterable[float | None]) -> float:
    return min([0.0, *(value for value in values if value is not None)])


def _at_k(samples: Sequence[Sample], keys: Sequence[Hashable]) -> dict[str, float]:
    floor = _floor(response.accuracy for sample in samples for response in sample.responses)
    sources: dict[str, dict[Hashable, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample, key in zip(samples, keys, strict=True):
        sources[sample.data_source][key] += [floor if a.accuracy is None else a.accuracy for a in sample.responses]
    metrics = {}
    for source, problems in sources.items():
        k = min(map(len, problems.values()))
        metrics[f"val/{source}/mean@{k}"] = fmean(map(fmean, problems.values()))
        if {accuracy for tries in problems.values() for accuracy in tries} <= {-1, 0, 1}:
            # The chance that k of a problem's tries, drawn without replacement, are not all wrong.
            counts = [(len(tries), sum(accuracy != 1 for accuracy in tries)) for tries in problems.values()]
            metrics[f"val/{source}/pass@{k}"] = fmean(1 - comb(wrong, k) / comb(total, k) for total, wrong in counts)
    return metrics


def _episodes(episodes: Sequence[Episode]) -> dict[str, float]:
    if not episodes:
        return {}
    counts = {f"tools/{name}": sum(getattr(e, name) for e in episodes) for name in ("calls", "errors", "timeouts")}
    return {"turns/mean": fmean(len(episode.turns) for episode in episodes), **counts}


def _step_extras(responses: Sequence[SampleResponse]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for response in responses:
        for name, value in response.extras.items():
            values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


def _validation_extras(samples: Sequence[Sample]) -> dict[str, float]:
    """An unscored response counts in the extras of its own source, or in all if its source has no score at all."""
    responses = [(sample.data_source, response) for sample in samples for response in sample.responses]
    scored = [(source, response) for source, response in responses if response.reward is not None]
    unscored = [(source, response) for source, response in responses if response.reward is None]
    scored_sources = {source for source, _ in scored}
    means = {}
    # The extra named `score` is the reward, which val/score already has.
    for name in dict.fromkeys(name for _, response in responses for name in response.extras if name != "score"):
        values = [response.extras[name] for _, response in responses if name in response.extras]
        without = scored_sources - {source for source, response in scored if name in response.extras}
        lacking = sum(source not in without and name not in response.extras for source, response in unscored)
        means[name] = fmean(values + [_floor(values)] * lacking)
    return means
