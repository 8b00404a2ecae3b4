import random
from itertools import combinations

import numpy as np
import pytest

from tailrace.group import Episode, Group, Prompt, Response
from tailrace.observe.metrics import step_metrics
from tailrace.observe.patterns import pattern_metrics


def correlations(*groups, overlong_penalty=False):
    metrics = pattern_metrics([Group(Prompt(0, []), each) for each in groups], [], overlong_penalty=overlong_penalty)
    return metrics["length_correlation/all"], metrics["length_correlation/finished"]


def scored(*pairs, **more):
    return [Response(length=length, reward=reward, **more) for length, reward in pairs]


def duplicates(*groups):
    """Each is a ground truth and its responses' texts."""
    logged = [
        Group(Prompt(row, [], ground_truth=truth), [Response(text=text) for text in texts])
        for row, (truth, texts) in enumerate(groups)
    ]
    return pattern_metrics([], logged, overlong_penalty=False)["duplicate_responses"]


def test_length_is_correlated_with_reward_within_groups():
    rng = np.random.default_rng(0)
    lengths, rewards = rng.integers(1, 100, (5, 8)), rng.normal(size=(5, 8))
    expected = np.corrcoef(*((each - each.mean(1, keepdims=True)).ravel() for each in (lengths, rewards)))[0, 1]
    groups = [scored(*zip(*pair, strict=True)) for pair in zip(lengths.tolist(), rewards.tolist(), strict=True)]
    assert correlations(*groups) == pytest.approx((expected, expected))


def test_a_hard_prompt_with_long_responses_is_no_correlation():
    assert correlations(scored((10, 0.1), (20, 0.1), (35, 0.1)), scored((100, 0.7), (200, 0.7))) == (None, None)


def test_responses_that_are_cut_off_or_have_no_score_of_their_own_are_set_apart():
    others = [*scored((50, 0.0), truncated=True), *scored((99, None)), *scored((99, -5.0), imputed=True)]
    with_truncated, finished = correlations([*scored((10, 0.9), (20, 1.0)), *others])
    assert (with_truncated, finished) == pytest.approx((np.corrcoef([10, 20, 50], [0.9, 1, 0])[0, 1], 1))


def test_lengths_that_hardly_differ_are_no_evidence():
    assert correlations(scored((30, 1.0), (31, 0.0))) == (None, None)


def test_the_overlong_penalty_is_not_held_against_the_reward():
    group = [Response(length=n, reward=0.3 - n / 70, extras={"overlong": -n / 70}) for n in (10, 20, 40)]
    assert correlations(group, overlong_penalty=True) == (None, None)
    assert correlations(group) == pytest.approx((-1, -1))


def test_an_episode_that_calls_a_tool_is_not_compared_with_one_that_guesses():
    guesses = scored((5, 0.0), (7, 0.0), episode=Episode(turns=[""]))
    calls = scored((50, 1.0), (70, 1.0), episode=Episode(turns=["", ""]))
    assert correlations(guesses + calls) == (None, None)


def test_duplicates_are_counted_as_a_plain_loop_over_pairs_does():
    rng = random.Random(0)
    groups = [(rng.choice([None, "a", ["b"], {"c": 1}]), rng.choices("xyz", k=4)) for _ in range(12)]
    responses = [(row, truth, text) for row, (truth, texts) in enumerate(groups) for text in texts]
    same = [a[2] == b[2] for a, b in combinations(responses, 2) if a[0] != b[0] and (a[1] is None or a[1] != b[1])]
    assert duplicates(*groups) == sum(same) / len(same)


def test_right_labels_are_no_duplicates_and_one_text_for_every_prompt_is():
    assert duplicates(*[("yes", ["yes", "yes"])] * 9, ("no", ["no", "no"])) == 0
    for truths in ("ab", "aa", [None, None]):
        assert duplicates(*((truth, ["Great!", " Great!\n"]) for truth in truths)) == 1
    assert duplicates(("a", ["x", "x"])) is duplicates() is None


def test_only_a_step_with_images_counts_their_tokens():
    def metrics(*spans):
        responses = [Response(versions=[(0, 1)])]
        return step_metrics(1, [Group(Prompt(0, [], image_spans=each), responses) for each in spans])

    assert metrics([(1, 65), (70, 134)], [])["image_tokens"] == 64
    assert "image_tokens" not in metrics([])
