import copy
import itertools
import math
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from tailrace.comm import WeightPublisher, WeightReceiver
from tailrace.comm.deltas import History
from tailrace.config import load_settings
from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import Request, complete
from tailrace.engine.sampler import Sampling
from tailrace.kernels import cpu
from tailrace.model.lora import add_adapters
from tailrace.run.workers import watchdog
from tailrace.run.workers.trainer import publish
from tailrace.trainer.batches import balance, micro_batches, mini_batches
from tailrace.trainer.objective import Scope
from tailrace.trainer.parts import Part
from tailrace.trainer.peers import ALONE
from tests import tiny
from tests.comm.common import found, together
from tests.trainer.common import REWARDS, backward, make_group, make_trainer, stale_groups
from tests.trainer.plain import Plain

RATIO = "algorithm.correction=ratio"  # which, unlike the default, clips in a step's first update
UNUSED_TOKENS = itertools.count()


def share(prompt, responses):
    """No two prompts or responses begin alike."""
    tokens = [[next(UNUSED_TOKENS)] * (length + 1) for length in responses]
    return Part.whole(make_group([next(UNUSED_TOKENS)] * prompt, tokens, [[]], responses))


def plain_loss(model, groups, temperature=1.0):
    return next(Plain(load_settings(RATIO, f"rollout.temperature={temperature}"), model).losses(groups))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ([], 1),
        (["train.micro_batch_tokens=1"], 1),
        (["train.micro_batch_tokens=20"], 1),
        (["train.micro_batch_tokens=45", "train.activation_checkpointing=true"], 1),
        ([], 2),
        (["train.micro_batch_tokens=20"], 4),
    ],
)
def test_the_gradient_is_that_of_a_plain_padded_loop_however_it_is_split(tiny_model, address, family, words, ranks):
    groups, reference = stale_groups(tiny_model(family), 0.9), tiny.reference(tiny_model(family))
    expected = plain_loss(reference, groups, 0.9)
    expected.backward()
    trainers = [make_trainer(tiny_model(family), RATIO, "rollout.temperature=0.9", *words) for _ in range(ranks)]
    results = together(
        lambda each, peers: backward(each, copy.deepcopy(groups), peers), trainers, found(address, ranks)
    )
    for metrics, gradients in results:
        assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-6)
        assert 0 < metrics["clip_fraction"] < 1
        torch.testing.assert_close(gradients, {n: p.grad for n, p in reference.named_parameters()}, atol=1e-6, rtol=0)


@pytest.mark.parametrize("collectives", [0, 1, 3, "all"])
@pytest.mark.parametrize("algorithm", ["algorithm=grpo", "algorithm=ppo"])
def test_the_others_finish_the_step_whenever_a_trainer_dies(tiny_model, address, monkeypatch, collectives, algorithm):
    """Before the values' sum or the metrics', before or between the buckets of gradients, and before the norm."""
    monkeypatch.setattr("tailrace.trainer.peers.BUCKET", 4000)
    groups, (alone, *trainers) = stale_groups(tiny_model()), (make_trainer(tiny_model(), algorithm) for _ in range(4))
    peers, calls = found(address, 3), itertools.count()
    all_reduce = peers[0].all_reduce

    def dying(tensor, op="sum"):
        if next(calls) == collectives or op == "max":
            peers[0].close()
        return all_reduce(tensor, op)

    peers[0].all_reduce = dying
    dead, first, second = together(lambda trainer, own: trainer.step(copy.deepcopy(groups), 1e-3, own), trainers, peers)
    assert isinstance(dead, ConnectionError)
    assert first == second == pytest.approx(alone.step(groups, 1e-3), abs=1e-5)
    torch.testing.assert_close(
        trainers[1].policy.optimizer.state(), trainers[2].policy.optimizer.state(), atol=0, rtol=0
    )
    moments = [
        {k: v for k, v in each.policy.optimizer.state().items() if "exp_avg" in k} for each in (trainers[1], alone)
    ]
    torch.testing.assert_close(*moments, atol=1e-7, rtol=0)


def test_ranks_get_about_as_many_tokens():
    shares = [share(10, [10, 10]), share(10, [40, 40, 40, 40]), share(20, [25, 25]), share(5, [20])]
    given = balance(shares, [3, 7, 8], Scope.TOKEN)
    assert {rank: [part.tokens for part in own] for rank, own in given.items()} == {3: [90, 25], 7: [90], 8: [70, 30]}
    assert balance(shares, [0], Scope.TOKEN) == {0: sorted(shares, key=lambda part: -part.tokens)}


