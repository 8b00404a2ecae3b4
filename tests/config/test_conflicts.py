from pathlib import Path

import pytest

from tailrace.config import dump_settings, load_settings
from tailrace.config.conflicts import evaluation_conflicts, training_conflicts

GIVEN = "distill=t distill.response_key=r"


@pytest.mark.parametrize(
    ("words", "first", "second"),
    [
        ("algorithm.overlong_buffer=257", "algorithm.overlong_buffer=257", "rollout.max_response_tokens=256"),
        *(
            (f"rollout.group_size=1 algorithm={name}", "rollout.group_size is 1", f"algorithm.name={name}")
            for name in ("grpo", "dr_grpo", "rloo", "gspo", "cispo")
        ),
        ("rollout.group_size=1 algorithm=ppo algorithm.filter_groups=true", "filter_groups", "group_size is 1"),
        ("reward=none distill=t algorithm=dapo", "algorithm.filter_groups", "reward.function is none"),
        *(
            (f"algorithm.{adaptive} {words}", adaptive.partition("=")[0], other)
            for adaptive in ("curriculum=true", "resample_unsolved=1")
            for words, other in [
                ("algorithm=ppo", "algorithm.advantage=gae"),
                ("algorithm=reinforce_plus_plus", "algorithm.advantage=reinforce_plus_plus"),
                ("distill=t", "distill.teacher"),
                ("distill=t reward=none", "reward.function is none"),
                ("algorithm.advantage=f.py:rank rollout.group_size=1", "rollout.group_size is 1"),
            ]
        ),
        ("reward=none", "reward.function is none", "distill.teacher"),
        ("reward=none distill=t algorithm.kl_reward_coef=1", "kl_reward_coef", "reward.function is none"),
        ("algorithm.overlong_buffer=9 algorithm.overlong_penalty=0", "overlong_buffer=9", "overlong_penalty is 0"),
        ("lora.alpha=4", "lora.alpha", "lora.rank"),
        ("distill.loss=jsd", "distill.loss", "distill.teacher"),
        (f"{GIVEN} reward=none tools=a.py:f", "distill.response_key=r", "tools.functions"),
        ("train.mini_batches=9", "train.mini_batches=9", "train.groups_per_step=8"),
        ("eval.group_size=4", "eval.group_size=4", "eval.temperature is 0"),
        ("algorithm=remax agent.function=f.py:run", "algorithm.advantage=remax", "agent.function"),
        ("distill.response_key=r", "distill.response_key=r", "distill.teacher"),
        (GIVEN, "distill.response_key=r", "reward.function=none"),
        (f"{GIVEN} reward=none distill.loss=k3", "distill.response_key=r", "distill.loss=k3"),
        (f"{GIVEN} reward=none algorithm.kl_coef=1", "distill.response_key=r", "algorithm.kl_coef"),
    ],
)
def test_a_contradiction_names_both_sides(words, first, second):
    (conflict,) = training_conflicts(load_settings("data=a.csv", *words.split()))
    assert first in conflict and second in conflict


@pytest.mark.parametrize(
    "words", ["algorithm=ppo", "algorithm=reinforce_plus_plus", "algorithm=remax", "reward=none distill=t"]
)
def test_a_group_of_one_will_do_without_a_group_baseline(words):
    settings = load_settings("data=a.csv", "data.val=b.csv", "rollout.group_size=1", *words.split())
    assert training_conflicts(settings) == evaluation_conflicts(settings) == []


@pytest.mark.parametrize("words", ["algorithm=dapo", "agent.function=f.py:run", "tools.environment=f.py:Game"])
def test_adaptive_sampling_goes_with_filtering_agents_and_environments(words):
    settings = load_settings("data=a.csv", "algorithm.curriculum=true", "algorithm.resample_unsolved=3", words)
    assert training_conflicts(settings) == []


