"""Routing replay and the router's auxiliary loss, against transformers with its routers overridden by hand."""

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import complete
from tailrace.engine.plain import PlainEngine
from tailrace.group import Prompt
from tailrace.rollout.trajectory import Trajectory, as_group
from tailrace.trainer.parts import Part
from tests import tiny
from tests.engine.engines import group
from tests.trainer.common import backward, make_trainer, make_tree

PROMPT = tiny.tokens(5)


def sampled(model, kind=Engine):
    model.watch_routers()
    trajectories = [Trajectory() for _ in range(3)]
    for trajectory, completion in zip(
        trajectories, complete(kind(model, kv_tokens=99), group(PROMPT, 3, 6)), strict=True
    ):
        trajectory.add_turn(completion)
    made = as_group(Prompt(0, PROMPT), PROMPT, trajectories)
    for response, reward in zip(made.responses, [1.0, 0.0, 0.5], strict=True):
        response.reward = reward
    return made


def routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


@pytest.mark.parametrize(
    ("family", "kind"),
    [("mixtral", Engine), ("deepseek_v3", Engine), ("gpt_oss", Engine), ("deepseek_v32", PlainEngine)],
)
def test_the_engine_records_the_experts_that_predicted_each_token(tiny_model, family, kind):
    made, reference, chosen = sampled(tiny.ours(tiny_model(family)), kind), tiny.reference(tiny_model(family)), []
    for router in routers(reference):
        router.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    for segment, recorded in zip(made.segments[1:], made.per_token["routed_experts"].split(6), strict=True):
        chosen.clear()
        reference(torch.tensor([PROMPT + segment.tokens.tolist()]))
        assert torch.equal(recorded.long().sort().values, torch.stack(chosen, 1)[4:-1].sort().values)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_trainer_uses_the_samplers_experts_with_its_own_weights_for_them(tiny_model, checkpointing):
    """The sampler has other weights altogether, so most of its choices are not the trainer's."""
    made, folder = sampled(tiny.ours(tiny_model("mixtral", 1))), tiny_model("mixtral")
    reference, forced, logprobs = tiny.reference(folder), {}, []

    def override(router, _, output):
        logits, _, experts = output
        experts = torch.cat([experts[:4], forced[router], experts[-1:]])
        weights = logits.softmax(1).gather(1, experts)
        return logits, weights / weights.sum(1, keepdim=True), experts

    for router in routers(reference):
        router.register_forward_hook(override)
    for segment, recorded in zip(made.segments[1:], made.per_token["routed_experts"].split(6), strict=True):
        forced = dict(zip(routers(reference), recorded.long().unbind(1), strict=True))
        logprobs.append(tiny.reference_logprobs(reference, PROMPT, segment.tokens.tolist()))
    (-(0.5 * logprobs[0] - 0.5 * logprobs[1]).sum() / 18).backward()

    words = [
        "algorithm.advantage=dr_grpo",
        "algorithm.correction=none",
        f"train.activation_checkpointing={checkpointing}",
    ]
    trainer = make_trainer(folder, *words, "algorithm.routing_replay=true")
    replayed = trainer.policy.measure([Part.whole(made)], ["old_logprobs"])["old_logprobs"]
    torch.testing.assert_close(replayed, torch.cat(logprobs), atol=1e-5, rtol=0)
    own = make_trainer(folder).policy.measure([Part.whole(made)], ["old_logprobs"])["old_logprobs"]
    assert (own - replayed).abs().max() > 0.05
    expected = {name: each.grad for name, each in reference.named_parameters()}
    torch.testing.assert_close(backward(trainer, [made])[1], expected, atol=1e-6, rtol=0)
    assert expected["model.layers.0.mlp.gate.weight"].norm() > 1e-3


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_auxiliary_loss_is_that_of_transformers_within_each_response(tiny_model, budget):
    """The rewards are equal, so it is the only loss."""
    made, reference = (
        make_tree([(5, None, None), (7, 0, 0), (3, 0, 1)], [1.0, 1.0]),
        tiny.reference(tiny_model("mixtral")),
    )
    expected = 0
    for segment in made.segments[1:]:
        ids = torch.cat([made.segments[0].tokens, segment.tokens])[None]
        layers = reference(ids, output_router_logits=True).router_logits
        losses = [load_balancing_loss_func((logits[4:-1],), 4, 2) for logits in layers]
        expected = expected + sum(losses) / len(losses) * len(segment.tokens) / 10
    (0.5 * expected).backward()
    trainer = make_trainer(
        tiny_model("mixtral"), "algorithm.router_loss_coef=0.5", f"train.micro_batch_tokens={budget}"
    )
    metrics, gradients = backward(trainer, [made])
    assert metrics["router/loss"] == pytest.approx(expected.item()) and metrics["loss"] == pytest.approx(
        expected.item() / 2
    )
    wanted = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in reference.named_parameters()}
    torch.testing.assert_close(gradients, wanted, atol=1e-6, rtol=0)