def test_the_updates_are_those_of_a_plain_loop_even_through_a_step_with_no_signal(tiny_model):
    groups, reference = stale_groups(tiny_model()), tiny.reference(tiny_model())
    adam = torch.optim.AdamW(reference.parameters(), lr=1e-3, betas=(0.8, 0.9), weight_decay=0.1)
    trainer = make_trainer(
        tiny_model(), RATIO, "train.betas=[0.8, 0.9]", "train.weight_decay=0.1", "train.max_grad_norm=0.3"
    )
    for batch in (groups, groups[2:3], groups[:2]):
        plain_loss(reference, batch).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        adam.step()
        adam.zero_grad()
        assert trainer.step(batch, 1e-3)["grad_norm"] == pytest.approx(norm.item(), abs=1e-5)
    assert norm > 0.3
    # As a whole, since Adam magnifies rounding in the odd element whose gradient is next to nothing.
    start, trained, expected = (
        torch.nn.utils.parameters_to_vector(model.parameters())
        for model in (tiny.reference(tiny_model()), trainer.policy.model.network, reference)
    )
    assert (trained - expected).norm() < 1e-4 * (expected - start).norm()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_bfloat16_compute_gives_nearly_the_same_gradient_in_float32(tiny_model, family):
    groups, flat = stale_groups(tiny_model(family)), []
    for dtype in (torch.float32, torch.bfloat16):
        unclipped = [RATIO, "algorithm.clip_low=0.99", "algorithm.clip_high=99", "algorithm.clip_dual=99"]
        trainer = make_trainer(tiny_model(family), "train.micro_batch_tokens=30", *unclipped, dtype=dtype)
        metrics, gradients = backward(trainer, groups)
        assert metrics["clip_fraction"] == 0
        assert {weight.dtype for weight in trainer.policy.weights().values()} == {dtype}
        flat.append(torch.cat([g.flatten() for g in gradients.values()]))
    assert flat[1].dtype == torch.float32
    assert torch.cosine_similarity(*flat, dim=0) > 0.99


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_receiver_gets_what_was_published_though_training_has_gone_on(tiny_model, address, dtype, monkeypatch):
    """The publisher's thread is so slow that it reads nothing until it is waited for, or the step has ended."""
    may_read, record, wait = threading.Event(), History.record, WeightPublisher.wait
    monkeypatch.setattr(History, "record", lambda *given, **named: may_read.wait(60) and record(*given, **named))
    monkeypatch.setattr(WeightPublisher, "wait", lambda self: (may_read.set(), wait(self), may_read.clear()))
    trainer, channel = make_trainer(tiny_model(), dtype=dtype), f"kept {dtype}"
    policy, served = trainer.policy, {name: weight.clone() for name, weight in trainer.policy.weights().items()}
    with WeightPublisher(address, channel) as publisher, WeightReceiver(address, channel) as receiver:
        for version in (1, 2, 3):
            published = {name: weight.clone() for name, weight in policy.weights().items()}
            publish(publisher, policy, version)
            trainer.step(stale_groups(tiny_model()), 1e-4)
            may_read.set()
            receiver.receive(60).apply(served)
            torch.testing.assert_close(served, published, atol=0, rtol=0)
            assert not all(weight.equal(published[name]) for name, weight in policy.weights().items())


def test_waiting_for_the_publisher_gets_more_time_for_a_larger_model_and_nothing_else_does(tiny_model, monkeypatch):
    policy, stuck_s = make_trainer(tiny_model()).policy, []

    def stand_still():
        caller = sys._getframe(1)
        monkeypatch.setattr(watchdog, "_innermost_of_ours", lambda _: caller)
        stuck_s.append([watchdog.look(100.0, progress=0).seconds for _ in range(2)][-1])

    monkeypatch.setattr(watchdog, "SLOWEST_SYNC", sum(weight.nbytes for weight in policy.weights().values()) / 60)
    publish(SimpleNamespace(publish=lambda *_, **__: None, wait=stand_still), policy, 1)
    with watchdog.watched():
        policy.update(0, ALONE)
        stand_still()
    assert stuck_s == pytest.approx([40, 100])


def test_lengths_make_the_mask_and_the_mean_is_over_tokens(tiny_model):
    """pad = EOS = 2. Advantages are +-0.707 and the ratio is 1, so the loss is 0.707 (3 - 2) / 5."""
    prompt, responses, reference = [1, 2, 9], [[5, 2], [5, 6, 8]], tiny.reference(tiny_model())
    logprobs = [tiny.reference_logprobs(reference, prompt, response) for response in responses]
    metrics = make_trainer(tiny_model()).step([make_group(prompt, responses, logprobs, [1, 0])], 0)
    assert (metrics["response_tokens"], metrics["computed_tokens"]) == (5, 5)
    assert metrics["logprob_gap"] < 1e-6
    assert metrics["loss"] == pytest.approx(0.5**0.5 / 5, abs=1e-5)


