"""Attention over packed trees on a GPU, in one call of FlashAttention for sequences of varying length."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tailrace.kernels.scores import Scores


def supports(query: Tensor, scores: Scores) -> bool:
    if scores.cap is not None or scores.sinks is not None:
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
        from torch.nn.attention.varlen import varlen_attn

        tensors = query.contiguous(), self._gather(key, self._rows), self._gather(value, self._rows)
        (query_ends, key_ends), (queries, keys) = self._ends, self._longest
        result = varlen_attn(
            *tensors,
            query_ends,
            key_ends,
            queries,
            keys,
            scale=scores.scale,
            window_size=(self._back, 0),
            enable_gqa=True,
        )
        assert isinstance(result, Tensor)
        return result
