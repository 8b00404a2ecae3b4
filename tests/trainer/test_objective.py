"""Each algorithm against the plain implementation, in the loss and the gradient of every update of a step."""

import re

import pytest
import torch

from tailrace import InputError
from tailrace.config import load_settings
from tailrace.config.settings import PRESETS, SUPERVISED, AlgorithmSettings
from tailrace.trainer.objective import Objective, Scope, Term
from tailrace.trainer.parts import with_responses
from tailrace.trainer.terms import terms_for
from tests import tiny
from tests.comm.common import found, together
from tests.trainer import plain
from tests.trainer.common import backward, make_group, make_trainer, stale_groups
from tests.trainer.comparison import annotated, assert_equals_the_plain_loop

SEVERAL = "train.mini_batches=2 train.passes=2"
RATIO = "algorithm.correction=ratio"
TEACHER = "distill.teacher=t"
CASES = [
    *(f"algorithm={name}" for name in PRESETS if name not in SUPERVISED),  # test_supervised.py has those
    *(f"algorithm={name} {SEVERAL}" for name in ("grpo", "gspo", "cispo")),
    "algorithm.advantage=reinforce_plus_plus_baseline algorithm.aggregation=token-sum",
    "algorithm=reinforce_plus_plus algorithm.gamma=0.9 algorithm.kl_reward_coef=0.3",
    "algorithm=rloo algorithm.kl_reward_coef=0.3 algorithm.correction=none algorithm.aggregation=seq-mean-token-sum",
    f"algorithm=ppo algorithm.gamma=0.95 algorithm.gae_lambda=0.8 algorithm.value_clip=0.05 {SEVERAL}",
    "algorithm=ppo algorithm.kl_reward_coef=0.1 algorithm.correction=ratio algorithm.value_coef=2",
    "algorithm=gspo algorithm.correction=ratio algorithm.clip_low=0.1 algorithm.clip_high=0.1",
    *(f"algorithm.correction={name} {more}" for name in ("ratio", "sequence", "none") for more in ("", SEVERAL)),
    "algorithm.correction=token algorithm.correction_cap=1.2",
    *(f"algorithm.kl_coef=0.5 algorithm.kl_estimator={name}" for name in ("k1", "k2", "k3", "abs")),
    "algorithm=dapo algorithm.correction=ratio",
    f"{TEACHER} distill.loss=k1 algorithm=gspo {SEVERAL}",
    f"algorithm=sapo algorithm.sapo_temperatures=[0.5,4] {RATIO}",
    f"algorithm=gmpo algorithm.clip_low=0.1 {RATIO}",
    f"algorithm=gmpo algorithm.advantage=reinforce_plus_plus algorithm.gamma=0.9 {SEVERAL}",
    f"algorithm=gpg algorithm.kl_coef=0.2 {SEVERAL}",
    f"algorithm.loss=clip_cov algorithm.cov_fraction=1 algorithm.cov_bounds=[0.1,1] {RATIO} {SEVERAL}",
    f"algorithm.loss=kl_cov algorithm.cov_fraction=0.4 algorithm.cov_kl_coef=2 {SEVERAL}",
    f"algorithm.loss=kl_cov {RATIO}",
    f"algorithm.rejection.token_k1=[0.8,1.6] algorithm.kl_coef=0.2 {SEVERAL}",
    f"algorithm.rejection.seq_max_k2=0.3 algorithm.rejection.token_k3=0.1 {RATIO} {SEVERAL}",
    f"{TEACHER} reward=none distill.loss=k1 algorithm.rejection.seq_mean_k1=1.1",
    "algorithm.entropy_coef=0.3",
    "algorithm=gspo algorithm.entropy_coef=0.3 algorithm.kl_coef=0.2",
    *(
        f"{TEACHER} reward=none distill.top_k=5 distill.loss={name}"
        for name in ("forward_kl", "reverse_kl", "jsd", "k1", "k2", "k3", "abs")
    ),
    f"{TEACHER} distill.task_coef=0 distill.top_k=100 distill.loss=jsd distill.jsd_beta=0.2",
    f"{TEACHER} distill.task_coef=0.5 distill.coef=0.25 distill.max_loss=0.4 algorithm=gspo",
    f"{TEACHER} distill.loss=k1 distill.max_loss=1 algorithm.correction=sequence {SEVERAL}",
]


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_equal_the_plain_ones_on_one_rank_or_two(tiny_model, address, case):
    words = [*case.split(), "rollout.temperature=0.9", "rollout.max_response_tokens=12"]
    assert_equals_the_plain_loop(tiny_model, "llama", address, words, stale_groups(tiny_model("llama", 0), 0.9, 0.4))


@pytest.mark.parametrize("more", ["algorithm.entropy_coef=0.3", f"algorithm.kl_reward_coef=0.3 {SEVERAL}"])
def test_remax_subtracts_the_greedy_reward_and_trains_on_the_others_alone(tiny_model, address, more):
    groups = stale_groups(tiny_model("llama", 0))
    for group in groups:
        group.responses[-1].greedy = True
    assert_equals_the_plain_loop(tiny_model, "llama", address, ["algorithm=remax", *more.split()], groups)


