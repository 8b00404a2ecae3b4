from decimal import Decimal
from functools import partial

import numpy as np
import pytest

from tailrace.rewards import Case, Score
from tailrace.rewards.function import Reward, to_score
from tailrace.rewards.messages import GroupCase
from tailrace.rewards.trl import GroupCall


@pytest.mark.parametrize("result", [1, 1.0, True, np.float32(1), np.True_, np.ones(1), Decimal(1)])
def test_a_bare_number_is_also_the_accuracy(result):
    assert to_score(result) == Score(1.0, {"acc": 1.0}, None)


def test_only_the_numbers_and_texts_of_a_dict_are_kept():
    result = {"score": -1, "acc": False, "pred": "7", "steps": np.arange(3), "gap": float("nan"), "note": None}
    assert to_score(result) == Score(-1.0, {"score": -1.0, "acc": 0.0}, notes={"pred": "7"})


def test_none_is_no_score_and_no_problem():
    assert to_score(None) == Score(None, {}, None)
    assert to_score({"score": None, "skipped": True}) == Score(None, {"skipped": 1.0}, None)


@pytest.mark.parametrize("result", [float("nan"), float("inf"), "1.0", [1.0], {"acc": 1}, {"score": "good"}, {}])
def test_nonsense_is_an_error(result):
    with pytest.raises(TypeError, match="expected a finite number"):
        to_score(result)


def test_a_value_that_the_user_gave_a_parameter_stands():
    def function(solution_str, prompt=None, messages="mine", completions=3, completion_ids=None):
        return prompt, messages, completions

    case = Case("s", "a", 7, {}, "asked", [])
    assert not Reward(function, {}).signature.takes_group
    assert Reward(function, {})(case) == ("asked", "mine", 3)
    assert Reward(function, {"prompt": "set"})(case)[0] == "set"
    assert [Reward(partial(function, prompt=bound), {})(case)[0] for bound in ("bound", None)] == ["bound", None]
    assert Reward(lambda completions=None, **_: [], {}).signature.takes_group


def test_an_accuracy_that_is_logged_is_not_replaced_by_the_reward():
    call = GroupCall(GroupCase("s", ["p"] * 2, ["a", "b"], [[1], [2]], {}))
    call.arguments["log_extra"]("acc", [True, False])
    assert [score.extras for score in call.scores([0.7, 0.2])] == [{"score": 0.7, "acc": 1}, {"score": 0.2, "acc": 0}]


def test_a_function_gets_the_arguments_it_declares():
    case = Case("s", "a", 7, {"k": 1})
    assert Reward(lambda extra_info, solution_str, n: (extra_info, solution_str, n), {"n": 2})(case) == (
        {"k": 1},
        "a",
        2,
    )
    assert Reward(lambda **all: all, {"n": 2})(case) == {
        "data_source": "s",
        "solution_str": "a",
        "ground_truth": 7,
        "extra_info": {"k": 1},
        "n": 2,
    }
