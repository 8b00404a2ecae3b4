import pytest
import torch

from tailrace.config.settings import TrainSettings
from tailrace.kernels import build
from tailrace.trainer.optimizer import Optimizer, learning_rate
from tests.trainer.common import make_trainer, stale_groups


@pytest.fixture(params=["compiled", "numpy", "accelerator"])
def kernels(request, monkeypatch):
    """The CPU's two ways to update, and an accelerator's way on the CPU."""
    if request.param == "numpy":
        monkeypatch.setattr(build, "library", lambda: None)
    elif request.param == "accelerator":
        monkeypatch.setattr("tailrace.trainer.optimizer.is_cpu", lambda _: False)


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


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_is_torchs_adamw_whether_or_not_it_is_offloaded(kernels, monkeypatch, dtype, offload):
    monkeypatch.setattr("tailrace.trainer.optimizer.OFFLOAD_PIECE", 128)
    torch.manual_seed(0)
    ours = {"a": torch.nn.Parameter(torch.randn(30, 10)), "b": torch.nn.Parameter(torch.randn(7))}
    theirs = {name: torch.nn.Parameter(parameter.detach().clone()) for name, parameter in ours.items()}
    settings = TrainSettings(weight_decay=0.1, betas=(0.8, 0.9), max_grad_norm=9.0, offload_optimizer=offload)
    optimizer = Optimizer(ours, dtype, settings, {"b": 4.0})
    sets = [{"params": [theirs["a"]], "lr": 0.01}, {"params": [theirs["b"]], "lr": 0.04}]
    reference = torch.optim.AdamW(sets, betas=(0.8, 0.9), weight_decay=0.1)
    for spread in (1.0, 0.1, 3.0):  # the second gradient is too short to be clipped
        for name, parameter in theirs.items():
            parameter.grad = optimizer.gradient_of(ours[name]).normal_(0, spread).clone()
        assert optimizer.step(0.01) == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs.values(), 9.0).item())
        reference.step()
        assert not optimizer.gradients.any()
    expected = theirs | {f"{name}/{key}": x for name in theirs for key, x in reference.state[theirs[name]].items()}
    torch.testing.assert_close(optimizer.state(), expected)
    assert all(torch.equal(ours[name], optimizer.masters[name].to(dtype)) for name in ours)


@pytest.mark.parametrize(("lr", "finite"), [(1.0, True), (1e30, False)])
def test_it_tells_when_an_update_makes_the_weights_overflow(kernels, lr, finite):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = Optimizer({"weight": weight}, torch.bfloat16, TrainSettings())
    optimizer.gradient_of(weight).fill_(1)
    optimizer.step(lr)
    assert optimizer.weights_are_finite() == finite


def test_offloading_leaves_only_the_weights_and_their_gradients_on_the_device():
    """The meta device stands in for an accelerator, so the masters' values cannot be copied from it."""
    parameters = {"a": torch.nn.Parameter(torch.empty(64, device="meta"))}
    optimizer = Optimizer(parameters, torch.float32, TrainSettings(offload_optimizer=True))
    assert {name for name, tensor in optimizer.state().items() if tensor.is_cpu} == {"a/exp_avg", "a/exp_avg_sq"}
    assert optimizer.gradients.is_meta


@pytest.mark.parametrize("words", [[], ["lora=3"], ["algorithm=ppo"]])
@pytest.mark.parametrize("first", [False, True])
def test_a_run_resumes_exactly_with_offloading_switched(kernels, tiny_model, tmp_path, words, first):
    folder, groups = tiny_model(), stale_groups(tiny_model())
    going, resumed = (
        make_trainer(folder, *words, f"train.offload_optimizer={offload}", dtype=torch.bfloat16)
        for offload in (first, not first)
    )
    going.step(groups, 1e-3)
    going.policy.save(tmp_path)
    resumed.policy.load(tmp_path)
    assert going.step(groups, 1e-3) == resumed.step(groups, 1e-3)
    torch.testing.assert_close(resumed.policy.optimizer.state(), going.policy.optimizer.state(), atol=0, rtol=0)
    torch.testing.assert_close(resumed.policy.weights(), going.policy.weights(), atol=0, rtol=0)
