"""The metrics that show what a step's responses have in common, for the diagnosis of reward hacking and collapse."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean

from tailrace.group import Group
from tailrace.observe.metrics import Metrics

_LEAST_VARIATION = 0.05  # of the mean length. A right answer that is one token shorter is no bias.


def pattern_metrics(groups: Sequence[Group], logged: Sequence[Group], *, overlong_penalty: bool) -> Metrics:
    """`logged` are those of the groups whose text is at hand."""
    return {
        "length_correlation/all": _length_correlation(groups, overlong_penalty, with_truncated=True),
        "length_correlation/finished": _length_correlation(groups, overlong_penalty, with_truncated=False),
        "duplicate_responses": _duplicates(logged),
    }


def _length_correlation(groups: Sequence[Group], overlong_penalty: bool, *, with_truncated: bool) -> float | None:
    """Return Pearson's correlation of length and reward, each less its mean over comparable responses.

    Those have the same prompt, since hard prompts get both long responses and low rewards. They also have the same
    number of turns, since an episode that rightly calls a tool is longer than one that guesses.
    """
    comparable: dict[tuple[int, int], list[tuple[int, float]]] = defaultdict(list)
    for index, group in enumerate(groups):
        for response in group.responses:
            if response.reward is None or response.imputed or (response.truncated and not with_truncated):
                continue
            turns = len(response.episode.turns) if response.episode else 1
            penalty = response.extras.get("overlong", 0.0) if overlong_penalty else 0.0
            # Rounded, or taking the penalty out would leave an error that follows length.
            comparable[index, turns].append((response.length, round(response.reward - penalty, 9)))
    sets = [pairs for pairs in comparable.values() if len(pairs) > 1]
    lengths = [each for pairs in sets for each in _deviations([length for length, _ in pairs])]
    rewards = [each for pairs in sets for each in _deviations([reward for _, reward in pairs])]
    length_norm, reward_norm = math.hypot(*lengths), math.hypot(*rewards)
    if not reward_norm:
        return None
    mean_length = fmean(length for pairs in sets for length, _ in pairs)
    if length_norm / math.sqrt(len(lengths)) <= _LEAST_VARIATION * mean_length:
        return None
    return sum(length / length_norm * reward / reward_norm for length, reward in zip(lengths, rewards, strict=True))


def _deviations(values: Sequence[float]) -> list[float]:
    """Equal values give exact zeros, which their rounded mean need not."""
    shifted = [value - values[0] for value in values]
    mean = fmean(shifted)
    return [value - mean for value in shifted]


def _duplicates(groups: Sequence[Group]) -> float | None:
    """Return the share of the pairs of responses to different prompts that have the same text.

    Prompts with the same ground truth, such as two whose label is "yes", rightly get the same text and make no pair.
    If all have the same, it tells nothing, and only their rows tell them apart.
    """
    truths = [group.prompt.ground_truth for group in groups]
    distinguishes = any(truth != truths[0] for truth in truths)
    responses: list[tuple[tuple[str, int], str]] = []
    for group, truth in zip(groups, truths, strict=True):
        prompt = ("truth", truths.index(truth)) if distinguishes and truth is not None else ("row", group.prompt.row)
        responses += [(prompt, response.text.strip()) for response in group.responses if response.is_sample]
    pairs = math.comb(len(responses), 2) - _equal_pairs(prompt for prompt, _ in responses)
    equal = _equal_pairs(text for _, text in responses) - _equal_pairs(responses)
    return equal / pairs if pairs else None


def _equal_pairs(values: Iterable[Hashable]) -> int:
    return sum(math.comb(count, 2) for count in Counter(values).values())
