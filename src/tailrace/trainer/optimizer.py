"""AdamW on float32 master weights, whatever precision the model computes in."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from tailrace.config.settings import TrainSettings
from tailrace.model.fast.compiled import sum_gradient_in
from tailrace.trainer.peers import ALONE, WHOLE, Peers, Shards


def learning_rate(settings: TrainSettings, step: int, last_step: int) -> float:
    """The rate of a step, counted from 1. It would reach its floor one step after the last."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = min(1.0, (step - 1 - settings.warmup_steps) / max(1, last_step - settings.warmup_steps))
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * factors[settings.lr_schedule])


class Optimizer:
    """An update of 1e-6 is far below bfloat16's resolution, so gradients are summed and applied in float32."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        dtype: torch.dtype,
        settings: TrainSettings,
        lr_factors: Mapping[str, float] = {},
    ) -> None:
        """Leaves the parameters in `dtype`. Frozen ones get no master and no state."""
        self._parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self.masters: dict[str, Tensor] = {}
        sizes = [-(-parameter.numel() // 64) * 64 for parameter in self._parameters.values()]  # each stays aligned
        self.gradients = next(iter(parameters.values())).new_zeros(sum(sizes), dtype=torch.float32)
        """All of them, end to end."""
        for (name, parameter), room in zip(self._parameters.items(), self.gradients.split(sizes), strict=True):
            master = self.masters[name] = parameter if dtype == torch.float32 else parameter.detach().float()
            master.grad = room[: master.numel()].view_as(master).data
            sum_gradient_in(parameter, master.grad)
            if master is not parameter:
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master.grad))
        for parameter in parameters.values():
            parameter.data = parameter.data.to(dtype)
        by_factor: dict[float, list[Tensor]] = {}
        for name, master in self.masters.items():
            by_factor.setdefault(lr_factors.get(name, 1.0), []).append(master)
        sets = [{"params": masters, "lr_factor": factor} for factor, masters in by_factor.items()]
        self._adam = torch.optim.AdamW(sets, betas=settings.betas, weight_decay=settings.weight_decay, fused=True)
        self._max_grad_norm = settings.max_grad_norm

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        """The float32 sum in which a parameter's gradient accumulates, unless it is frozen."""
        return next((self.masters[name].grad for name, known in self._parameters.items() if known is parameter), None)

    def step(self, lr: float, peers: Peers = ALONE, shards: Shards = WHOLE) -> float:
        """Apply and clear the gradients, and return their norm. If that is not finite, nothing is applied."""
        norm = nn.utils.get_total_norm([master.grad for master in self.masters.values() if master.grad is not None])
        norm = shards.sum(norm.cpu().double().square()).sqrt().float()
        peers.all_reduce(norm, "max")  # its rounding depends on the thread count, and the peers must stay alike
        if math.isfinite(norm):
            if norm > self._max_grad_norm:
                self.gradients *= float(self._max_grad_norm / (norm + 1e-6))
            for same in self._adam.param_groups:
                same["lr"] = lr * same["lr_factor"]
            self._adam.step()
            self.refresh_model()
        self.gradients.zero_()
        return float(norm)

    def weights_are_finite(self) -> bool:
        """It goes by their norm, so a weight whose square overflows counts as infinite."""
        return math.isfinite(nn.utils.get_total_norm([master.detach() for master in self.masters.values()]))

    def state(self) -> dict[str, Tensor]:
        """The weights and AdamW's state themselves. After writing to them, call `refresh_model`."""
        for master in self.masters.values():
            if not (state := self._adam.state[master]):  # AdamW would make these at its first step
                state.update(step=master.new_zeros(()), exp_avg=master.new_zeros(master.shape))
                state.update(exp_avg_sq=master.new_zeros(master.shape))
        states = {name: self._adam.state[master] for name, master in self.masters.items()}
        moments = {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}
        return {name: master.detach() for name, master in self.masters.items()} | moments

    def refresh_model(self) -> None:
        """With new tensors, so that the publisher can keep the old ones and needs no copy of its own."""
        for name, parameter in self._parameters.items():
            if parameter is not self.masters[name]:
                parameter.data = self.masters[name].to(parameter.dtype)


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    if parameter.grad is None:  # its layer has added it already
        return
    total += parameter.grad.float() if parameter.grad.is_sparse else parameter.grad
    parameter.grad = None
