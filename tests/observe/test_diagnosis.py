import random
import re
from functools import cache

import pytest

from tailrace.config import describe, load_settings
from tailrace.group import Episode, Group, Prompt, Response
from tailrace.observe.diagnosis import diagnose
from tailrace.observe.metrics import step_metrics
from tests.observe.simulated import healthy_run
from tests.report.logs import line

KEYS = {key for key, _ in describe()}
OWN = "reward=own.py:score"
JUDGE = ["reward.judge.base_url=http://127.0.0.1:1/v1", "reward.judge.model=judge", "reward.judge.rubric=Be fair."]
REMAX = ["algorithm=remax", "train.groups_per_step=8", "rollout.group_size=4"]
TEACHER = ["distill=big", "distill.task_coef=0", "reward=none"]


def ramp(first, last):
    return lambda progress: first + (last - first) * progress


RISING = {"reward/mean": ramp(0.1, 0.8), "reward/std": 0.3}
FAULTS = {
    "accuracy_gap": RISING | {"reward/acc": 0.1},
    "validation_gap": RISING | {"val/score": 0.1, "val/prompts": 100},
    "length": {"length_correlation/all": 0.9},
    "held_out": {"val/loss": ramp(1, 2), "val/kl": ramp(1, 2)},
    "duplicates": {"duplicate_responses": 0.95},
    "entropy": {"entropy": lambda progress: max(0.02, 1 - 3 * progress)},
    "truncated": {"response_length/truncated": 0.9},
    "unscored": {"reward/timeouts": 20},
    "no_signal": {"groups/no_signal": 7},
    "logprob_gap": {"logprob_gap": 0.2},
    "stale": {"groups/stale": 4},
    "long_rows": {"prompts/overlong": 500},
    "forks": {"agent/calls": 9, "agent/forks": 8},
}

settings_of = cache(load_settings)


def history(changes, steps=40):
    """A change is a value, or a function of the run's progress from 0 to 1. Every tenth step is validated."""
    lines = []
    for step in range(steps + 1):
        values = {key: value(step / steps) if callable(value) else value for key, value in changes.items()}
        validation = {key: values.pop(key) for key in changes if key.startswith("val/")}
        lines.append((line(step, **values) if step else {"step": 0}) | ({} if step % 10 else validation))
    return lines


def findings(changes, *words, shared_cores=False, steps=40):
    """Return them by their kinds. Every setting that they name exists."""
    found = diagnose(history(changes, steps), settings_of(*words), shared_cores=shared_cores)
    assert {key for finding in found for key in re.findall(r"\b[a-z]+\.[a-z_]+", finding.text)} <= KEYS
    return {finding.kind: finding for finding in found}


def warnings(changes, *words, **more):
    return [kind for kind, finding in findings(changes, *words, **more).items() if finding.warning]


def idle(trainer, rollout):
    return {"idle/trainer": trainer, "idle/rollout": rollout}


def test_a_steady_run_is_told_only_its_pace():
    (pace,) = findings({}).values()
    assert not pace.warning
    assert pace.text.startswith("Neither side is the bottleneck: in steps 22 to 40 the trainers were idle 10% ")


@pytest.mark.parametrize(
    ("changes", "words", "shared", "said"),
    [
        (idle(0.7, 0), [], False, "bottleneck is rollout.*Raise rollout.workers"),
        (idle(0.7, 0) | {"response_length/truncated": 0.05}, [], True, "rollout.*Lower rollout.max_response_tokens"),
        (idle(0.7, 0) | {"response_length/truncated": 0}, [], True, "more workers would not help. Ask for shorter"),
        (idle(0.7, 0), ["rollout.max_running=8"], False, "bottleneck is rollout.*Raise rollout.max_running"),
        (idle(0.7, 0), [*REMAX, "rollout.max_running=32"], False, "a step has 40 responses and a worker takes 32"),
        (idle(0.7, 0) | {"image_tokens": 1088}, [], True, "is rollout.*from 1,088 tokens with data.processor_options"),
        (idle(0, 0.7), [], False, "bottleneck is training.*Raise train.workers[^;]*$"),
        (idle(0, 0.7) | {"response_length/mean": 255}, [], False, "is training.*raise train.micro_batch_tokens"),
        (idle(0, 0.7), ["train.passes=2"], True, "bottleneck is training.*Lower train.passes.$"),
        (idle(0.9, 0.9), [], True, "bottleneck is the reward:.*Raise reward.workers"),
        (idle(0.9, 0.9), ["distill=big"], False, "the reward or the teacher.*reward.workers; or raise distill.workers"),
        (idle(0.9, 0.9), TEACHER, False, "is the teacher:.*Raise distill.workers"),
        (idle(0.9, 0.9), ["agent.command=own"], False, "is the agent:.*Raise agent.max_concurrent"),
        (idle(0.9, 0.9), ["algorithm.kl_coef=0.1"], False, "is the reward or the reference.*raise max_staleness"),
        (idle(0.5, 0.5), ["max_staleness=0"], False, "Neither side.*Raise max_staleness to 1"),
        (idle(0.1, 0), ["algorithm=sft"], True, "Training sets the pace"),
        (idle(0.6, 0), ["algorithm=dpo"], True, "The trainers wait for the reference:"),
        (idle(0.6, 0), [*TEACHER, "distill.response_key=text"], True, "wait for the teacher:.*Raise distill.workers"),
    ],
)
def test_the_bottleneck_comes_with_its_setting(changes, words, shared, said):
    (pace,) = findings(changes, *words, shared_cores=shared).values()
    assert re.search(said, pace.text), pace.text


