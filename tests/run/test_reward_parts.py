"""Rewards of several parts, TRL's form and the run-wide limit, with real scoring processes and no model."""

import asyncio
import json
import math
from collections import Counter
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from tailrace import InputError
from tailrace.config import dump_settings, load_settings
from tailrace.config.conflicts import training_conflicts
from tailrace.data import PromptSet
from tailrace.group import Episode, Group, Prompt, Response, Transcript
from tailrace.observe.metrics import step_metrics, validation_metrics
from tailrace.rewards import Case, Score, ScoringPool
from tailrace.rewards.function import Reward
from tailrace.rewards.limit import Limit
from tailrace.rewards.messages import TIMED_OUT
from tailrace.rewards.parts import combine, parts_of
from tailrace.run.fleet.places import Places
from tailrace.run.reward_checks import check_functions
from tailrace.run.workers import cases
from tailrace.run.workers.reward import Rewards
from tailrace.run.workers.scoring import Scoring
from tests import tiny

ASKED = [{"role": "user", "content": "6 + 6?"}]
JUDGE = {"base_url": "http://localhost/v1", "model": "m", "rubric": "Be brief."}


def group_of(*texts, prompt=None):
    group = Group(prompt or Prompt(0, [1], "6 + 6?", ground_truth="12", messages=ASKED))
    root = group.add_segment(torch.tensor([1]))
    for index, text in enumerate(texts):
        group.add_segment(torch.tensor([7 + index, 2]), root, index)
        group.responses.append(Response(text=text, length=2, versions=[(3, 2)]))
    return group


def score(groups, **reward):
    settings = load_settings({"reward": {"workers": 1, **reward}})
    by_group = check_functions(settings, {group.prompt.data_source for group in groups})
    with Scoring(settings, by_group) as scoring:
        for group, futures in [(group, scoring.submit(group)) for group in groups]:
            Rewards(settings).give(group, futures)
    return [response for group in groups for response in group.responses]


def test_prompt_and_messages_go_to_a_function_that_names_them():
    case = Case("s", "a", 7, {}, "6 + 6?", ASKED)
    assert Reward(lambda prompt, messages: (prompt, messages), {})(case) == ("6 + 6?", ASKED)
    assert Reward(lambda prompt: prompt, {"prompt": "my own"})(case) == "my own"


def test_trls_length_penalties_declare_only_the_ids():
    assert Reward(lambda completion_ids, **kwargs: [], {}).signature.takes_group
    assert not Reward(lambda solution_str, **kwargs: 1, {}).signature.takes_group


