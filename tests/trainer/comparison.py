"""A step of the trainer against the plain loop, in the loss and the gradient of every update."""

import pytest
import torch

from tailrace.config import load_settings
from tailrace.run.stages import roles
from tailrace.trainer.frozen import FrozenModel
from tests import tiny
from tests.comm.common import found, together
from tests.trainer import plain
from tests.trainer.common import make_trainer


def annotated(groups, settings, reference, teacher):
    """With what the reference and teacher workers would add."""
    for group in groups:
        if settings.has_reference:
            (group.per_token["reference"],) = FrozenModel(tiny.ours(reference), settings, 64).score(group)
        if settings.distill.teacher:
            top_k = settings.distill.top_k * settings.distill.uses_top_k
            scores = FrozenModel(tiny.ours(teacher), settings, 64).score(group, top_k)
            group.per_token |= dict(zip(roles(settings)["teacher"].adds, scores, strict=True))
    return groups


def by_plain_descent(trainer, gradients):
    """Adam would magnify rounding, so both sides take steps of plain gradient descent."""
    optimizer = trainer.policy.optimizer

    def step(*_):
        gradients.append({name: master.grad.clone() for name, master in optimizer.masters.items()})
        for master in optimizer.masters.values():
            master.data -= 0.05 * master.grad
        optimizer.gradients.zero_()
        return 0.0

    optimizer.step = step


def assert_equals_the_plain_loop(tiny_model, family, address, words, groups, budget=20, tolerance=2e-5):
    """On one rank with room for everything, and on two with `budget`. `tolerance` is of the largest gradient."""
    settings, (folder, reference, teacher) = load_settings(*words), (tiny_model(family, seed) for seed in range(3))
    groups = annotated(groups, settings, reference, teacher)
    model, expected, losses = tiny.reference(folder), [], []
    head = torch.nn.Linear(32, 1) if settings.has_value_head else None
    parameters = dict(model.named_parameters()) | dict(head.named_parameters("value_head") if head else ())

    trainers = [make_trainer(folder, *words, f"train.micro_batch_tokens={tokens}") for tokens in (1000, budget, budget)]
    gradients = [[] for _ in trainers]
    for trainer, own in zip(trainers, gradients, strict=True):
        by_plain_descent(trainer, own)
        for name, master in trainer.policy.optimizer.masters.items():
            master.data.copy_(parameters[name])  # a value head that is not all zeros
    results = [trainers[0].step(groups, 0)]
    results += together(lambda t, peers: t.step(groups, 0, peers), trainers[1:], found(address, 2))

    others = [tiny.reference(reference), tiny.reference(teacher) if settings.distill.teacher else None]
    for loss in plain.Plain(settings, model, *others, head).losses(groups):
        losses.append(loss.item())
        expected.append(dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True)))
        for name, parameter in parameters.items():
            parameter.data -= 0.05 * expected[-1][name]
    scale = max(gradient.abs().max().item() for gradient in expected[0].values())
    assert scale > 1e-3
    for metrics, own in zip(results, gradients, strict=True):
        assert metrics["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5, abs=1e-6)
        torch.testing.assert_close(own, expected, atol=tolerance * scale, rtol=0)
