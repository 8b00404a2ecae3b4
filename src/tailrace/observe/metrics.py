"""The metrics that follow from a step's groups, or a validation's."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from math import comb
from statistics import fmean, pstdev
from typing import get_args

from tailrace.group import Episode, Fork, Group, Response
from tailrace.observe.uncertainty import standard_error

Metrics = dict[str, int | float | None]

_STEP_NAMES = ("mean", "std", "errors", "timeouts")
_VALIDATION_NAMES = ("prompts", "missing", "truncated", "kl", "stderr")
_OF_SAMPLING = (
    *("reward/", "staleness/", "rollout/", "idle/rollout"),
    *("clip_fraction", "response_length/truncated", "groups/no_signal"),
)


@dataclass(frozen=True)
class Unadapted:
    """A step as it would have been without adaptive sampling, for the metrics of the reward."""

    groups: list[Group]
    """The first responses to each prompt, repeated once for each prompt that it stands for."""
    mean_reward: float | None = None
    """A more exact estimate than the mean of those, where there is one."""


def step_metrics(
    step: int, groups: Sequence[Group], *, by_source: bool = False, unadapted: Unadapted | None = None
) -> Metrics:
    """`by_source` is for data with several sources, of which one step may have only some."""
    no_signal = sum(not _samples_of(group).has_signal() for group in groups)
    greedy = [response for group in groups for response in group.responses if response.greedy]
    groups = [_samples_of(group.without_greedy()) for group in groups]
    rewarded = list(map(_samples_of, unadapted.groups)) if unadapted else groups
    of_sources = _by_source(groups, rewarded) if by_source else {}
    taken = [*_STEP_NAMES, *(key.removeprefix("reward/") for key in of_sources)]
    responses = [response for group in groups for response in group.responses]
    rewards = _rewards(rewarded)
    mean_reward = fmean(rewards) if rewards else None
    if unadapted and unadapted.mean_reward is not None:
        mean_reward = unadapted.mean_reward
    lags = [(step - 1 - version, tokens) for response in responses for version, tokens in response.versions]
    return {
        **_beside("reward", _step_extras([each for group in rewarded for each in group.responses]), taken=taken),
        **of_sources,
        "reward/mean": mean_reward,
        "reward/std": pstdev(rewards) if rewards else None,
        **_episodes([response.episode for response in responses if response.episode]),
        **_images(groups),
        **_of_greedy(greedy),
        "groups/no_signal": no_signal,
        "response_length/mean": fmean(response.length for response in responses),
        "response_length/truncated": fmean(response.truncated for response in responses),
        "staleness/max": max(lag for lag, _ in lags),
        "staleness/mean": fmean([lag for lag, _ in lags], [tokens for _, tokens in lags]),
        "staleness/mixed_answers": sum(len(response.versions) > 1 for response in responses),
    }


def without_sampling(line: Metrics) -> Metrics:
    """Leave out what means nothing where the responses are neither sampled nor scored."""
    return {key: value for key, value in line.items() if not key.startswith(_OF_SAMPLING)}


def validation_metrics(
    groups: Sequence[Group],
    *,
    rewarded: bool = True,
    problems: Sequence[Hashable] = (),
    beside: Collection[str] = (),
    repeats: Sequence[Hashable] = (),
) -> Metrics:
    """An unscored response counts in every mean as 0, or as the lowest value of the others if that is less.
    An episode that never called the model counts only in `val/missing`.

    `problems` has for each group a key, equal for rows that pose the same one. It turns on mean@k and pass@k.
    `repeats` has the same for the standard error, in which they count even if responses are greedy.
    `beside` are the keys of the run's other validation metrics, which no scorer's extra may take.
    """
    missing = [not each.is_sample or (rewarded and each.reward is None) for group in groups for each in group.responses]
    metrics: Metrics = {"val/score": None, "val/prompts": len(groups), "val/missing": sum(missing)}
    played = [any(response.is_sample for response in group.responses) for group in groups]
    groups = list(map(_samples_of, compress(groups, played)))
    problems, repeats = list(compress(problems, played)), list(compress(repeats, played))
    responses = [response for group in groups for response in group.responses]
    metrics["val/truncated"] = fmean(response.truncated for response in responses) if responses else None
    if not rewarded or not responses:
        return metrics
    floor = _floor(response.reward for response in responses)
    by_source: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        by_source[group.prompt.data_source] += [floor if a.reward is None else a.reward for a in group.responses]
    metrics["val/score"] = fmean(reward for rewards in by_source.values() for reward in rewards)
    scores = [fmean(floor if a.reward is None else a.reward for a in group.responses) for group in groups]
    metrics["val/stderr"] = standard_error(scores, repeats)
    if len(by_source) > 1:
        metrics |= {f"val/{source}/score": fmean(rewards) for source, rewards in by_source.items()}
    if problems:
        metrics |= _at_k(groups, problems)
    taken = [*_VALIDATION_NAMES, *(key.removeprefix("val/") for key in (*metrics, *beside))]
    return {**_beside("val", _validation_extras(groups), taken=taken), **metrics}


def renamed_extras(extras: Mapping[str, float], taken: Collection[str]) -> dict[str, float]:
    """Return a scorer's extras, with `extra/` before each name that one of our own metrics has."""
    renamed = {}
    for name, value in extras.items():
        free = name
        while free in taken or (free != name and free in extras):
            free = f"extra/{free}"
        renamed[free] = value
    return renamed