def test_the_share_of_rejected_tokens_is_reported(tiny_model):
    group = make_group([1], [[5], [6, 7, 8]], [[-30.0], [-4.0] * 3], [1, 0])
    metrics = make_trainer(tiny_model(), "algorithm.rejection.token_k2=100").step([group], 0)
    assert metrics["correction/rejected"] == 0.25


def test_a_preset_lies_under_what_is_given():
    assert set(PRESETS) == set(AlgorithmSettings.model_fields["name"].annotation.__args__)
    dapo = load_settings("algorithm.clip_high=0.3", "algorithm=dapo").algorithm
    assert (dapo.clip_high, dapo.clip_dual, dapo.filter_groups, dapo.overlong_penalty) == (0.3, 10, True, 1)
    assert load_settings("algorithm.overlong_buffer=4").algorithm.overlong_penalty == 1


@pytest.mark.parametrize("loss", ["reverse_kl", "k3"])
def test_the_reported_kl_is_that_from_student_to_teacher(tiny_model, loss):
    """Every first token in turn is the sampled one, so the mean under the student's probabilities is exact."""
    words, prompt = [TEACHER, "reward=none", "distill.top_k=3", f"distill.loss={loss}"], [1, 5, 9]
    folders = [tiny_model("llama", 0), tiny_model("llama", 1)]
    student, teacher = (tiny.reference(f)(torch.tensor([prompt])).logits[0, -1].softmax(-1).detach() for f in folders)
    trainer, group = (
        make_trainer(folders[0], *words),
        make_group(prompt, [[n] for n in range(64)], [[0.0]] * 64, [None] * 64),
    )
    annotated([group], load_settings(*words), None, folders[1])
    estimates = [trainer.step([with_responses(group, [n])], 0)["distill/kl"] for n in range(64)]
    assert (torch.tensor(estimates) @ student).item() == pytest.approx(plain.kl(student, teacher).item(), abs=1e-4)


