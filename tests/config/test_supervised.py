"""The settings of `algorithm=sft` and `algorithm=dpo`."""

import pytest

from tailrace.config import load_settings
from tailrace.config.conflicts import evaluation_conflicts, training_conflicts
from tailrace.run.stages import roles


def settings_of(words):
    return load_settings("data=a.csv", "data.val=b.csv", *words.split())


@pytest.mark.parametrize(
    "words",
    [
        *(f"algorithm=sft {word}" for word in ("rollout.group_size=4", "rollout.temperature=0.7", "rollout.stop=x")),
        *(f"algorithm=sft algorithm.{word}" for word in ("kl_coef=0.1", "loss=gspo", "beta=1", "filter_groups=true")),
        *(f"algorithm=dpo algorithm.{word}" for word in ("loss=ppo", "simpo_gamma=1", "aggregation=token-sum")),
        "algorithm=sft eval.temperature=1",
        "algorithm=sft distill.teacher=t",
        "algorithm=sft reward=exact data.val=null",
        "algorithm=dpo data.completion_key=text",
        "algorithm.loss=ipo",
    ],
)
def test_a_setting_of_another_algorithm_is_refused_by_name(words):
    (conflict,) = training_conflicts(settings_of(words))
    assert words.split()[-1].partition("=")[0] in conflict


@pytest.mark.parametrize(
    ("words", "others", "engine"),
    [
        ("algorithm=sft rollout.max_response_tokens=9", set(), False),
        ("algorithm=sft reward=exact eval.temperature=1 rollout.stop=x", set(), True),
        ("algorithm=dpo algorithm.loss=ipo algorithm.beta=1", {"reference"}, False),
        ("algorithm=dpo lora=4", set(), False),
        ("algorithm=dpo algorithm.loss=simpo algorithm.simpo_gamma=1", set(), False),
    ],
)
def test_only_what_is_needed_starts(words, others, engine):
    settings = settings_of(words)
    assert not training_conflicts(settings)
    started = {name: role for name, role in roles(settings).items() if role.workers}
    assert started.keys() == {"trainer", "rollout", "storage", "validator"} | others
    assert [name for name, role in started.items() if role.has_engine] == ["validator"] * engine


def test_the_defaults_follow_the_algorithm_and_yield_to_what_is_given():
    train = settings_of("algorithm=sft").train
    assert (train.lr, train.epochs, train.steps) == (2e-5, 1, None)
    train = settings_of("algorithm=sft train.steps=500 train.lr=1e-6").train
    assert (train.lr, train.epochs, train.steps) == (1e-6, None, 500)


def test_an_evaluation_has_no_reference():
    assert "algorithm.loss=simpo" in evaluation_conflicts(settings_of("algorithm=dpo"))[0]
    assert not evaluation_conflicts(settings_of("algorithm=dpo algorithm.loss=simpo"))
