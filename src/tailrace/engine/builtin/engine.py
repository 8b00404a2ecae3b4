"""The built-in engine. Continuous batching: sequences join and leave between steps, and so do new weights."""

from collections.abc import Callable, Mapping
from itertools import accumulate, count
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor

from tailrace.engine.builtin.cache import CachedLayout, is_decoding
from tailrace.engine.builtin.fused import MOST_TOKENS, FusedLayers
from tailrace.engine.builtin.graphs import Graphs
from tailrace.engine.builtin.prefixes import Sequence, Window
from tailrace.engine.builtin.scheduler import Scheduler, Work, next_token_for, slots_needed
from tailrace.engine.builtin.storage import Storage
from tailrace.engine.interface import Completion, Progress, Request, sample_next
from tailrace.engine.memory import window_capacity
from tailrace.errors import InputError
from tailrace.group import Media
from tailrace.model.adapter import Model
from tailrace.model.needs import CacheNeeds
from tailrace.model.vision import image_token
from tailrace.model.weights import Change, prepare_swap


class Engine:
    """`RolloutEngine` says what its methods do. A step is: schedule, run the model, sample."""

    def __init__(
        self,
        model: Model,
        *,
        kv_tokens: int,
        max_running: int = 128,
        prefill_tokens: int = 1024,
        states: int | None = None,
    ) -> None:
        """A model with recurrent layers has room for `states` of them. By default that is all that it can use."""
        needs = CacheNeeds.of(model)
        states = (states or 2 * max_running) if needs.states else 0
        capacities = {
            keys.window: window_capacity(keys.window, kv_tokens, max_running, prefill_tokens) for keys in needs.keys
        }
        self._storage = Storage.allocate(needs, capacities, states, model.device)
        self._model = model
        model.network.requires_grad_(False)
        if model.encoder:
            model.encoder.remembers = True
        self._graphs = Graphs.of(model, self._storage, capacities, max_running)
        self._fused = FusedLayers.of(model, needs, self._storage, capacities)
        self.scheduler = Scheduler(capacities, max_running, prefill_tokens, states)
        self._marks: WeakKeyDictionary[Media, int] = WeakKeyDictionary()  # by which the tree tells images apart
        self._ids = count()
        self._sequences: dict[int, Sequence] = {}  # by id, until they are released
        self._unfinished: dict[Sequence, Progress] = {}
        self.version = 0
        self.sampled_tokens = 0
        self._max_running = max_running

    @property
    def model(self) -> Model:
        return self._model

    @property
    def records_steps(self) -> bool:
        return self._graphs is not None

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def add(self, request: Request) -> int:
        media = [image.media for image in request.images if image.media]
        ahead = max((int((each.reach - each.places).max()) for each in media), default=0)  # in a block's view
        for window, pool in self.scheduler.tree.pools.items():
            check_fit(window and window + ahead, pool.capacity, len(request.tokens), request.max_tokens)
        follows = None if request.follows is None else self._sequences[request.follows]
        id = next(self._ids)
        tokens = self._marked(request) if request.images else request.tokens
        sequence = self._sequences[id] = self.scheduler.add(tokens, follows, request.images)
        self._unfinished[sequence] = Progress(id, request)
        return id

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        if not (work := self.scheduler.schedule()):
            return []
        hidden, work = self._run_model(work)
        self.scheduler.slide(work)
        due = {node: next_token_for(node) for node, _ in work}
        rows, sequences = [], []
        for (node, _), end in zip(work, accumulate(size for _, size in work), strict=True):
            rows += [end - 1] * len(due[node])
            sequences += due[node]
        # Any number of sequences may share one prompt, and the memory plan has room for so many rows of logits.
        for start in range(0, len(rows), self._max_running):
            some = slice(start, start + self._max_running)
            self._sample(hidden, rows[some], sequences[some])
        for node, own in due.items():
            if own:
                self.scheduler.extend(node, {each: self._unfinished[each].completion.tokens[-1] for each in own})
        return [self._unfinished.pop(sequence).completion for sequence in sequences if sequence.finished]

    def release(self, id: int) -> None:
        self.scheduler.remove(self._sequences.pop(id))

    def abort(self, id: int) -> None:
        self._unfinished.pop(self._sequences[id], None)
        self.release(id)

    def prepare(self, version: int, changes: dict[str, Any]) -> Callable[[], None]:
        """Responses under way go on, over the keys and values that older weights computed."""
        swap_weights = prepare_swap(self._model.network, changes)

        def swap() -> None:
            swap_weights()
            self.version = version
            self.scheduler.outdate()
            if self._model.encoder:
                self._model.encoder.outdate()

        return swap

    def load(self, version: int, weights: Mapping[str, Change]) -> None:
        self.prepare(version, dict(weights))()

    def _marked(self, request: Request) -> list[int]:
        """Return the tokens as the prefix tree has them. An image token's number is made of its image and its reach.

        The features count as well as the file, since a tower that is trained changes them.
        """
        marked, token = list(request.tokens), image_token(self._model.network)
        for image in request.images:
            media = image.media
            assert media is not None, "the engine is given images that are encoded"
            if media not in self._marks:
                features = media.features.cpu().contiguous().view(torch.uint8).numpy().data
                self._marks[media] = xxhash.xxh3_64_intdigest(features, xxhash.xxh3_64_intdigest(image.file))
            mark = self._marks[media] + image.start
            for place, reach in zip((image.start + media.places).tolist(), media.reach.tolist(), strict=True):
                if marked[place] != token:
                    raise ValueError(f"a request has an image where its token {place} is no image token")
                marked[place] = -1 - (mark + reach) % 2**63
        return marked

    def _run_model(self, work: Work) -> tuple[Tensor, Work]:
        """Return the last hidden states, [tokens, hidden], and the work in the order of their rows."""
        if self._graphs and all(is_decoding(node, size) and not node.images for node, size in work):
            return self._graphs.hidden_states([node for node, _ in work]), work
        if self._model.routing:
            self._model.routing.begin()
        layout = CachedLayout(work, self._storage)
        if self._fused and len(layout.tokens) <= MOST_TOKENS:
            return self._fused.hidden_states(layout), layout.work
        return self._model.hidden_states(layout), layout.work

    def _sample(self, hidden: Tensor, rows: list[int], sequences: list[Sequence]) -> None:
        """Draw each sequence's next token from its row of `hidden`, and mark those that this finishes."""
        progresses = [self._unfinished[sequence] for sequence in sequences]
        experts = self._model.routing.experts(rows) if self._model.routing else None
        ended = sample_next(progresses, self._logits(hidden, rows), experts, self.version)
        self.sampled_tokens += len(sequences)
        for sequence, done in zip(sequences, ended, strict=True):
            sequence.finished = done

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        """Return [rows, vocabulary]. A row that several sequences share goes through the head once."""
        places = {row: place for place, row in enumerate(dict.fromkeys(rows))}
        logits = self._model.logits(hidden[list(places)])
        return logits if len(places) == len(rows) else logits[[places[row] for row in rows]]


def check_fit(window: Window, capacity: int, prompt_tokens: int, response_tokens: int) -> None:
    if (needed := slots_needed(window, prompt_tokens, response_tokens)) > capacity:
        raise InputError(
            f"a prompt of {prompt_tokens} tokens with a response of {response_tokens} needs {needed} tokens of KV "
            f"memory, and the pool holds {capacity}: raise rollout.kv_tokens, or lower data.max_prompt_tokens or "
            "rollout.max_response_tokens"
        )
