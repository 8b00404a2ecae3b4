"""The engine's memory of its sequences. The prefix tree says which slot holds what."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.engine.builtin.prefixes import Window
from tailrace.model.needs import CacheNeeds


@dataclass(frozen=True)
class Storage:
    """Both lists are in the order in which the model's layers ask for them."""

    device: torch.device
    keys: list[tuple[Tensor, bool]]
    """For each call of attention: [slots, 2, kv_heads, d], and whether it writes there or only reads another's."""
    states: list[Tensor]
    """For each convolution or recurrence: [states, ...]."""

    @classmethod
    def allocate(cls, needs: CacheNeeds, slots: Mapping[Window, int], states: int, device: torch.device) -> "Storage":
        stores = {
            number: torch.empty(slots[keys.window], 2, keys.heads, keys.size, dtype=keys.dtype, device=device)
            for number, keys in enumerate(needs.keys)
            if keys.owner == number
        }
        return cls(
            device,
            [(stores[keys.owner], keys.owner == number) for number, keys in enumerate(needs.keys)],
            [torch.empty(states, *state.shape, dtype=state.dtype, device=device) for state in needs.states],
        )