def test_frequent_validation_is_a_suspect_when_both_sides_wait():
    lines = [line(step, **idle(0.9, 0.9), **{"val/prompts": 500}) for step in range(1, 21)]
    (pace,) = diagnose(lines, settings_of(), shared_cores=False)
    assert re.search("is the reward or validation.*train.eval_every", pace.text)


@pytest.mark.parametrize(
    ("words", "said", "unsaid"),
    [
        (JUDGE, "is the judge:.*Give the service more capacity", "reward.workers|reward.max_concurrent"),
        ([*JUDGE, "reward.max_concurrent=4"], "Raise reward.max_concurrent, if the service", "workers|max_staleness"),
        ([OWN, "reward.max_concurrent=4"], "`async def`.*raise reward.max_concurrent", "workers|max_staleness"),
        ([OWN], "`async def`, if it waits for a remote service.*more capacity.*workers, but only if", "Raise reward"),
    ],
)
def test_a_reward_that_waits_for_a_service_gets_advice_that_would_help(words, said, unsaid):
    text = findings(idle(0.9, 0.9), *words)["pace"].text
    assert re.search(said, text) and not re.search(unsaid, text), text


def test_a_service_that_times_out_is_not_sent_more_calls():
    found = findings(idle(0.9, 0.9) | FAULTS["unscored"], *JUDGE, "reward.max_concurrent=4")
    assert "Raise reward.timeout_s; or lower reward.max_concurrent" in found["unscored"].text
    assert "max_concurrent" not in found["pace"].text


def test_a_run_bound_by_training_whose_responses_are_cut_off_gets_one_advice():
    found = findings(idle(0, 0.7) | FAULTS["truncated"], shared_cores=True)
    assert "Raise rollout.max_response_tokens" in found["truncated"].text
    assert "bottleneck is training" in found["pace"].text and "max_response_tokens" not in found["pace"].text


