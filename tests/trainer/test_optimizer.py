import pytest
import torch

from tailrace.config.settings import TrainSettings
from tailrace.trainer.optimizer import Optimizer, learning_rate


def one_weight(dtype):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    return model, Optimizer(dict(model.named_parameters()), dtype, TrainSettings())


def test_small_updates_are_not_rounded_away():
    model, optimizer = one_weight(torch.bfloat16)
    for _ in range(100):
        model(torch.ones(1, dtype=torch.bfloat16)).backward()
        optimizer.step(1e-6)
    assert optimizer.masters["weight"].item() == pytest.approx(0.9999, abs=5e-6)
    assert (model.weight.dtype, model.weight.item()) == (torch.bfloat16, 1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1e-3] * 4),
        ({"lr_schedule": "linear"}, [1e-3, 7.5e-4, 5e-4, 2.5e-4]),
        ({"lr_schedule": "cosine"}, [1e-3, 8.5355e-4, 5e-4, 1.4645e-4]),
        ({"lr_schedule": "linear", "min_lr_ratio": 0.2}, [1e-3, 8e-4, 6e-4, 4e-4]),
        ({"lr_schedule": "linear", "warmup_steps": 2}, [5e-4, 1e-3, 1e-3, 5e-4]),
    ],
)
def test_schedules(settings, expected):
    found = [learning_rate(TrainSettings(lr=1e-3, **settings), step, 4) for step in range(1, 5)]
    assert found == pytest.approx(expected, rel=1e-4)
