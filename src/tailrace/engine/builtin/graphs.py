"""Decode steps as graphs that are recorded once for each size. All that differs between steps is in fixed tensors."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tailrace.device import runs_triton
from tailrace.engine.builtin.cache import Paged, key_runs
from tailrace.engine.builtin.prefixes import Node, Window
from tailrace.kernels.capture import Recorder
from tailrace.kernels.scores import Scores
from tailrace.model.network import hidden_states


class Graphs:
    """It is also the layout of the step that is being recorded."""

    @staticmethod
    def suit(model: PreTrainedModel) -> bool:
        """A mixture's kernels depend on which experts the tokens choose."""
        return runs_triton(model.device) and not any(hasattr(layer.mlp, "experts") for layer in model.model.layers)

    def __init__(
        self, model: PreTrainedModel, cache: list[Tensor], capacities: Mapping[Window, int], max_running: int
    ) -> None:
        self._model, self._cache, self._most = model, cache, max_running
        numbers = partial(torch.zeros, dtype=torch.long, device=model.device)
        self._tokens, self._positions = numbers(max_running), numbers(max_running)
        # For each window: the slots that the step writes, and what `Paged` takes.
        self._plans = {
            window: (numbers(max_running), numbers(max_running), numbers(capacity, 4), numbers(capacity))
            for window, capacity in capacities.items()
        }
        self._hidden = cache[0].new_empty(max_running, model.config.hidden_size)
        self._recorder, self._replays = Recorder(), dict[int, Callable[[], None]]()
        self.size = 0

    def hidden_states(self, sequences: list[Node]) -> Tensor:
        """Return those of each sequence's latest token, [sequences, hidden]. They last until the next call."""
        self.size = min(self._most, max(8, 1 << (len(sequences) - 1).bit_length()))
        # The spare rows repeat the last, and write the same.
        rows = np.minimum(np.arange(self.size), len(sequences) - 1)
        _fill(self._tokens, np.array([sequence.tokens[sequence.computed - 1] for sequence in sequences])[rows])
        _fill(self._positions, np.array([sequence.latest(1).start for sequence in sequences])[rows])
        for window, (written, leaves, runs, slots) in self._plans.items():
            own_leaves, own_runs, own_slots = key_runs(sequences, window)
            _fill(written, np.array([sequence.slots[window][-1] for sequence in sequences])[rows])
            _fill(leaves, own_leaves[rows])
            _fill(runs, own_runs)
            _fill(slots, own_slots)
        if self.size not in self._replays:
            self._replays[self.size] = self._recorder.record(self._compute)
        self._replays[self.size]()
        return self._hidden[: len(sequences)]

    def _compute(self) -> None:
        tokens, positions = self._tokens[: self.size], self._positions[: self.size]
        self._hidden[: self.size] = hidden_states(self._model, tokens, positions, self)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, scores: Scores) -> Tensor:
        store, (written, leaves, runs, slots) = self._cache[layer], self._plans[scores.window]
        store[written[: self.size]] = torch.stack([key, value], dim=1)
        return Paged(leaves[: self.size], runs, slots, self._positions).attend(query, store, scores)


def _fill(tensor: Tensor, values: np.ndarray) -> None:
    tensor[: len(values)] = torch.from_numpy(values)
