"""What the rollout and validation workers share: prompts in and finished groups out, in one turn or several."""

import gc
from collections.abc import Callable
from itertools import count
from typing import Generic, TypeVar

from tailrace.config.settings import EvalSettings, RolloutSettings
from tailrace.data.decoder import Decoder
from tailrace.engine.interface import Request, Response
from tailrace.group import Prompt
from tailrace.model.files import load_tokenizer, stop_tokens
from tailrace.run.plan import Plan
from tailrace.run.prompts import open_template
from tailrace.run.workers.engines import start_engine
from tailrace.run.workers.episodes import Episodes
from tailrace.run.workers.generated import Generated
from tailrace.run.workers.replies import Event
from tailrace.system.resources import release_freed_memory

__all__ = ["Generated", "Generation"]

Key = TypeVar("Key")


class Generation(Generic[Key]):
    """When it is not `busy` and has unfinished groups, wait for an event from `post`, and call it."""

    def __init__(self, plan: Plan, how: RolloutSettings | EvalSettings, post: Callable[[Event], None]) -> None:
        settings, rollout = plan.settings, plan.settings.rollout
        tokenizer = load_tokenizer(plan.model_folder)
        stops = stop_tokens(plan.model_folder, tokenizer, settings.data.template_options)
        self._template, self._decode = open_template(settings, tokenizer), Decoder(tokenizer, stops)
        self._group_size, self._max_tokens = how.group_size, rollout.max_response_tokens
        self.engine = start_engine(plan, how, stops)
        self._episodes: Episodes | None = None
        if settings.multi_turn:
            self._episodes = Episodes(settings, self.engine, tokenizer, stops, post)
        self.unfinished: dict[int, tuple[Key, Prompt]] = {}
        self._ids = count()
        release_freed_memory()
        gc.freeze()  # a full collection over all that transformers has made would stop decoding for half a second

    @property
    def busy(self) -> bool:
        return self.engine.busy

    def add(self, key: Key, prompt: Prompt, seed: str) -> None:
        request = Request(next(self._ids), prompt.tokens, self._group_size, self._max_tokens, seed)
        self.unfinished[request.id] = key, prompt
        if self._episodes:
            self._episodes.begin(request, prompt)
        else:
            self.engine.add(request)

    def step(self) -> list[tuple[Key, Generated]]:
        finished = [self._finish(request, responses) for request, responses in self.engine.step()]
        if self._episodes:
            self._episodes.advance()
        return finished

    def close(self, deadline_s: float) -> None:
        """Close every open environment, and wait for that at most `deadline_s` in all.

        Any thread may call it, whatever the engine's thread is doing. From then on no environment is opened, and a
        group that still needs a tool or its environment never finishes.
        """
        if self._episodes:
            self._episodes.close(deadline_s)

    def _finish(self, request: Request, responses: list[Response]) -> tuple[Key, Generated]:
        key, prompt = self.unfinished.pop(request.id)
        episodes = self._episodes.finish(request, responses) if self._episodes else []
        prefill = self._template.prefill(prompt.messages)
        return key, Generated(prompt, request.prompt, responses, self._decode, episodes, prefill)
