"""Stand-ins for transformers' recurrent layers, whose state follows the layout's tree and not the order of the rows.

Each has the original's children and parameter names, and maps hidden states [1, T, hidden] to the same shape.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from tailrace.kernels import cpu
from tailrace.kernels.cpu_recurrence import gated_norm
from tailrace.model.fast.recompute import recomputable

_SILU = ("silu", "swish")


class RecurrentLayout(Protocol):
    """The functions of `kernels/recurrence.py`, with the pass's chains and the layer's states filled in."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool = False) -> Tensor: ...

    def recur(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor: ...


class _StandIn(nn.Module):
    def __init__(self, original: nn.Module) -> None:
        """Take over all that the original holds: its children, parameters, buffers and sizes."""
        super().__init__()
        for name, value in vars(original).items():
            if name != "forward":
                # torch's tables are copied, so that to swap a child here leaves the original as it was.
                vars(self)[name] = value.copy() if isinstance(value, dict | set) else value

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


def _convolve(layout: RecurrentLayout, x: Tensor, convolution: nn.Conv1d, activation: str = "linear") -> Tensor:
    silu = activation in _SILU
    out = layout.convolve(x, convolution.weight.squeeze(1), convolution.bias, silu=silu)
    return out if silu else ACT2FN[activation](out)


def _gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    """Return `norm(x, gate)` for a gated delta layer's norm, in one pass over memory where that is compiled."""
    if not cpu.supports(x.device) or getattr(norm, "activation", "silu") not in _SILU:
        return norm(x, gate)
    recipe = partial(gated_norm, x.detach(), gate.detach(), norm.weight.detach(), norm.variance_epsilon)
    return recomputable(gated_norm(x, gate, norm.weight, norm.variance_epsilon), recipe)


class ShortConvolution(_StandIn):
    """LFM2's convolution, which is gated before and after."""

    def forward(self, hidden_states: Tensor, *, layout: RecurrentLayout, **_: Any) -> Tensor:
        before, after, x = self.in_proj(hidden_states).squeeze(0).chunk(3, -1)
        return self.out_proj((after * _convolve(layout, before * x, self.conv))[None])


class GatedDelta(_StandIn):
    """Qwen3.5's gated delta layer."""

    def forward(self, hidden_states: Tensor, *, layout: RecurrentLayout, **_: Any) -> Tensor:
        qkv, gate, beta, step = self._project(hidden_states)
        qkv = _convolve(layout, qkv, self.conv1d, self.activation)
        query, key, value = qkv.split([self.key_dim, self.key_dim, self.value_dim], -1)
        query, key = (x.unflatten(1, (-1, self.head_k_dim)) for x in (query, key))
        log_decay = -self.A_log.float().exp() * F.softplus(step.float() + self.dt_bias)
        out = layout.recur(query, key, value.unflatten(1, (-1, self.head_v_dim)), log_decay, beta)
        return self._finish(out, gate.reshape(out.shape))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """[1, T, hidden] -> [T, C] to convolve, the output's gate, and beta and the time step, each [T, H]."""
        layers = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
        qkv, gate, beta, step = (layer(x).squeeze(0) for layer in layers)
        return qkv, gate, beta.sigmoid(), step

    def _finish(self, out: Tensor, gate: Tensor) -> Tensor:
        """Both [T, H, dv] -> [1, T, hidden]."""
        return self.out_proj(_gated_norm(self.norm, out, gate).view(1, len(out), -1))


class InterleavedGatedDelta(GatedDelta):
    """Qwen3-Next's, whose two projections keep together all that belongs to each key head."""

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        by_head = x.shape[1], self.num_k_heads, -1
        sizes = [self.head_k_dim] * 2 + [self.value_dim // self.num_k_heads] * 2
        *qkv, gate = self.in_proj_qkvz(x).view(by_head).split(sizes, -1)
        beta, step = self.in_proj_ba(x).view(by_head).chunk(2, -1)
        return torch.cat([part.flatten(1) for part in qkv], 1), gate, beta.sigmoid().flatten(1), step.flatten(1)


class OlmoGatedDelta(GatedDelta):
    """OLMo Hybrid's, which has a projection for each part, and may let beta reach 2."""

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        layers = self.q_proj, self.k_proj, self.v_proj, self.g_proj, self.b_proj, self.a_proj
        *qkv, gate, beta, step = (layer(x).squeeze(0) for layer in layers)
        return torch.cat(qkv, 1), gate, beta.sigmoid() * (2 if self.allow_neg_eigval else 1), step

    def _finish(self, out: Tensor, gate: Tensor) -> Tensor:
        return self.o_proj(_gated_norm(self.o_norm, out, gate).view(1, len(out), -1))


class Mamba2(_StandIn):
    """Mamba-2, in attention's words: its C is the query, its B the key, and its x times the time step the value."""

    def forward(self, hidden_states: Tensor, *, layout: RecurrentLayout, **_: Any) -> Tensor:
        inner, grouped = self.intermediate_size, self.n_groups * self.ssm_state_size
        gate, mixed, step = self._project(hidden_states).squeeze(0).split([inner, self.conv_dim, self.num_heads], -1)
        x, key, query = _convolve(layout, mixed, self.conv1d, self.activation).split([inner, grouped, grouped], -1)
        query, key = (each.float().unflatten(1, (self.n_groups, -1)) for each in (query, key))
        x = x.float().unflatten(1, (self.num_heads, -1))
        step = F.softplus(step.float() + self.dt_bias).clamp(*self.time_step_limit)
        out = layout.recur(query, key, x * step[..., None], -self.A_log.float().exp() * step, None)
        out = out.addcmul(x, self.D[:, None]).view(1, -1, inner)
        return self.out_proj(self._gated(out, gate[None]).to(hidden_states.dtype))

    def _project(self, x: Tensor) -> Tensor:
        return self.in_proj(x)

    def _gated(self, out: Tensor, gate: Tensor) -> Tensor:
        return self.norm(out, gate)


class FalconMamba2(Mamba2):
    """Falcon-H1's, which scales its projection and may have no norm."""

    def _project(self, x: Tensor) -> Tensor:
        return self.in_proj(x * self.ssm_in_multiplier) * self.mup_vector

    def _gated(self, out: Tensor, gate: Tensor) -> Tensor:
        return self.norm(out, gate) if self.mamba_rms_norm else out * F.silu(gate)


STAND_INS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "Lfm2ShortConv": ShortConvolution,
    "Lfm2MoeShortConv": ShortConvolution,
    "Lfm3ShortConv": ShortConvolution,
    "Qwen3_5GatedDeltaNet": GatedDelta,
    "Qwen3_5MoeGatedDeltaNet": GatedDelta,
    "Qwen4TextGatedDeltaNet": GatedDelta,
    "Qwen4MoeTextGatedDeltaNet": GatedDelta,
    "Qwen4ExpTextGatedDeltaNet": GatedDelta,
    "LaraMiniGatedDeltaNet": GatedDelta,
    "Qwen3NextGatedDeltaNet": InterleavedGatedDelta,
    "OlmoHybridGatedDeltaNet": OlmoGatedDelta,
    "GraniteMoeHybridMambaLayer": Mamba2,
    "BambaMixer": Mamba2,
    "NemotronHMamba2Mixer": Mamba2,
    "Mamba2Mixer": Mamba2,
    "Zamba2MambaMixer": Mamba2,
    "FalconH1Mixer": FalconMamba2,
}
"""By the name of the class in transformers, what makes its stand-in from one of its layers."""
