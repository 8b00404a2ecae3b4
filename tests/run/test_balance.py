import pytest

from tailrace.config import load_settings
from tailrace.run.balance import Balance, balanced


@pytest.mark.parametrize(
    ("words", "now", "work", "best"),
    [
        ([], (4, 4), (1, 3), (2, 6)),
        ([], (1, 1), (1, 100), (1, 1)),
        ([], (2, 6), (2, 0), (7, 1)),
        (["train.workers=4", "train.shards=4"], (8, 4), (1, 9), (4, 8)),
        (["rollout.engine=vllm", "rollout.tensor_parallel=2"], (4, 2), (1, 3), (2, 3)),
    ],
)
def test_the_devices_are_shared_as_the_work_is(words, now, work, best):
    assert balanced(*now, work, load_settings(*words)) == best


def test_no_other_split_is_advised_while_both_sides_wait_for_a_reward():
    balance, lap = Balance(load_settings()), {"step_time_s": 2.0, "idle/trainer": 0.95, "idle/rollout": 0.7}
    assert not any(balance.advice(lap, 4, 4) for _ in range(30))


def test_advice_comes_once_and_only_when_it_is_worth_following():
    def said(steps, trainer_idle, *counts):
        lap = {"step_time_s": 2.0, "idle/trainer": trainer_idle, "idle/rollout": 0.0}
        return [advice for _ in range(steps) if (advice := balance.advice(lap, *counts))]

    balance = Balance(load_settings("run_dir=my run"))
    assert said(10, 0.7, 4, 4) == []
    assert said(30, 0.7, 4, 4) == [
        "In the last 10 steps the trainers were idle 70% of the time, and the rollout workers 0%. "
        "To balance them: tailrace scale 'my run' rollout=6 train=2"
    ]
    assert said(30, 0.1, 2, 6) == []
