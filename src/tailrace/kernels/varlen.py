"""Attention over packed trees on a GPU, in one call of FlashAttention for sequences of varying length."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.scores import Scores


def supports(query: Tensor, scores: Scores) -> bool:
    if scores.cap is not None:  # torch's call of FlashAttention has no argument for it
        return False
    if not (query.is_cuda and query.dtype == torch.bfloat16 and torch.__version__ >= "2.13"):  # for shared KV heads
        return False
    return not torch.version.hip and _has_flash(query.device) and query.shape[2] in (64, 96, 128)


def _has_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


class Sequences:
    """Each run of the row is a sequence, whose keys are its ancestors' and then its own.

    The kernel lines up a sequence's last query with its last key, so the ancestors need no queries there.
    """

    def __init__(
        self,
        queries: Sequence[int],
        keys: list[Tensor],
        window: int | None,
        device: torch.device,
        gather: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """For each run in the row's order, `queries` has its length and `keys` the rows that it may see."""
        self._gather = gather
        self._rows = torch.cat(keys).to(device)
        lengths = queries, [len(rows) for rows in keys]
        self._ends = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in lengths]
        self._longest, self._back = [max(each) for each in lengths], -1 if window is None else window - 1

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """query: [T, heads, d]; key, value: [T, kv_heads, d] -> [T, heads, d]."""
        assert scores.cap is None
        if scores.sinks is None:
            result: Tensor = self._flash(query, key, value, scores.scale)
            return result
        from torch.nn.attention.varlen import AuxRequest

        out, log_mass = self._flash(query, key, value, scores.scale, return_aux=AuxRequest(lse=True))
        log_mass = log_mass.detach().T
        if query.requires_grad or key.requires_grad:
            # The kernel passes no gradient through log(sum(exp(scores))). That gradient is the scores' own, averaged by
            # fixed weights, so the query's product with its mean key has the same one.
            mean_key = self._flash(query.detach(), key.detach(), key, scores.scale)
            mean_score = (query * mean_key).sum(-1, dtype=torch.float32) * scores.scale
            log_mass = log_mass + (mean_score - mean_score.detach())
        kept = torch.sigmoid(log_mass - scores.sinks.float())  # the share of the softmax that the sink leaves
        return torch.mul(out, kept[..., None]).to(out.dtype)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **options: Any) -> Any:
        from torch.nn.attention.varlen import varlen_attn

        tensors = query.contiguous(), self._gather(key, self._rows), self._gather(value, self._rows)
        (query_ends, key_ends), (queries, keys) = self._ends, self._longest
        options |= {"scale": scale, "window_size": (self._back, 0), "enable_gqa": True}
        return varlen_attn(*tensors, query_ends, key_ends, queries, keys, **options)
