"""The built-in engine. Continuous batching: sequences join and leave between steps, and so do new weights."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tailrace.engine.builtin.cache import CachedLayout, is_decoding
from tailrace.engine.builtin.graphs import Graphs
from tailrace.engine.builtin.prefixes import Sequence, Window
from tailrace.engine.builtin.scheduler import HEADROOM, Scheduler, Work, next_token_for, slots_needed
from tailrace.engine.interface import Completion, Progress, Request
from tailrace.engine.sampler import draws, sample_each
from tailrace.errors import Diverged, InputError
from tailrace.model.network import hidden_states, layer_windows
from tailrace.model.weights import Change, prepare_swap


class Engine:
    """`RolloutEngine` says what its methods do. A step is: schedule, run the model, sample."""

    def __init__(
        self, model: PreTrainedModel, *, kv_tokens: int, max_running: int = 128, prefill_tokens: int = 1024
    ) -> None:
        windows = layer_windows(model)
        # In a windowed layer a node holds one window at most, and a tree has fewer branch points than leaves.
        capacities = {
            window: min(kv_tokens, (2 * window + HEADROOM) * max_running + prefill_tokens) if window else kv_tokens
            for window in windows
        }
        kv_heads, head_dim = model.config.num_key_value_heads, model.model.layers[0].self_attn.head_dim
        like = model.model.embed_tokens.weight
        self._cache = [like.new_empty(capacities[window], 2, kv_heads, head_dim) for window in windows]
        self._model = model.requires_grad_(False)
        self._graphs = Graphs(model, self._cache, capacities, max_running) if Graphs.suit(model) else None
        self.scheduler = Scheduler(capacities, max_running, prefill_tokens)
        self._ids = count()
        self._sequences: dict[int, Sequence] = {}  # by id, until they are released
        self._unfinished: dict[Sequence, tuple[Progress, Iterator[float]]] = {}  # each with its random draws
        self.version = 0
        self.sampled_tokens = 0
        self._max_running = max_running

    @property
    def model(self) -> PreTrainedModel:
        return self._model

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def add(self, request: Request) -> int:
        for window, pool in self.scheduler.tree.pools.items():
            check_fit(window, pool.capacity, len(request.tokens), request.max_tokens)
        follows = None if request.follows is None else self._sequences[request.follows]
        id = next(self._ids)
        sequence = self._sequences[id] = self.scheduler.add(request.tokens, follows)
        self._unfinished[sequence] = Progress(id, request), draws(request.seed, request.drawn)
        return id

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        if not (work := self.scheduler.schedule()):
            return []
        hidden, work = self._run_model(work)
        self.scheduler.slide(work)
        rows, sequences = [], []
        for (node, _), end in zip(work, accumulate(size for _, size in work), strict=True):
            for sequence in next_token_for(node):
                rows.append(end - 1)
                sequences.append(sequence)
        # Any number of sequences may share one prompt, and the memory plan has room for so many rows of logits.
        finished = []
        for start in range(0, len(rows), self._max_running):
            some = slice(start, start + self._max_running)
            finished += self._sample(hidden[rows[some]], sequences[some])
        return finished

    def release(self, id: int) -> None:
        self.scheduler.remove(self._sequences.pop(id))

    def abort(self, id: int) -> None:
        self._unfinished.pop(self._sequences[id], None)
        self.release(id)

    def prepare(self, version: int, changes: dict[str, Any]) -> Callable[[], None]:
        """Responses under way go on, over the keys and values that older weights computed."""
        swap_weights = prepare_swap(self._model, changes)

        def swap() -> None:
            swap_weights()
            self.version = version
            self.scheduler.outdate()

        return swap

    def load(self, version: int, weights: Mapping[str, Change]) -> None:
        self.prepare(version, dict(weights))()

    def _run_model(self, work: Work) -> tuple[Tensor, Work]:
        """Return the last hidden states, [tokens, hidden], and the work in the order of their rows."""
        if self._graphs and all(is_decoding(*each) for each in work):
            return self._graphs.hidden_states([node for node, _ in work]), work
        layout = CachedLayout(work, self._cache)
        return hidden_states(self._model, layout.tokens, layout.positions, layout), layout.work

    def _sample(self, hidden: Tensor, sequences: list[Sequence]) -> list[Completion]:
        """Extend each sequence by a token from its row of `hidden`, and return those that this finishes."""
        states = [self._unfinished[sequence] for sequence in sequences]
        uniforms = torch.tensor([next(own_draws) for _, own_draws in states], device=hidden.device)
        samplings = [progress.request.sampling for progress, _ in states]
        tokens, logprobs = sample_each(self._model.lm_head(hidden), uniforms, samplings)
        if logprobs.isnan().any():
            raise Diverged(f"the weights of version {self.version} give NaN logits")
        self.sampled_tokens += len(sequences)
        finished = []
        for sequence, (progress, _), token, logprob in zip(
            sequences, states, tokens.tolist(), logprobs.tolist(), strict=True
        ):
            sequence.tokens.append(token)
            sequence.under_way = True
            if progress.append(token, logprob, self.version):
                sequence.finished = True
                del self._unfinished[sequence]
                finished.append(progress.completion)
        return finished


def check_fit(window: Window, capacity: int, prompt_tokens: int, response_tokens: int) -> None:
    if (needed := slots_needed(window, prompt_tokens, response_tokens)) > capacity:
        raise InputError(
            f"a prompt of {prompt_tokens} tokens with an answer of {response_tokens} needs {needed} tokens of KV "
            f"memory, and the pool holds {capacity}: raise rollout.kv_tokens, or lower data.max_prompt_tokens or "
            "rollout.max_response_tokens"
        )
