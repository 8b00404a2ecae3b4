import pytest

from tailrace.group import Group, Prompt, Response
from tailrace.observe.metrics import step_metrics, validation_metrics


def group(source, *responses):
    return Group(Prompt(0, [], data_source=source), list(responses))


def response(reward, versions=((4, 2),), **extras):
    return Response(length=sum(tokens for _, tokens in versions), versions=list(versions), reward=reward, extras=extras)


def test_a_missing_score_is_left_out_of_the_means():
    metrics = step_metrics(
        5, [group("a", response(1, [(2, 1), (4, 3)], mean=9, acc=1), response(None), response(0, acc=0))]
    )
    assert (metrics["reward/mean"], metrics["reward/acc"]) == (0.5, 0.5)
    assert (metrics["staleness/max"], metrics["staleness/mean"], metrics["staleness/mixed_answers"]) == (2, 0.25, 1)


def test_validation_by_source():
    metrics = validation_metrics(
        [group("a", response(1)), group("a", response(0)), group("b", response(1)), group("b", response(None))]
    )
    assert metrics["val/score"] == 0.5
    assert (metrics["val/a/score"], metrics["val/b/score"], metrics["val/missing"]) == (0.5, 0.5, 1)


@pytest.mark.parametrize(("wrong", "mean"), [(0, 0.1), (-1, -0.8), (0.5, 0.15)])
def test_an_unscored_validation_response_counts_as_zero_or_the_lowest_score(wrong, mean):
    responses = [response(1, score=1, acc=1), response(wrong, score=wrong, acc=0), *[response(None)] * 8]
    metrics = validation_metrics([group("a", one) for one in responses], problems=range(10))
    assert (metrics["val/score"], metrics["val/missing"]) == (pytest.approx(mean), 8)
    assert [metrics[key] for key in ("val/acc", "val/a/mean@1", "val/a/pass@1")] == [0.1] * 3


def test_a_validation_with_no_score_at_all():
    groups = [group("a", response(None)), group("b", response(None))]
    metrics = validation_metrics(groups, problems="xy")
    assert [metrics[key] for key in ("val/score", "val/a/score", "val/b/mean@1", "val/b/pass@1")] == [0] * 4
    assert validation_metrics(groups, rewarded=False, problems="xy") == {
        "val/score": None,
        "val/prompts": 2,
        "val/missing": 0,
        "val/truncated": 0,
    }


def test_an_unscored_response_does_not_count_in_the_extras_of_another_source():
    groups = [group("code", response(1, acc=1, tests=8)), group("maths", response(1, acc=1), response(None))]
    metrics = validation_metrics([*groups, group("down", response(None))])
    assert (metrics["val/acc"], metrics["val/tests"]) == (0.5, 4)
    assert validation_metrics(groups)["val/tests"] == 8


def test_extras_named_like_our_own_metrics_are_kept_beside_them():
    names = ["mean", "std", "errors", "timeouts", "prompts", "missing", "truncated", "kl", "a/score", "extra/mean"]
    extras = {name: 10.0 + place for place, name in enumerate(names)}
    groups = [group("a", response(1, **extras)), group("b", response(1, **extras))]
    step, validation = step_metrics(5, groups), validation_metrics(groups)
    assert (step["reward/mean"], step["reward/extra/extra/mean"], step["reward/extra/errors"]) == (1, 10, 12)
    assert (validation["val/prompts"], validation["val/extra/prompts"], validation["val/mean"]) == (2, 14, 10)
    assert not {"reward/errors", "reward/timeouts", "val/kl"} & {*step, *validation}
    assert set(extras.values()) <= set(step.values()) & set(validation.values())


def test_an_all_wrong_group_has_no_signal_however_its_reward_is_shaped():
    assert not group("a", *(response(-1 + penalty, acc=0) for penalty in (0, -0.5, -1))).has_signal()
    assert group("a", response(0.1), response(0.2)).has_signal()


def test_mean_and_pass_at_k_by_source():
    """The first problem stands in two rows. Two of its four tries are both wrong half of the time."""

    def group(source, prompt, *right):
        responses = [Response(reward=None if r is None else 2 * r - 1, extras={"acc": r or 0}) for r in right]
        return Group(Prompt(0, [], prompt, source), responses)

    groups = [group("a", "x", 1, 0), group("a", "y", 0, None), group("a", "x", 0, 0), group("b", "x", 1, 1, 0)]
    found = {key: value for key, value in validation_metrics(groups, problems="xyxx").items() if "@" in key}
    assert found == {"val/a/mean@2": 0.125, "val/a/pass@2": 0.25, "val/b/mean@3": 2 / 3, "val/b/pass@3": 1}
    assert [key for key in validation_metrics([group("a", "x", 0.9, 0)], problems="x") if "@" in key] == [
        "val/a/mean@2"
    ]


def test_the_standard_error_is_over_prompts_and_repeats_do_not_shrink_it():
    groups = [group("a", response(1), response(0)), group("a", response(None), response(0))]
    assert validation_metrics(groups)["val/stderr"] == pytest.approx(0.25)  # of 0.5 and 0
    assert validation_metrics(groups * 3, repeats="xyxyxy")["val/stderr"] == pytest.approx(0.25)


def test_a_step_has_metrics_for_each_of_its_sources():
    groups = [group("a", response(1), response(0)), group("b", response(None)), group("a", response(1), response(1))]
    found = {key: value for key, value in step_metrics(1, groups, by_source=True).items() if key.count("/") == 2}
    assert (found["groups/a/trained"], found["groups/b/trained"]) == (2, 1)
    assert (found["reward/a/mean"], found["reward/b/mean"]) == (0.75, None)
    assert not found.keys() & step_metrics(1, groups).keys()