def test_a_short_response_weighs_by_its_tokens(tiny_model):
    """One token of loss 4 and three of loss 0 have a mean of 1, not 2."""
    prompt, responses, reference = [1, 9], [[5], [5, 6, 8]], tiny.reference(tiny_model())
    exact = [tiny.reference_logprobs(reference, prompt, response) for response in responses]
    logprobs = [exact[0] - math.log(4 * 2**0.5), exact[1] + 20]
    trainer = make_trainer(tiny_model(), RATIO, "algorithm.clip_dual=10")
    assert trainer.step([make_group(prompt, responses, logprobs, [0, 1])], 0)["loss"] == pytest.approx(1.0, abs=1e-4)


@pytest.mark.parametrize("sampling", [Sampling(0.5), Sampling(top_k=3), Sampling(1.3, top_p=0.6)])
@pytest.mark.parametrize("lora", ["lora=0", "lora=4"])
def test_with_equal_weights_the_importance_ratio_is_one(tiny_model, address, sampling, lora):
    trainer = make_trainer(tiny_model("qwen2"), f"rollout.temperature={sampling.temperature}", RATIO, lora)
    model, channel = tiny.ours(tiny_model("qwen2")), f"{sampling} {lora}"
    if lora != "lora=0":
        add_adapters(model.network, load_settings(lora).lora, seed=5)
    engine = Engine(model, kv_tokens=500)
    publisher, receiver = WeightPublisher(address, channel), WeightReceiver(address, channel)
    first = {name: weight.clone() for name, weight in trainer.policy.weights().items()}
    for version in (1, 2):
        responses = complete(engine, [Request([1, 4, 9], 20, sampling, f"/{index}") for index in range(4)])
        assert any(token >= len(tiny.WORDS) for response in responses for token in response.tokens)
        group = make_group([1, 4, 9], [a.tokens for a in responses], [a.logprobs for a in responses], REWARDS[0])
        metrics = trainer.step([group], 1e-2)
        assert (metrics["logprob_gap"], metrics["clip_fraction"]) == (pytest.approx(0, abs=1e-5), 0)
        publisher.publish(version, trainer.policy.weights())
        engine.prepare(version, receiver.receive(60).changes)()
    held = dict(engine.model.network.named_parameters())
    torch.testing.assert_close(held, dict(trainer.policy.model.network.named_parameters()), atol=0, rtol=0)
    assert list(first) == [name for name in first if "lora" in name or lora == "lora=0"]
    assert not any(torch.equal(held[name], first[name]) for name in first)


@pytest.mark.skipif(not cpu.supports(torch.device("cpu")), reason="only the compiled kernels promise it")
def test_with_equal_weights_the_engine_and_the_trainer_agree_to_the_bit(tiny_model):
    """The engine shares the openings of all twelve responses, and the trainer those of only four."""
    engine, prompt = Engine(tiny.ours(tiny_model()), kv_tokens=2000), [1, 4, 9] * 23
    responses = complete(engine, [Request(prompt, 20, Sampling(0.4), f"/{index}") for index in range(12)])[:4]
    group = make_group(prompt, [a.tokens for a in responses], [a.logprobs for a in responses], REWARDS[0])
    assert len({tuple(a.tokens) for a in responses}) > 1 and len({a.tokens[0] for a in responses}) < 4
    assert make_trainer(tiny_model(), "rollout.temperature=0.4").step([group], 0)["logprob_gap"] == 0


def test_a_non_finite_gradient_skips_the_step_and_leaves_no_trace(tiny_model):
    groups = stale_groups(tiny_model())
    broken = make_group([1], [[5], [6]], [[math.nan], [-1.0]], [0, 1])
    trainer, untouched = make_trainer(tiny_model()), make_trainer(tiny_model())
    hook = trainer.policy.model.network.model.norm.weight.register_hook(lambda gradient: gradient * math.inf)
    assert trainer.step([*groups, broken], 1e-2)["skipped"] == 1
    hook.remove()
    assert [each.step(groups, 1e-2)["skipped"] for each in (trainer, untouched)] == [0, 0]
    torch.testing.assert_close(trainer.policy.weights(), untouched.policy.weights(), atol=0, rtol=0)


@pytest.mark.parametrize(("checkpointing", "passes"), [("false", 1), ("true", 2)])
def test_activation_checkpointing_computes_each_layer_again(tiny_model, checkpointing, passes):
    trainer, calls = make_trainer(tiny_model(), f"train.activation_checkpointing={checkpointing}"), []
    trainer.policy.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    backward(trainer, stale_groups(tiny_model()))
    assert len(calls) == passes


def test_micro_batches_keep_groups_whole_within_the_budget():
    shares = [share(10, [10, 10]), share(10, [40, 40, 40]), share(20, [25, 25]), share(5, [200])]
    batches = micro_batches(shares, 100, Scope.TOKEN)
    assert [[part.tokens for part in batch] for batch in batches] == [[205], [90], [70, 30], [50]]


def test_mini_batches_are_in_order_and_never_empty():
    assert [mini_batches([1, 2, 3, 4, 5], 2), mini_batches([1, 2], 4)] == [[[1, 2], [3, 4, 5]], [[1], [2]]]