def test_a_users_functions_stand_in_for_the_built_in_ones(tiny_model, tmp_path):
    def advantage(rewards, lengths):
        assert lengths.shape == rewards.shape
        return rewards - rewards.mean()

    (file := tmp_path / "own.py").write_text(
        "def loss(logprobs, old_logprobs, advantages):\n"
        "    return -advantages * (logprobs - old_logprobs).mean().exp()\n"
    )
    ratio = "algorithm.correction=ratio"
    own = make_trainer(tiny_model(), {"algorithm.advantage": advantage}, f"algorithm.loss={file}:loss", ratio)
    words = ["algorithm.advantage=dr_grpo", "algorithm.loss=gspo", "algorithm.clip_low=1", "algorithm.clip_high=1e9"]
    built_in = make_trainer(tiny_model(), *words, ratio)
    torch.testing.assert_close(*(backward(each, stale_groups(tiny_model()))[1] for each in (own, built_in)))


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ("loss", "gpso", "algorithm.loss cannot be 'gpso'"),
        ("loss", "no.py:f", "algorithm.loss: there is no file"),
        ("loss", lambda ratio: ratio, "missing a required argument: 'ratio'"),
        ("loss", lambda logprobs: logprobs.sum(), "must return a tensor of its arguments' shape"),
        ("loss", lambda advantages: advantages, "no gradient with respect to logprobs"),
        ("advantage", lambda rewards: 1 / 0, "ZeroDivisionError"),
        (
            "advantage",
            lambda rewards: (rewards - rewards.mean()) / rewards.std(),
            "for the rewards [1.0, 1.0, 1.0, 1.0]",
        ),
    ],
)
def test_a_wrong_function_is_named(tiny_model, key, given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make_trainer(tiny_model(), {f"algorithm.{key}": given}).step(stale_groups(tiny_model()), 0)


@pytest.mark.parametrize("name", [name for name in PRESETS if name not in SUPERVISED])
def test_an_unscored_response_changes_nothing_whatever_it_holds(tiny_model, name):
    clean, dirty = stale_groups(tiny_model()), stale_groups(tiny_model())
    for response, logprobs in plain.recorded(dirty, "rollout_logprobs").items():
        if plain.reward(response) is None:
            logprobs.fill_(torch.nan)[0] = -torch.inf
    results = [backward(make_trainer(tiny_model(), f"algorithm={name}"), groups) for groups in (clean, dirty)]
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_value_head_learns_faster_and_stays_with_the_trainer(tiny_model, tmp_path):
    policy = (trainer := make_trainer(tiny_model(), "algorithm=ppo", "algorithm.value_lr_factor=7")).policy
    first, *_, last = [trainer.step(stale_groups(tiny_model()), 1e-4) for _ in range(8)]
    assert first["value/mean"] == 0 < last["value/mean"] and last["value/loss"] < first["value/loss"]
    assert policy.optimizer.masters["value_head.bias"].item() == pytest.approx(8 * 7e-4, rel=0.05)
    assert policy.weights().keys() == dict(tiny.reference(tiny_model()).named_parameters()).keys()


@pytest.mark.parametrize("advantage", ["grpo", lambda rewards: (rewards - rewards.mean()) / (rewards.std() + 1e-6)])
def test_a_missing_reward_is_not_a_zero(tiny_model, advantage):
    groups = [make_group([1], [[5]] * 4, [[-1.0]] * 4, own) for own in ([1, None, 0, 0], [None, 1, None, None])]
    trainer, computed = make_trainer(tiny_model(), {"algorithm.advantage": advantage}), []
    backward_pass = trainer.backward
    trainer.backward = lambda parts, peers: computed.extend(parts) or backward_pass(parts, peers)
    assert trainer.step(groups, 0)["response_tokens"] == 4
    (part,) = computed  # the lone score of the second group has no baseline
    assert part.segments == [1, 3, 4]
    assert part.group.per_token["advantage"].tolist() == pytest.approx([1.155, -0.577, -0.577], abs=1e-3)


def test_a_users_loss_also_sees_the_responses_that_have_no_advantage(tiny_model):
    metrics = make_trainer(tiny_model(), {"algorithm.loss": lambda logprobs: -logprobs}).step(
        stale_groups(tiny_model()), 0
    )
    assert metrics["computed_tokens"] == metrics["response_tokens"]


@pytest.mark.parametrize(
    ("case", "scope", "through", "skips", "measured"),
    [
        ("algorithm=grpo", Scope.TOKEN, "logprobs", True, ""),
        (SEVERAL, Scope.TOKEN, "logprobs", True, "old_logprobs"),
        (f"{SEVERAL} algorithm.correction=ratio", Scope.TOKEN, "logprobs", True, ""),
        ("algorithm=gspo", Scope.RESPONSE, "logprobs", True, ""),
        ("algorithm.correction=sequence", Scope.RESPONSE, "logprobs", True, ""),
        ("algorithm.rejection.token_k1=2 algorithm.loss=clip_cov", Scope.TOKEN, "logprobs", True, ""),
        ("algorithm.rejection.seq_mean_k3=0.1", Scope.RESPONSE, "logprobs", True, ""),
        ("algorithm.entropy_coef=0.1", Scope.TOKEN, "logprobs entropy", False, ""),
        ("algorithm.kl_coef=0.1", Scope.TOKEN, "logprobs", False, ""),
        ("algorithm.kl_reward_coef=0.1 lora=2", Scope.TOKEN, "logprobs", True, "old_logprobs reference"),
        ("algorithm=ppo", Scope.TOKEN, "logprobs values", False, "value"),
        (f"{TEACHER} reward=none distill.loss=jsd", Scope.TOKEN, "buckets", False, ""),
    ],
)
def test_how_a_step_runs_follows_from_its_terms(tiny_model, case, scope, through, skips, measured):
    objective = Objective(terms_for(load_settings(*case.split())))
    assert (objective.scope, objective.gradient_through) == (scope, set(through.split()))
    assert objective.skips_idle_responses == skips
    assert make_trainer(tiny_model(), *case.split())._to_measure() == measured.split()


class Pairwise(Term):
    """Each token bears its group's loss: -log sigmoid of the first response's log-probability less the last one's."""

    scope, metrics = Scope.GROUP, ("margin",)

    def __call__(self, outputs, batch):
        responses, margins = iter(outputs.logprobs.split(batch.lengths)), []
        for size in batch.group_sizes:
            own = [next(responses) for _ in range(size)]
            margins.append((own[0].sum() - own[-1].sum()).expand(sum(map(len, own))))
        return {"loss": -torch.nn.functional.logsigmoid(torch.cat(margins)), "margin": torch.cat(margins)}


@pytest.mark.parametrize(("ranks", "count"), [(1, 4), (2, 4), (2, 1)])
def test_a_term_of_group_scope_sees_whole_groups_whatever_the_budget(tiny_model, address, ranks, count):
    groups, model = stale_groups(tiny_model())[:count], tiny.reference(tiny_model())
    totals = {n: plain.logprobs(output).sum() for n, output in plain.outputs(model, groups, 1.0).items()}
    expected = sum(-(totals[group, 0] - totals[group, 3]).sigmoid().log() for group in groups) / count
    expected.backward()
    words = ["train.micro_batch_tokens=5", "algorithm.aggregation=seq-mean-token-mean"]
    trainers = [make_trainer(tiny_model(), *words, terms=[Pairwise()]) for _ in range(ranks)]
    for metrics, own in together(lambda each, peers: backward(each, groups, peers), trainers, found(address, ranks)):
        assert "margin" in metrics and metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
        torch.testing.assert_close(own, {n: p.grad for n, p in model.named_parameters()}, atol=1e-5, rtol=1e-4)


def test_a_step_leaves_its_groups_as_they_are(tiny_model):
    groups = stale_groups(tiny_model())
    make_trainer(tiny_model(), "algorithm=ppo").step(groups, 0)
    assert [(len(group.responses), *group.per_token) for group in groups] == [(4, "rollout_logprobs")] * 4