def test_a_function_in_trls_form_gets_the_row_as_it_was_stored(tmp_path):
    rows = [
        {"prompt": "6 + 6?", "answer": 12, "level": 3},
        {"prompt": ASKED, "answer": "12", "level": 4},
        {"prompt": ASKED, "reward_model": {"ground_truth": "12"}, "level": 5, "extra_info": {"index": 2}},
        {"prompt": json.dumps(ASKED), "answer": 0.5},
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompts = PromptSet([str(file)], tiny.byte_tokenizer(), max_tokens=100)

    def echo(prompts, completions, completion_ids, answer, level, trainer_state, log_extra, log_metric, **_):
        log_extra("seen", [json.dumps(each) for each in zip(prompts, completions, completion_ids, answer, level)])  # noqa: B905
        log_metric("step", trainer_state.global_step)
        return [len(completions), None, math.nan]

    found = score([group_of("a", "b", "c", prompt=prompts.get(row)) for row in range(4)], function=echo)
    assert [(each.reward, each.problem) for each in found] == [(3, None), (None, None), (None, None)] * 4
    assert found[0].extras == {"acc": 3, "step": 3}
    said = [{"role": "assistant", "content": "b"}]
    assert [json.loads(each.notes["seen"]) for each in found[1::3]] == [
        ["6 + 6?", "b", [8, 2], 12, 3],
        [ASKED, said, [8, 2], "12", 4],
        [ASKED, said, [8, 2], None, 5],
        [ASKED, said, [8, 2], 0.5, None],
    ]


def test_a_list_is_summed_with_weights_and_each_part_is_logged():
    async def brevity(completions, limit):
        sizes = [len(each[0]["content"]) for each in completions]
        return [None if size > limit else 1 / size for size in sizes]

    def polite(solution_str):
        return {"score": 1 / ("?" not in solution_str), "why": "it is"}

    group = group_of("12", "7", "it is 12", "12?")
    found = score([group], function=[brevity, "numeric", polite], weights=[2, 1, -0.5], kwargs={"limit": 3})
    assert [each.reward for each in found] == [1 + 1 - 0.5, 2 + 0 - 0.5, 1 - 0.5, None]
    assert [each.accuracy for each in found] == [1, 0, 1, None]
    assert (found[0].notes, found[3].problem) == ({"polite/why": "it is"}, "error")
    assert step_metrics(4, [group])["reward/numeric"] == validation_metrics([group])["val/numeric"] == 0.75


def test_a_mapping_chooses_by_data_source():
    groups = [group_of("it is 12", prompt=Prompt(0, [], data_source=name, ground_truth="12")) for name in "abc"]
    found = score(groups, function={"a": "numeric", "b": lambda: 0.25, "c": "numeric"})
    assert [(each.reward, each.accuracy) for each in found] == [(1, 1), (0.25, 0.25), (1, 1)]
    with pytest.raises(InputError, match=r"data_source 'b', but reward\.function has only \['a'\]"):
        score(groups, function={"a": "numeric"})
    with pytest.raises(InputError, match="'scael', which no function"):
        score(groups, function=["numeric", lambda scale=1: 1], kwargs={"scael": 2})


def test_a_part_that_the_run_can_do_without_may_fail_from_the_start():
    assert score([group_of("12")], function=["numeric", lambda: 1 / 0], weights=[1, 0])[0].reward == 1
    groups = [group_of("12", prompt=Prompt(0, [], data_source=name, ground_truth="12")) for name in "ab"]
    found = score(groups, function={"a": lambda: 1 / 0, "b": "numeric"})
    assert [(each.reward, each.problem) for each in found] == [(None, "error"), (1, None)]


def test_completion_ids_start_with_the_first_turn_where_first_observations_differ():
    group = Group(Prompt(0, [1], messages=ASKED), [Response()])
    parent = None
    for token, response in enumerate([None, None, 0, None, 0]):
        parent = group.add_segment(torch.tensor([token]), parent, response)
    assert cases.for_group_function(group, [0], load_settings()).completion_ids == [[2, 3, 4]]


def test_a_part_that_fails_leaves_no_score_unless_it_is_only_logged():
    reward = {"function": ["a.py:f", "b.py:f"], "weights": [1, 0], "judge": JUDGE}
    parts = parts_of(load_settings({"reward": reward}))
    assert [part.name for part in parts] == ["f", "f_2", "judge"]

    def total(*scores):
        found = combine(list(zip(parts, scores, strict=True)))
        return found.value, found.problem, found.brought_down

    assert total(Score(1), TIMED_OUT, Score(0.5)) == (1.5, None, False)
    assert total(TIMED_OUT, Score(1), Score(None, problem="error")) == (None, "timeout", True)
    assert total(Score(None), Score(1), Score(None)) == (None, None, False)


def test_a_judge_or_a_model_takes_the_place_of_the_default_scorer_but_not_of_an_environment():
    assert [part.name for part in parts_of(load_settings({"reward": {"judge": JUDGE}}))] == ["judge"]
    settings = load_settings("reward.model=m", "tools.environment=game.py:Guess")
    assert [part.name for part in parts_of(settings)] == ["environment", "model"]
    assert not settings.scorer_is_built_in


def test_the_judge_reads_no_thoughts_and_the_classifier_a_whole_conversation():
    settings, prompt = load_settings("data.system_prompt=Be kind."), Prompt(0, [], messages=ASKED)
    turns = [("assistant", "hm</think>add(6, 6)"), ("tool", "12"), ("assistant", "<think>so</think>12")]
    transcript = Transcript(ASKED, [{"role": role, "content": text} for role, text in turns])
    response = Response(episode=Episode(), transcript=transcript, starts_in_thoughts=True)
    assert cases.for_judge(prompt, response, settings).texts == ["add(6, 6)", "12", "12"]
    system = {"role": "system", "content": "Be kind."}
    assert cases.for_classifier(prompt, response, settings) == [system, *ASKED, *transcript.completion]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("reward.function=[exact,boxed] reward.weights=[1]", "reward.weights has 1 numbers"),
        ("reward.function=[exact,boxed] reward.weights=[0,0]", "weight 0"),
        ("reward.function.a=exact reward.weights=[1]", "is a mapping"),
        ("reward.function.a=none", "neither reward.judge nor reward.model"),
        ("reward.judge.base_url=http://localhost/v1 reward.judge.model=m", "reward.judge.rubric is not"),
        ("reward.judge.rubric=Good", "reward.judge.base_url is not set"),
        ("reward.model_weight=2", "reward.model is not set"),
        ("reward.model=m reward.kwargs.a=1", "names no function"),
    ],
)
def test_settings_that_do_not_fit_are_refused(words, message):
    assert message in "\n".join(training_conflicts(load_settings("data.train=a", *words.split())))


def test_the_settings_are_recorded_and_a_judge_can_be_switched_off(tmp_path):
    settings = load_settings({"data": "a", "reward": {"function": {"x.y/z": "exact"}, "judge": JUDGE}})
    (file := tmp_path / "config.yaml").write_text(dump_settings(settings))
    assert load_settings(file) == settings
    assert not load_settings(file, "reward.judge=null").reward.has_judge_or_model


def test_waiting_for_a_place_is_no_time_out_and_does_not_make_one_error_a_broken_function():
    async def fails_at_first(solution_str):
        await asyncio.sleep(0.1)
        return float(solution_str)

    places, log = Places(1), []

    def tell(event):
        log.append(event.__name__)
        event("only")
        limit.grant(places.grant()["only"])

    limit = Limit(partial(tell, places.ask), partial(tell, places.release))
    with ScoringPool(fails_at_first, {}, processes=1, timeout_s=1, limit=limit) as pool:
        futures = [pool.submit(Case("s", text, None, {})) for text in ["no", *"1" * 12]]
        assert [future.result().value for future in futures] == [None, *[1] * 12]
    assert log.count("ask") == 13


@examples(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 4), st.lists(st.tuples(st.sampled_from(["ask", "ask", "release", "die"]), st.integers(0, 2))))
def test_places_are_never_too_many_nor_idle_while_a_call_waits(limit, events):
    places, held, waiting = Places(limit), Counter(), Counter()
    for event, worker in events:
        if event == "ask":
            places.ask(worker)
            waiting[worker] += 1
        elif event == "die":
            places.forget(worker)
            del held[worker], waiting[worker]
        elif held[worker]:
            places.release(worker)
            held[worker] -= 1
        granted = places.grant()
        assert granted <= waiting
        held, waiting = held + granted, waiting - granted
        assert held.total() == limit if waiting else held.total() <= limit


def test_a_large_validation_does_not_keep_training_waiting():
    places = Places(2)
    for worker in ["validator"] * 100 + ["reward"]:
        places.ask(worker)
    assert places.grant() == {"validator": 1, "reward": 1}
