"""What goes into a rollout engine and what comes out, whichever engine it is."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    group_size: int
    max_tokens: int
    seed: str = ""
    """Decides the random draws, whichever engine makes them and whatever else it is running."""
    multi_turn: bool = False
    """At each stop token the response then appears in the engine's `turns`, and waits for a `reply`."""
    openings: list[list[int]] = field(default_factory=list)
    """For each response, tokens that it is given to begin with."""

    def new_responses(self) -> list["Response"]:
        responses = [Response() for _ in range(self.group_size)]
        for response, opening in zip(responses, self.openings, strict=False):
            response.receive(opening)
        return responses

    def seed_of(self, index: int) -> str:
        return f"{self.seed}/{index}"


@dataclass
class Response:
    tokens: list[int] = field(default_factory=list)
    """With the stop token, if one was sampled, and with any replies."""
    loss_mask: list[bool] = field(default_factory=list)
    """For each of them, whether the model wrote it. The next two lists cover only those."""
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    stopped: bool = False
    """Whether it ended by itself, and not at `max_tokens`."""
    turn_start: int = 0
    """Where in `tokens` the model's latest turn begins."""

    def write(self, token: int, logprob: float, version: int, stop_tokens: Collection[int]) -> None:
        self.tokens.append(token)
        self.loss_mask.append(True)
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.stopped = token in stop_tokens

    def receive(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.loss_mask += [False] * len(tokens)
        self.turn_start = len(self.tokens)

    def goes_on_after(self, reply: list[int] | None, max_tokens: int) -> bool:
        """Takes the reply if there is one and it leaves room."""
        self.stopped = reply is None
        if reply is None or len(self.tokens) + len(reply) >= max_tokens:
            return False
        self.receive(reply)
        return True


class RolloutEngine(Protocol):
    """For one thread, except where `prepare` says otherwise."""

    version: int
    sampled_tokens: int
    turns: deque[tuple[Request, int, Response]]
    """Responses that have begun to wait for a reply, each with its place in its group."""

    @property
    def groups(self) -> int:
        """How many groups are unfinished."""

    @property
    def busy(self) -> bool:
        """Whether a step would do anything."""

    def add(self, request: Request) -> None:
        """A request that could never finish is an `InputError`."""

    def reply(self, request_id: int, index: int, tokens: list[int] | None) -> None:
        """The response goes on after these tokens, or with None it ends. If they leave it no room, it is cut off."""

    def prepare(self, version: int, changes: dict[str, Any]) -> Callable[[], None]:
        """Make new weights ready, from any thread and while steps go on. Call the result between two steps, and
        before preparing others.

        `changes` has a `Change` for some of the trainer's parameters. It is emptied, so that their memory is free.
        """

    def step(self) -> list[tuple[Request, list[Response]]]:
        """Compute one batch of tokens, and return the groups that it finished."""