@pytest.mark.parametrize(
    ("kind", "words", "said", "view"),
    [
        ("accuracy_gap", [], "from 0.196 in steps 1 to 10 to 0.721 .* accuracy from 0.1 to 0.1", "31-40 -reward"),
        ("validation_gap", [], "validation from 0.1 at step 0 to 0.1 at step 40", "31-40 -reward"),
        ("length", [], "the longer responses .* correlation of 0.90", "21-40 -tokens"),
        ("duplicates", [], "collapsed to one text: in steps 31 to 40, 95% .*Change the reward", "31-40"),
        ("duplicates", TEACHER, "collapsed to one text.*Lower train.lr", "31-40"),
        ("entropy", [], "fell from 0.58. in steps 1 to 10 to 0.02 .*algorithm.entropy_coef", "31-40"),
        ("no_signal", [], "no signal.* 88%.*algorithm.filter_groups", "21-40"),
        ("no_signal", ["algorithm=dapo"], "no signal.*temperature.$", "21-40"),
        ("truncated", [], "Most responses are cut off.* 90% .*rollout.max_response_tokens", "21-40 truncated"),
        ("truncated", ["agent.command=own"], "Most episodes are cut off.*agent.max_calls", "21-40 truncated"),
        ("logprob_gap", [], " 0.200 a token. Lower train.lr; or lower max_staleness", ""),
        ("logprob_gap", ["max_staleness=0"], "arithmetic.*model.dtype=float32", ""),
        ("unscored", [], "get no score.* 400 timed out.*Raise reward.timeout_s.$", "21-40 unscored"),
        ("unscored", ["tools.environment=game.py:Guess"], "timed out.*Raise tools.timeout_s.$", "21-40 unscored"),
        ("stale", [], "Many groups are dropped.* 33% .*max_staleness", ""),
        ("held_out", ["algorithm=sft"], "held-out loss has risen, from 1 at step 0 to 2 at step 40", ""),
        ("held_out", ["algorithm=dpo"], "held-out loss has risen", ""),
        ("held_out", TEACHER, "held-out KL to the teacher has risen", ""),
        ("long_rows", ["algorithm=sft"], "500 were skipped.*data.max_prompt_tokens", ""),
    ],
)
def test_what_harms_learning_is_a_warning_that_points_at_its_responses(kind, words, said, view):
    found = findings(FAULTS[kind], *words)
    assert list(found) == [kind, "pace"] and found[kind].warning
    assert re.search(said, found[kind].text), found[kind].text
    assert " ".join(found[kind].view.values()) == view


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        pytest.param(FAULTS["no_signal"], ["algorithm=ppo"], id="equal rewards that nothing compares"),
        pytest.param(FAULTS["no_signal"] | FAULTS["length"] | FAULTS["entropy"], TEACHER, id="a student"),
        pytest.param(FAULTS["held_out"], ["distill=big"], id="a reward that pulls away from the teacher"),
        pytest.param({"val/loss": ramp(0.001, 0.003)}, ["algorithm=sft"], id="a loss close to 0"),
        pytest.param(FAULTS["truncated"] | FAULTS["duplicates"], [*TEACHER, "distill.response_key=a"], id="given text"),
        pytest.param(RISING | {"val/score": 0.85, "val/prompts": 1000}, [], id="sampling catches up with greedy"),
        pytest.param(RISING | {"val/score": 0.0, "val/stderr": 0, "val/prompts": 2}, [], id="two validation prompts"),
        pytest.param(RISING | {"reward/acc": ramp(0.1, 0.3)}, [], id="a format is learned faster than the task"),
        pytest.param(
            FAULTS["accuracy_gap"] | FAULTS["validation_gap"] | {"reward/overlong": ramp(-0.7, 0), "val/acc": 0.1},
            ["algorithm=dapo"],
            id="the overlong penalty fades",
        ),
        pytest.param(RISING | FAULTS["entropy"], [], id="entropy falls while the reward rises"),
        pytest.param(FAULTS["entropy"] | FAULTS["no_signal"] | {"reward/mean": 0.97}, [], id="a solved task"),
        pytest.param(
            {"length_correlation/all": -0.9, "length_correlation/finished": 0, "response_length/truncated": ramp(1, 0)},
            [],
            id="it learns to end within the limit",
        ),
    ],
)
def test_what_only_looks_like_a_fault_is_no_warning(changes, words):
    assert warnings(changes, *words) == []


@pytest.mark.parametrize(
    ("accuracy", "validation", "kinds"), [(7 / 8, 0.97, []), (7 / 8, 0.5, ["entropy"]), (1 / 8, 0.97, ["entropy"])]
)
def test_a_task_can_be_solved_though_dynamic_sampling_leaves_out_the_solved_groups(accuracy, validation, kinds):
    changes = FAULTS["entropy"] | {"groups/filtered": 80, "reward/acc": accuracy, "val/acc": validation}
    assert warnings(changes, "algorithm=dapo") == kinds


@pytest.mark.parametrize(("validation", "kinds"), [(ramp(0.2, 0.6), []), (None, []), (0.2, ["accuracy_gap"])])
def test_an_accuracy_that_dynamic_sampling_holds_level_is_reward_hacking_only_if_validation_agrees(validation, kinds):
    assert warnings(RISING | {"reward/acc": 0.5, "val/acc": validation}, "algorithm=dapo") == kinds


def test_validation_that_rose_at_first_and_then_stopped_is_found():
    changes = RISING | {"val/score": lambda progress: min(0.45, 0.1 + progress), "val/prompts": 1000}
    assert "from 0.45 at step 100 to 0.45 at step 200" in findings(changes, steps=200)["validation_gap"].text


def test_a_reward_for_brevity_points_at_the_shortest():
    finding = findings({"length_correlation/finished": -0.9})["length"]
    assert "the shorter responses" in finding.text and finding.view["sort"] == "tokens"


def test_a_model_that_has_learned_to_fill_the_limit_is_not_given_a_higher_one():
    changes = {
        "length_correlation/all": lambda progress: 0.9 if progress < 0.02 else 0.0,
        "response_length/truncated": lambda progress: min(1, 50 * progress),
        "groups/no_signal": 8,
    }
    found = findings(changes, steps=1000)
    assert list(found) == ["length", "pace"]
    assert re.search("in steps 1 to 10 the longer.* 100% of them are cut off", found["length"].text)
    assert found["length"].view == {"steps": "951-1000", "sort": "-tokens"}