def _of_greedy(responses: Sequence[Response]) -> Metrics:
    """Describe ReMax's baselines. A group whose greedy response has no reward is in no step."""
    if not responses:
        return {}
    return {
        "greedy/reward": fmean(response.reward for response in responses if response.reward is not None),
        "greedy/length": fmean(response.length for response in responses),
    }


def _samples_of(group: Group) -> Group:
    return Group(group.prompt, [response for response in group.responses if response.is_sample])


def _beside(prefix: str, extras: Mapping[str, float], taken: Collection[str]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in renamed_extras(extras, taken).items()}


def _floor(values: Iterable[float | None]) -> float:
    return min([0.0, *(value for value in values if value is not None)])


def _at_k(groups: Sequence[Group], keys: Sequence[Hashable]) -> dict[str, float]:
    floor = _floor(response.accuracy for group in groups for response in group.responses)
    sources: dict[str, dict[Hashable, list[float]]] = defaultdict(lambda: defaultdict(list))
    for group, key in zip(groups, keys, strict=True):
        sources[group.prompt.data_source][key] += [floor if a.accuracy is None else a.accuracy for a in group.responses]
    metrics = {}
    for source, problems in sources.items():
        k = min(map(len, problems.values()))
        metrics[f"val/{source}/mean@{k}"] = fmean(map(fmean, problems.values()))
        if {accuracy for tries in problems.values() for accuracy in tries} <= {-1, 0, 1}:
            # The chance that k of a problem's tries, drawn without replacement, are not all wrong.
            counts = [(len(tries), sum(accuracy != 1 for accuracy in tries)) for tries in problems.values()]
            metrics[f"val/{source}/pass@{k}"] = fmean(1 - comb(wrong, k) / comb(total, k) for total, wrong in counts)
    return metrics


def _rewards(groups: Iterable[Group]) -> list[float]:
    return [response.reward for group in groups for response in group.responses if response.reward is not None]


def _by_source(groups: Sequence[Group], rewarded: Sequence[Group]) -> Metrics:
    metrics: Metrics = {}
    for source in sorted({group.prompt.data_source for group in groups}):
        own = [group for group in groups if group.prompt.data_source == source]
        responses = [response for group in own for response in group.responses]
        rewards = _rewards(group for group in rewarded if group.prompt.data_source == source)
        metrics[f"groups/{source}/trained"] = len(own)
        metrics[f"reward/{source}/mean"] = fmean(rewards) if rewards else None
        metrics[f"response_length/{source}/mean"] = fmean(response.length for response in responses)
    return metrics


def _images(groups: Sequence[Group]) -> dict[str, float]:
    tokens = [sum(stop - start for start, stop in group.prompt.image_spans) for group in groups]
    return {"image_tokens": fmean(tokens)} if any(tokens) else {}


def _episodes(episodes: Sequence[Episode]) -> dict[str, float]:
    if not episodes:
        return {}
    counts = {f"tools/{name}": sum(getattr(e, name) for e in episodes) for name in ("calls", "errors", "timeouts")}
    return {"turns/mean": fmean(len(episode.turns) for episode in episodes), **counts, **_agents(episodes)}


def _agents(episodes: Sequence[Episode]) -> dict[str, float]:
    if not (played := [episode for episode in episodes if episode.context_tokens]):
        return {}
    context = sum(episode.context_tokens for episode in played)
    return {
        "agent/calls": fmean(len(episode.turns) for episode in played),
        "agent/forks": fmean(sum(episode.forks.values()) for episode in played),
        **{f"agent/forks/{cause}": fmean(each.forks.get(cause, 0) for each in played) for cause in get_args(Fork)},
        "agent/context_tokens": context / sum(len(episode.turns) for episode in played),
        "agent/reused_share": sum(episode.reused_tokens for episode in played) / context,
    }


def _step_extras(responses: Sequence[Response]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for response in responses:
        for name, value in response.extras.items():
            values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


def _validation_extras(groups: Sequence[Group]) -> dict[str, float]:
    """An unscored response counts in the extras of its own source, or in all if its source has no score at all."""
    responses = [(group.prompt.data_source, response) for group in groups for response in group.responses]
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
