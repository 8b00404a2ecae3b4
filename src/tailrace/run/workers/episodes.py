"""Responses of several turns. Each time the engine reaches a stop token, a tool or the environment may reply.

The engine goes on with other responses while they do, and takes their reply as further tokens of the same sequence.
"""

import dataclasses
import logging
import zlib
from collections.abc import Callable, Collection
from functools import partial
from itertools import count, takewhile
from typing import Any

from tailrace.config.settings import Settings
from tailrace.data.decoder import TAIL_TOKENS, Decoder
from tailrace.data.layout import Message
from tailrace.engine.interface import Request, Response, RolloutEngine
from tailrace.group import Episode, Prompt
from tailrace.rewards.thoughts import StartsInThoughts, after_thoughts, opens_thoughts
from tailrace.run.prompts import open_template
from tailrace.run.workers.replies import Event, Replies
from tailrace.tools import Call, Close, Outcome, Reset, Step, Task, ToolPool, read_calls, settled

log = logging.getLogger(__name__)


class Episodes:
    def __init__(
        self,
        settings: Settings,
        engine: RolloutEngine,
        tokenizer: Any,
        stop_tokens: Collection[int],
        post: Callable[[Event], None],
    ) -> None:
        self._settings, self._engine, self._tokenizer, self._stop_tokens = settings, engine, tokenizer, stop_tokens
        self._tools = ToolPool(settings.tools)
        self._template = open_template(settings, tokenizer, self._tools.schemas)
        self._decode = Decoder(tokenizer, stop_tokens)
        self._replies = Replies(post, lambda: engine.busy, lockstep=settings.max_staleness == 0)
        self._groups: dict[int, dict[int, Episode]] = {}  # by the request's id, then by the episode's number
        self._prefills: dict[int, str] = {}  # by the request's id
        self._numbers, self._open_environments = count(), set[int]()
        self._closed = False
        self._warned: set[tuple[str, str | None]] = set()

    def begin(self, request: Request, prompt: Prompt) -> None:
        episodes = self._groups[request.id] = {next(self._numbers): Episode() for _ in range(request.group_size)}
        self._prefills[request.id] = self._template.prefill(prompt.messages)
        request = dataclasses.replace(request, multi_turn=True)
        if not self._settings.tools.environment:
            self._engine.add(request)
            return
        seed = zlib.crc32(request.seed.encode())  # one for the group, since its responses are compared with each other
        task = Task(prompt.text, prompt.data_source, prompt.ground_truth, prompt.extra_info, seed)
        self._open_environments.update(episodes)
        resets = [self._tools.submit(Reset(number, task)) for number in episodes]
        self._replies.wait_for(resets, partial(self._open, request, prompt))

    def advance(self) -> None:
        """After each step of the engine."""
        while self._engine.turns:
            self._take_turn(*self._engine.turns.popleft())
        self._replies.deliver()

    def finish(self, request: Request, responses: list[Response]) -> list[Episode]:
        episodes = self._groups.pop(request.id)
        del self._prefills[request.id]
        for (number, episode), response in zip(episodes.items(), responses, strict=True):
            self._close(number)
            if response.tokens[-1] not in self._stop_tokens:  # cut off in mid-turn
                episode.turns.append(self._latest_turn(response))
        return list(episodes.values())

    def close(self, deadline_s: float) -> None:
        # First, so that no response finishes with a failure that the closing itself has caused.
        self._replies.stop()
        self._closed = True
        if left_open := self._tools.close(deadline_s):
            log.warning("tools.environment: %d did not close, or not within %g s", left_open, deadline_s)

    def _open(self, request: Request, prompt: Prompt, outcomes: list[Outcome]) -> None:
        """Each first observation joins the prompt. What all the responses then have in common is their prompt."""
        episodes, rendered = list(self._groups[request.id].values()), []
        stand_in = next((outcome.text for outcome in outcomes if not outcome.problem), "")  # keeps the prompt shared
        for episode, outcome in zip(episodes, outcomes, strict=True):
            text = outcome.text if self._observe(episode, outcome) else stand_in
            rendered.append(self._template.render(self._with_observation(prompt.messages, text), prompt.tools))
        common = takewhile(lambda column: len(set(column)) == 1, zip(*rendered, strict=False))
        shared = rendered[0][: max(1, min(len(list(common)), self._settings.data.max_prompt_tokens))]
        openings = [tokens[len(shared) :] for tokens in rendered]
        for episode, opening in zip(episodes, openings, strict=True):
            if len(opening) >= request.max_tokens:
                reason = "its first observation does not fit data.max_prompt_tokens and rollout.max_response_tokens"
                self._observe(episode, Outcome(reason, problem="error"))
                opening.clear()
        self._engine.add(dataclasses.replace(request, prompt=shared, openings=openings))

    def _with_observation(self, messages: list[Message], text: str) -> list[Message]:
        """Add the text to the last message, or to the one before it if the model continues the last."""
        if not text:
            return messages
        place = len(messages) - 1 if self._template.continues(messages) else len(messages)
        if place == 0:
            return [{"role": "user", "content": self._fitted(text)}, *messages]
        *earlier, last = messages[:place]
        return [*earlier, last | {"content": f"{last['content']}\n\n{self._fitted(text)}"}, *messages[place:]]

    def _take_turn(self, request: Request, index: int, response: Response) -> None:
        tools, (number, episode) = self._settings.tools, list(self._groups[request.id].items())[index]
        episode.turns.append(self._latest_turn(response))
        said = self._said(request, response, episode)
        calls, last = read_calls(said) if tools.functions else [], len(episode.turns) >= tools.max_turns

        def reply(messages: list[Message]) -> None:
            self._engine.reply(request.id, index, self._template.reply(messages, self._stop_tokens))

        def end() -> None:
            self._engine.reply(request.id, index, None)
            self._close(number)

        def on_results(outcomes: list[Outcome]) -> None:
            reply([self._result(episode, call, outcome) for call, outcome in zip(calls, outcomes, strict=True)])

        def on_step(outcomes: list[Outcome]) -> None:
            (outcome,) = outcomes
            episode.provoked = outcome.provoked
            if self._observe(episode, outcome) and not (outcome.done or last):
                reply([{"role": "user", "content": self._fitted(outcome.text)}])
            else:
                end()

        if episode.problem or (last if calls else not tools.environment):
            end()
        elif calls:
            self._replies.wait_for(
                [self._tools.submit(c) if isinstance(c, Call) else settled(c) for c in calls], on_results
            )
        else:
            self._replies.wait_for([self._tools.submit(Step(number, said))], on_step)

    def _said(self, request: Request, response: Response, episode: Episode) -> str:
        """Return what follows the thoughts in the latest turn, whose start may be the prompt's or the template's."""
        start, turn = response.turn_start, episode.turns[-1]
        before = (request.prompt[-TAIL_TOKENS:] + response.tokens[max(0, start - TAIL_TOKENS) : start])[-TAIL_TOKENS:]
        if len(episode.turns) == 1 and self._prefills[request.id]:
            prefill = self._prefills[request.id]
            if not self._decode(before)[-1:].isspace():  # the template has trimmed it
                prefill = prefill.rstrip()
            turn = prefill + self._decode.after(before, response.tokens[start:])
        return after_thoughts(StartsInThoughts(turn) if opens_thoughts(self._decode(before)) else turn)

    def _result(self, episode: Episode, call: Call | Outcome, outcome: Outcome) -> Message:
        episode.calls += 1
        episode.errors += outcome.problem == "error"
        episode.timeouts += outcome.problem == "timeout"
        if isinstance(call, Call):
            self._warn("a call of a tool failed, and the model was told so", outcome)
        text = self._fitted(f"Error: {outcome.text}" if outcome.problem else outcome.text)
        # Mistral's template insists on an id of nine characters.
        return {"role": "tool", "content": text, "tool_call_id": f"{episode.calls:09d}"}

    def _observe(self, episode: Episode, outcome: Outcome) -> bool:
        """Note the outcome, and return whether the environment is well. If it is not, the response gets no score."""
        episode.reward += outcome.reward
        episode.problem = outcome.problem
        self._warn("tools.environment failed, which leaves an answer without a score", outcome)
        return not outcome.problem

    def _close(self, number: int) -> None:
        if number in self._open_environments:
            self._open_environments.remove(number)
            closing = self._tools.submit(Close(number))
            closing.add_done_callback(lambda done: self._warn("tools.environment did not close", done.result()))

    def _warn(self, what: str, outcome: Outcome) -> None:
        if outcome.problem and not self._closed and (what, outcome.problem) not in self._warned:
            self._warned.add((what, outcome.problem))
            log.warning("%s (not shown again): %s", what, outcome.text[-2000:])

    def _latest_turn(self, response: Response) -> str:
        return self._decode(response.tokens[response.turn_start :])

    def _fitted(self, text: str) -> str:
        limit, text = self._settings.tools.max_output_tokens, self._template.harmless(text)
        if len(tokens := self._template.encode(text)) <= limit:
            return text
        head, tail = tokens[: (limit + 1) // 2], tokens[len(tokens) - limit // 2 :]
        return f"{self._tokenizer.decode(head)} [...] {self._tokenizer.decode(tail)}"