TEACHER = "distill=t reward=none"
# A setting, what gives it an effect, and what takes that away.
EFFECTS = [
    ("algorithm.curriculum=true", "train.epochs=2", "train.epochs=1"),
    ("algorithm.curriculum=true", "", "algorithm=sft"),
    ("algorithm.resample_unsolved=3", "", "algorithm=dpo"),
    ("algorithm.clip_dual=5", "", "algorithm=gspo"),
    ("algorithm.clip_dual=5", "", "algorithm.loss=cispo"),
    ("algorithm.clip_high=0.3", "", "algorithm.loss=f.py:nll"),
    ("algorithm.clip_high=0.3", "algorithm=gmpo", "algorithm=sapo"),
    ("algorithm.sapo_temperatures=[1,2]", "algorithm=sapo", "algorithm=gspo"),
    ("algorithm.cov_fraction=0.1", "algorithm.loss=kl_cov", "algorithm.loss=ppo"),
    ("algorithm.cov_bounds=[0,1]", "algorithm.loss=clip_cov", "algorithm.loss=kl_cov"),
    ("algorithm.cov_kl_coef=1", "algorithm.loss=kl_cov", "algorithm.loss=clip_cov"),
    ("algorithm.rejection={token_k1: 2}", "", TEACHER),
    ("algorithm.correction_cap=5", "", "algorithm=cispo"),
    ("algorithm.gamma=0.9", "algorithm=reinforce_plus_plus", "algorithm=rloo"),
    ("algorithm.gae_lambda=0.9", "algorithm=ppo", "algorithm=reinforce_plus_plus"),
    ("algorithm.value_coef=1", "algorithm=ppo", "algorithm.advantage=f.py:rank"),
    ("algorithm.loss=f.py:nll", "", TEACHER),
    ("algorithm.advantage=rloo", "", TEACHER),
    ("algorithm.name=ppo", "", TEACHER),
    ("algorithm.overlong_penalty=1", "", TEACHER),
    ("algorithm.correction=none", "", TEACHER),
    ("reward.kwargs={a: 1}", "reward=r.py", TEACHER),
    ("reward.missing=skip", "", TEACHER),
    ("distill.task_coef=2", "distill=t", "reward=none"),
    ("distill.top_k=8", "distill=t", "distill.loss=k3"),
    ("distill.jsd_beta=0.1", "distill=t distill.loss=jsd", "distill.loss=forward_kl"),
    ("rollout.top_p=0.9", TEACHER, "distill.response_key=r"),
    ("algorithm.centering_top_k=8", "algorithm.correction=score_centering", "algorithm.correction=token"),
]
SWITCHES = [
    ("algorithm.kl_estimator=k2", "algorithm.kl_coef=0.1", "algorithm.kl_coef=0"),
    ("train.min_lr_ratio=0.1", "train.lr_schedule=cosine", "train.lr_schedule=constant"),
    ("tools.max_turns=3", "tools=t.py:f", "tools=null"),
    ("eval.temperature=1", "data.val=b.csv", "data.val=null"),
    ("eval.top_p=0.9", "eval.temperature=1", "eval.temperature=0"),
    ("log.prometheus_host=localhost", "log.prometheus_port=9109", "log.prometheus_port=null"),
    ("lora.alpha=32", "lora=4", "lora=0"),
    ("algorithm.mask_replay=false", "rollout.top_k=5", "rollout.top_k=null"),
    ("distill.coef=2", "distill=t", "distill=null"),
]


def conflicts(*sources):
    return training_conflicts(load_settings({"data": "a.csv"}, *sources))


def as_file(folder, *words):
    (file := folder / "recipe.yaml").write_text("\n".join(word.replace("=", ": ") for word in words))
    return file


@pytest.mark.parametrize(("word", "on", "off"), EFFECTS)
def test_a_setting_with_no_effect_is_refused_unless_it_is_left_over_or_recorded(tmp_path, word, on, off):
    assert conflicts(word, *on.split()) == []
    together = [word, *on.split(), *off.split()]
    (conflict,) = conflicts(*together)
    assert conflict.startswith(f"{word.partition('=')[0]} does nothing, since ")
    assert conflicts(as_file(tmp_path, word, *on.split()), *off.split()) == []
    (file := tmp_path / "config.yaml").write_text(dump_settings(load_settings("data=a.csv", *together)))
    assert conflicts(file) == []
    assert conflicts(file, word) == [conflict]


@pytest.mark.parametrize(("word", "on", "off"), SWITCHES)
def test_a_forgotten_switch_is_refused_and_one_that_is_off_on_purpose_is_not(tmp_path, word, on, off):
    base = {"data.val": "b.csv"} if word.startswith("eval.top_p") else {}
    (conflict,) = conflicts(base, word)
    assert conflict.startswith(f"{word.partition('=')[0]} does nothing, since ")
    assert on.partition("=")[0] in conflict
    assert conflicts(base, word, on) == conflicts(base, word, off) == []
    assert conflicts(base, as_file(tmp_path, word, on), off) == []
    (file := tmp_path / "config.yaml").write_text(dump_settings(load_settings("data=a.csv", base)))
    assert conflicts(file, word) == [conflict]


@pytest.mark.parametrize("no_policy", ["reward=none", "distill.task_coef=0"])
def test_ones_own_loss_is_refused_with_responses_from_the_data(tmp_path, no_policy):
    for loss in ("algorithm.loss=f.py:nll", as_file(tmp_path, "algorithm.loss=f.py:nll")):
        (conflict,) = conflicts(loss, *GIVEN.split(), no_policy)
        assert "algorithm.loss does nothing" in conflict and "distill.response_key=r" in conflict


def test_a_default_or_a_presets_value_is_not_refused():
    assert conflicts("algorithm=dapo", "algorithm.loss=gspo", "algorithm.clip_dual=10", "algorithm.gamma=1") == []


def test_evaluation_refuses_the_sampling_of_training_unless_it_is_given_a_training_run():
    (conflict,) = evaluation_conflicts(load_settings("data.val=b.csv", "rollout.temperature=0.7"))
    assert "rollout.temperature does nothing" in conflict and "eval.temperature" in conflict
    assert evaluation_conflicts(load_settings("data.val=b.csv", "data=a.csv", "rollout.temperature=0.7")) == []
    recipe = {"data": {"train": "a.csv", "val": "b.csv"}, "rollout": {"temperature": 0.9}}
    assert evaluation_conflicts(load_settings(recipe)) == []
    assert evaluation_conflicts(load_settings(recipe, "rollout.temperature=0.7")) == [conflict]


@pytest.mark.parametrize("recipe", sorted(Path(__file__).parents[2].glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_a_recipe_trains_and_evaluates(recipe):
    settings = load_settings(recipe, "data=a.csv", "data.val=b.csv")
    assert training_conflicts(settings) == evaluation_conflicts(settings) == []
