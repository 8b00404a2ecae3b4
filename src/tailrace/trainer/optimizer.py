"""AdamW on float32 master weights, whatever precision the model computes in."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from tailrace.config.settings import TrainSettings
from tailrace.device import is_cpu, staging_buffer, synchronize
from tailrace.kernels.adamw import AdamW, adamw_
from tailrace.model.fast.compiled import sum_gradient_in
from tailrace.trainer.peers import ALONE, WHOLE, Peers, Shards

EPS = 1e-8
OFFLOAD_PIECE = 2**25  # elements of an offloaded parameter that are on the device at once


def learning_rate(settings: TrainSettings, step: int, last_step: int) -> float:
    """The rate of a step, counted from 1. It would reach its floor one step after the last."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = min(1.0, (step - 1 - settings.warmup_steps) / max(1, last_step - settings.warmup_steps))
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * factors[settings.lr_schedule])


class Optimizer:
    """An update of 1e-6 is far below bfloat16's resolution, so gradients are summed and applied in float32.

    With `offload_optimizer` the masters and AdamW's moments stay in host memory, and visit the device a piece at a
    time to be updated. A parameter that is float32 itself is its own master, so only its moments go.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        dtype: torch.dtype,
        settings: TrainSettings,
        lr_factors: Mapping[str, float] = {},
    ) -> None:
        """Leaves the parameters in `dtype`. Frozen ones get no master and no state."""
        self._settings, self._lr_factors = settings, lr_factors
        self._device = device = next(iter(parameters.values())).device
        self._parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self.masters: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            if name in self._parameters and dtype == torch.float32:
                self.masters[name] = parameter
            elif name in self._parameters:
                own = parameter.detach().float()
                self.masters[name] = self._empty(own).copy_(own) if settings.offload_optimizer else own
            parameter.data = parameter.data.to(dtype)
        sizes = [-(-parameter.numel() // 64) * 64 for parameter in self._parameters.values()]  # each stays aligned
        self.gradients = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        """All of them, end to end."""
        self._sums: dict[str, Tensor] = {}
        for (name, parameter), room in zip(self._parameters.items(), self.gradients.split(sizes), strict=True):
            total = self._sums[name] = room[: parameter.numel()].view(parameter.shape).data
            if self.masters[name].device == device:
                self.masters[name].grad = total
            sum_gradient_in(parameter, total)
            if self.masters[name] is not parameter:
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, total))
        self._moments = {
            name: _Moments(self.gradients.new_zeros(()), self._empty(master).zero_(), self._empty(master).zero_())
            for name, master in self.masters.items()
        }
        self._weight_norm: float | None = None  # after the last update, if that found it on the way

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        """The float32 sum in which a parameter's gradient accumulates, unless it is frozen."""
        return next((self._sums[name] for name, known in self._parameters.items() if known is parameter), None)

    def clear_gradients(self) -> None:
        self.gradients.zero_()
        for name, parameter in self._parameters.items():
            if parameter is not self.masters[name]:
                parameter.grad = None  # a backward pass that failed may have left it

    def step(self, lr: float, peers: Peers = ALONE, shards: Shards = WHOLE) -> float:
        """Apply and clear the gradients, and return their norm. If that is not finite, nothing is applied."""
        norm = nn.utils.get_total_norm(list(self._sums.values()))
        norm = shards.sum(norm.cpu().double().square()).sqrt().float()
        peers.all_reduce(norm, "max")  # its rounding depends on the thread count, and the peers must stay alike
        if not math.isfinite(norm):
            self.gradients.zero_()
            return float(norm)
        limit = self._settings.max_grad_norm
        clipping = float(limit / (norm + 1e-6)) if norm > limit else 1.0
        if is_cpu(self._device):  # where there is nowhere to offload to
            self._update_in_one_pass(lr, clipping)
            return float(norm)
        if clipping < 1:
            self.gradients *= clipping
        if self._settings.offload_optimizer:
            self._update_in_pieces(lr)
        else:
            self._update_in_place(lr)
        self.gradients.zero_()
        return float(norm)

    def weights_are_finite(self) -> bool:
        """Say so of the last update. It goes by their norm, so a weight whose square overflows counts as infinite."""
        if self._weight_norm is not None:
            return math.isfinite(self._weight_norm)
        on_device = self._parameters if self._settings.offload_optimizer else self.masters
        return math.isfinite(nn.utils.get_total_norm([weight.detach() for weight in on_device.values()]))

    def state(self) -> dict[str, Tensor]:
        """The weights and AdamW's state themselves. After writing to them, call `refresh_model`."""
        moments = {f"{name}/{key}": x for name, own in self._moments.items() for key, x in own._asdict().items()}
        return {name: master.detach() for name, master in self.masters.items()} | moments

    def refresh_model(self) -> None:
        """With new tensors, so that the publisher can keep the old ones and needs no copy of its own."""
        for name, parameter in self._parameters.items():
            if parameter is not self.masters[name]:
                parameter.data = self.masters[name].to(self._device, parameter.dtype)

    def _empty(self, like: Tensor) -> Tensor:
        """Return float32 memory of that shape, in the place where the optimiser keeps its state."""
        if self._settings.offload_optimizer:
            return staging_buffer(like.shape, torch.float32, self._device)
        return torch.empty(like.shape, dtype=torch.float32, device=self._device)

    def _update_in_one_pass(self, lr: float, clipping: float) -> None:
        """Clip, update, round and clear while each number is in the cache."""
        settings, norms = self._settings, []
        for name, parameter in self._parameters.items():
            master, (step, means, squares) = self.masters[name], self._moments[name]
            rounded = master if master is parameter else torch.empty_like(parameter)  # as in `refresh_model`
            step += 1
            own_lr = lr * self._lr_factors.get(name, 1.0)
            options = AdamW(own_lr, *settings.betas, EPS, settings.weight_decay, float(step), clipping)
            norms.append(adamw_(master, self._sums[name], means, squares, rounded, options))
            parameter.data = rounded.data
        self._weight_norm = math.hypot(*norms)

    def _update_in_place(self, lr: float) -> None:
        by_factor: dict[float, list[tuple[Tensor, ...]]] = {}
        for name, master in self.masters.items():
            tensors = master.detach(), self._sums[name], *self._moments[name]
            by_factor.setdefault(self._lr_factors.get(name, 1.0), []).append(tensors)
        for factor, rows in by_factor.items():
            self._adamw(rows, lr * factor)
        self.refresh_model()

    def _update_in_pieces(self, lr: float) -> None:
        for name, parameter in self._parameters.items():
            master, (step, *moments) = self.masters[name], self._moments[name]
            rounded = None if master is parameter else torch.empty_like(parameter)
            for start in range(0, master.numel(), OFFLOAD_PIECE):
                piece = slice(start, start + OFFLOAD_PIECE)
                kept = [tensor.detach().view(-1)[piece] for tensor in (master, *moments)]
                weights, *own = visiting = [tensor.to(self._device, non_blocking=True, copy=True) for tensor in kept]
                row = weights, self._sums[name].view(-1)[piece], step.clone(), *own
                self._adamw([row], lr * self._lr_factors.get(name, 1.0))
                for home, updated in zip(kept, visiting, strict=True):
                    home.copy_(updated, non_blocking=True)
                if rounded is not None:
                    rounded.view(-1)[piece] = weights
            step += 1
            if rounded is not None:
                parameter.data = rounded
        synchronize(self._device)  # or the host might read the state before it has arrived

    def _adamw(self, rows: list[tuple[Tensor, ...]], lr: float) -> None:
        """Each row has some weights, their gradient and their `_Moments`. All but the gradient are changed."""
        weights, gradients, steps, means, squares = map(list, zip(*rows, strict=True))
        (beta1, beta2), decay = self._settings.betas, self._settings.weight_decay
        options: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "lr": lr, "weight_decay": decay, "eps": EPS}
        adamw(weights, gradients, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **options)


class _Moments(NamedTuple):
    """AdamW's state for one parameter, under the names that torch and the checkpoints give it."""

    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    if parameter.grad is None:  # its layer has added it already
        return
    total += parameter.grad.float() if parameter.grad.is_sparse else parameter.grad
    parameter.grad = None
