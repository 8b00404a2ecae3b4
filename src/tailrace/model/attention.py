"""The attention that every transformers layer calls. What a token sees is decided by a layout, not by a mask."""

from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

from tailrace.kernels.scores import Scores

IMPLEMENTATION = "tailrace"


class Layout(Protocol):
    """How a flat row of tokens is made of sequences: packed groups in training, KV slots in rollout."""

    size: int
    """The number of real tokens."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, scores: Scores) -> Tensor:
        """query: [size, heads, d]; key, value: [size, kv_heads, d] -> [size, heads, d]."""


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,
    *,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    output: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query: [1, heads, T, d]; key, value: [1, kv_heads, T, d] -> [size, heads, d], and no attention weights.

    With `output`, [at least size, heads, d], the real tokens' rows are written into it, the rest are left alone, and
    that same tensor is returned. This is the one way out for every layout and window, so no path can forget it.
    """
    query, key, value = (x.squeeze(0).transpose(0, 1)[: layout.size] for x in (query, key, value))
    result = layout.attend(query, key, value, module.layer_idx, Scores(scaling, sliding_window))  # type: ignore[arg-type]
    if output is None:
        return result, None
    output[: layout.size] = result
    return output, None


AttentionInterface.register(IMPLEMENTATION, attention)
