"""The built-in engine. Continuous batching: groups join and leave between steps, and so do new weights."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tailrace.engine.builtin.cache import CachedLayout, is_decoding
from tailrace.engine.builtin.graphs import Graphs
from tailrace.engine.builtin.scheduler import HEADROOM, Scheduler, Sequence, Window, Work, slots_needed
from tailrace.engine.interface import Request, Response
from tailrace.engine.sampler import Sampling, draws, sample
from tailrace.errors import Diverged, InputError
from tailrace.model.network import hidden_states, layer_windows
from tailrace.model.weights import Change, prepare_swap

__all__ = ["Engine", "Request", "check_fit"]


@dataclass
class _Group:
    request: Request
    prompt: Sequence
    responses: list[Response]
    sequences: list[Sequence]
    unfinished: dict[Sequence, tuple[Response, Iterator[float]]]

    def pause(self, sequence: Sequence, paused: bool) -> None:
        sequence.paused = paused
        self.prompt.paused = bool(self.unfinished) and all(other.paused for other in self.unfinished)


class Engine:
    def __init__(
        self,
        model: PreTrainedModel,
        stop_tokens: Collection[int],
        sampling: Sampling,
        *,
        kv_tokens: int,
        max_running: int = 128,
        prefill_tokens: int = 1024,
    ) -> None:
        windows = layer_windows(model)
        # In a windowed layer a prompt and a response each hold one window at most, however long they are.
        capacities = {
            window: min(kv_tokens, (2 * window + HEADROOM) * max_running + prefill_tokens) if window else kv_tokens
            for window in windows
        }
        kv_heads, head_dim = model.config.num_key_value_heads, model.model.layers[0].self_attn.head_dim
        like = model.model.embed_tokens.weight
        self._cache = [like.new_empty(capacities[window], 2, kv_heads, head_dim) for window in windows]
        self._model = model.requires_grad_(False)
        self._graphs = Graphs(model, self._cache, capacities, max_running) if Graphs.suit(model) else None
        self._stop_tokens, self._sampling = stop_tokens, sampling
        self._groups: dict[Sequence, _Group] = {}  # by prompt
        self.scheduler = Scheduler(capacities, max_running, prefill_tokens)
        self.turns: deque[tuple[Request, int, Response]] = deque()
        self._requests: dict[int, _Group] = {}
        self.version = 0
        self.sampled_tokens = 0

    @property
    def model(self) -> PreTrainedModel:
        return self._model

    @property
    def groups(self) -> int:
        return len(self._groups)

    @property
    def busy(self) -> bool:
        return any(not prompt.paused for prompt in self._groups)

    def add(self, request: Request) -> None:
        for window, pool in self.scheduler.pools.items():
            check_fit(window, pool.capacity, len(request.prompt), request.max_tokens)
        prompt, responses = Sequence(request.prompt), request.new_responses()
        unfinished = {
            Sequence(response.tokens, prompt): (response, draws(request.seed_of(index)))
            for index, response in enumerate(responses)
        }
        group = _Group(request, prompt, responses, list(unfinished), unfinished)
        self._groups[prompt] = self._requests[request.id] = group
        self.scheduler.sequences += [prompt, *unfinished]

    def reply(self, request_id: int, index: int, tokens: list[int] | None) -> None:
        group = self._requests[request_id]
        response, sequence = group.responses[index], group.sequences[index]
        if response.goes_on_after(tokens, group.request.max_tokens):
            group.pause(sequence, False)
        else:
            self._end(group, sequence)

    def prepare(self, version: int, changes: dict[str, Any]) -> Callable[[], None]:
        """Responses under way go on, over the keys and values that older weights computed."""
        swap_weights = prepare_swap(self._model, changes)

        def swap() -> None:
            swap_weights()
            self.version = version
            for prompt in self._groups:
                if prompt.pending:  # half prefilled: start again, so that a group never begins on older weights
                    self.scheduler.evict(prompt)

        return swap

    def load(self, version: int, weights: Mapping[str, Change]) -> None:
        self.prepare(version, dict(weights))()

    @torch.inference_mode()
    def step(self) -> list[tuple[Request, list[Response]]]:
        finished = self._take_finished()  # by a reply
        if work := self.scheduler.schedule():
            self._compute(work)
        return finished + self._take_finished()

    def _compute(self, work: Work) -> None:
        if self._graphs and all(is_decoding(*each) for each in work):
            hidden = self._graphs.hidden_states([response for response, _ in work])
        else:
            layout = CachedLayout(work, self._cache)
            hidden, work = hidden_states(self._model, layout.tokens, layout.positions, layout), layout.work
        self.scheduler.slide(work)
        ends = accumulate(count for _, count in work)
        due = [
            (end - 1, group, response)
            for (sequence, _), end in zip(work, ends, strict=True)
            for group, response in self._next_token_for(sequence)
        ]
        if due:
            self._extend(hidden, due)

    def _take_finished(self) -> list[tuple[Request, list[Response]]]:
        finished = [group for group in self._groups.values() if not group.unfinished]
        for group in finished:
            self.scheduler.remove(group.prompt)
            del self._groups[group.prompt], self._requests[group.request.id]
        return [(group.request, group.responses) for group in finished]

    def _next_token_for(self, sequence: Sequence) -> list[tuple[_Group, Sequence]]:
        """The responses whose next token the sequence's last hidden state predicts: itself, or all that have none."""
        group = self._groups[sequence.prefix or sequence]
        if sequence.pending:
            return []
        if sequence.prefix:
            return [(group, sequence)]
        return [(group, response) for response in group.unfinished if not response.tokens]

    def _extend(self, hidden: Tensor, due: list[tuple[int, _Group, Sequence]]) -> None:
        logits = self._model.lm_head(hidden[[row for row, _, _ in due]])
        uniforms = [next(group.unfinished[sequence][1]) for _, group, sequence in due]
        tokens, logprobs = sample(logits, torch.tensor(uniforms, device=logits.device), self._sampling)
        if logprobs.isnan().any():
            raise Diverged(f"the weights of version {self.version} give NaN logits")
        self.sampled_tokens += len(due)
        for (_, group, sequence), token, logprob in zip(due, tokens.tolist(), logprobs.tolist(), strict=True):
            response, _ = group.unfinished[sequence]
            response.write(token, logprob, self.version, self._stop_tokens)
            if response.stopped and group.request.multi_turn:
                group.pause(sequence, True)
                self.turns.append((group.request, group.sequences.index(sequence), response))
            elif response.stopped or len(response.tokens) == group.request.max_tokens:
                self._end(group, sequence)

    def _end(self, group: _Group, sequence: Sequence) -> None:
        del group.unfinished[sequence]
        self.scheduler.remove(sequence)
        group.pause(sequence, False)


def check_fit(window: Window, capacity: int, prompt_tokens: int, response_tokens: int) -> None:
    if (needed := slots_needed(window, prompt_tokens, response_tokens)) > capacity:
        raise InputError(
            f"a prompt of {prompt_tokens} tokens with an answer of {response_tokens} needs {needed} tokens of KV "
            f"memory, and the pool holds {capacity}: raise rollout.kv_tokens, or lower data.max_prompt_tokens or "
            "rollout.max_response_tokens"
        )