def test_steps_with_other_settings_are_no_evidence():
    lines = history(FAULTS["validation_gap"])
    assert [finding.kind for finding in diagnose(lines, settings_of(), shared_cores=False, since=25)] == ["pace"]
    assert diagnose(lines, settings_of(), shared_cores=False, since=32) == []


@pytest.mark.parametrize(
    ("calls", "forks", "said"),
    [
        (9, {"system": 7, "history": 1}, "Nearly every call forks.* 100% .*system prompt differs"),
        (9, {"edited": 7}, "Nearly every call forks.* 88% .*changes the model's turns"),
        (9, {"history": 2}, None),
        (2, {"system": 1}, None),
        (1, {}, None),
    ],
)
def test_an_agent_that_forks_at_nearly_every_call_is_told_why(calls, forks, said):
    episode = Episode(turns=[""] * calls, forks=forks, context_tokens=100 * calls, reused_tokens=20 * calls)
    metrics = step_metrics(1, [Group(Prompt(0, []), [Response(versions=[(0, 1)], episode=episode)])])
    assert (metrics["agent/context_tokens"], metrics["agent/reused_share"]) == (100, 0.2)
    _, *found = findings({key: value for key, value in metrics.items() if "agent" in key}, "agent.command=own").values()
    assert [bool(re.search(said, finding.text)) for finding in found] == ([True] if said else [])


RUNS = [
    [],
    [OWN, "algorithm=dapo"],
    [*JUDGE, "reward.max_concurrent=4"],
    [OWN, "reward.max_concurrent=4", "train.slow_groups=drop"],
    ["max_staleness=0", "algorithm.correction=ratio", "train.mini_batches=2"],
    ["tools.environment=game.py:Guess"],
    ["agent.command=own"],
    ["algorithm=sft"],
    ["algorithm=dpo"],
    TEACHER,
]


def troubled_runs(count, steps):
    """Yield the findings of runs of every kind, with any faults together, any idle times, and some metrics missing."""
    rng = random.Random(0)
    for _ in range(count):
        changes = idle(rng.random(), rng.random())
        for fault in rng.sample(list(FAULTS.values()), rng.randint(1, 6)):
            changes |= fault
        changes |= dict.fromkeys(rng.sample([*changes, "reward/mean", "response_length/mean", "step_time_s"], 1))
        yield findings(changes, *rng.choice(RUNS), shared_cores=rng.random() < 0.5, steps=rng.choice(steps))


def test_it_never_contradicts_itself():
    seen = set()
    for found in troubled_runs(600, [10, 20, 40]):
        text = " ".join(finding.text for finding in found.values()).lower()
        raised, lowered = (set(re.findall(rf"\b{verb} ([a-z_]+(?:\.[a-z_]+)?)", text)) for verb in ("raise", "lower"))
        assert not raised & lowered, text
        assert not ("the longer responses" in text and "rollout.max_response_tokens" in raised), text
        assert not ("cut off" in text and "rollout.max_response_tokens" in lowered), text
        assert not ("overloaded" in text and "async def" in text), text
        assert not ("too easy or too hard" in text and re.search("reward hacking|collapsed to|cut off", text)), text
        order = [finding.warning for finding in found.values()]
        assert order == sorted(order, reverse=True)
        seen |= found.keys()
    assert seen == {*FAULTS, "pace"}


def test_it_says_nothing_from_too_few_steps():
    assert not any(troubled_runs(200, range(1, 10)))
    assert diagnose([], settings_of(), shared_cores=True) == []
    seen = {kind for found in troubled_runs(200, range(10, 20)) for kind in found}
    assert "length" in seen and not seen & {"accuracy_gap", "validation_gap", "entropy"}  # a trend needs two windows


def test_a_metric_that_few_steps_have_is_no_evidence():
    def rarely(value):
        return lambda progress: value if progress > 0.8 else None

    assert warnings({"length_correlation/all": rarely(1.0), "duplicate_responses": rarely(1.0)}) == []


def test_false_alarms_are_rare_on_healthy_noisy_runs():
    """Each run is looked at after every tenth step, as on a live page."""
    alarms = []
    for seed in range(50):
        lines = healthy_run(seed, 60)
        for steps in range(10, 61, 10):
            found = diagnose(lines[: steps + 1], settings_of(), shared_cores=False)
            alarms.append([finding.text for finding in found if finding.warning])
    assert sum(map(bool, alarms)) <= 0.01 * len(alarms), list(filter(None, alarms))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_reward_for_length_is_found_in_the_same_noisy_runs(sign):
    for seed in range(8):
        lines = healthy_run(seed, 30, reward=lambda right, length: 0.1 * right + sign * length / 100)
        assert "length" in [finding.kind for finding in diagnose(lines, settings_of(), shared_cores=False)]
