"""The source for responses of several turns. After each turn of the model, tools or the environment may reply.

The engine goes on with other responses while they do, and holds this one's keys and values for its next turn.
"""

import logging
import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, takewhile

from tailrace.config.settings import Settings
from tailrace.data.decoder import TAIL_TOKENS
from tailrace.data.layout import Message
from tailrace.data.messages import with_text
from tailrace.engine.interface import Request
from tailrace.group import Episode, Group, Prompt, Transcript
from tailrace.model.images import checked_size
from tailrace.rewards.code_settings import sandbox_of
from tailrace.rollout.capacity import Capacity, OpenEnvCapacity
from tailrace.rollout.chat import Chat, Turn
from tailrace.rollout.source import Generate, as_greedy, results_of, together
from tailrace.rollout.trajectory import Trajectory, as_group
from tailrace.tools import Call, Close, EpisodeCall, GetReward, Outcome, Reset, Step, Task, ToolPool, settled

log = logging.getLogger(__name__)


@dataclass
class _Play:
    """An episode while it is under way."""

    number: int
    """The pool knows the episode by this."""
    seed: str
    transcript: Transcript
    opening: list[int]
    """The tokens before the first turn: the prompt, with any first observation."""
    max_tokens: int
    """How many tokens may follow them."""
    greedy: bool = False
    episode: Episode = field(default_factory=Episode)
    places: list[Capacity] = field(default_factory=list)
    """It holds a place in each of these until it is closed."""


class EnvironmentSource:
    def __init__(
        self, request: Request, group_size: int, chat: Chat, settings: Settings, *, with_greedy: bool = False
    ) -> None:
        """`request` has what every request has in common. Its `max_tokens` is for a whole response."""
        self._with_greedy = with_greedy
        self._request, self._group_size, self._chat = request, group_size, chat
        self._settings, self._max_prompt_tokens = settings.tools, settings.data.max_prompt_tokens
        self._pool = ToolPool(settings.tools, sandbox_of(settings))
        self._offer = self._pool.offer
        self._openenv = OpenEnvCapacity(settings.stall_timeout_s)
        self._mcp = Capacity(settings.tools.max_concurrent)  # an episode's connection may be a whole process
        self._numbers = count()
        self._closed = False
        self._warned: set[tuple[str, str | None]] = set()

    async def rollout(self, prompt: Prompt, generate: Generate, seed: str, version: int) -> Group:
        max_tokens = self._request.max_tokens
        plays = [
            _Play(next(self._numbers), f"{seed}/{index}", Transcript(prompt.messages), prompt.tokens, max_tokens)
            for index in range(self._group_size + int(self._with_greedy))
        ]
        plays[-1].greedy = self._with_greedy
        task_seed = zlib.crc32(seed.encode())  # one for the group, since its responses are compared with each other
        task = Task(prompt.text, prompt.data_source, prompt.ground_truth, prompt.extra_info, task_seed)
        if self._settings.environment and not self._settings.openenv_address:
            self._begin(plays, prompt, await results_of(self._pool.submit(Reset(p.number, task)) for p in plays))
        trajectories = await together(self._run_episode(play, prompt, task, generate) for play in plays)
        shared = self._shared([play.opening for play in plays]) if self._settings.environment else prompt.tokens
        for play, trajectory in zip(plays, trajectories, strict=True):
            trajectory.begin_with(play.opening[len(shared) :])
        return as_group(prompt, shared, trajectories)

    def close(self, deadline_s: float) -> None:
        self._closed = True
        if left_open := self._pool.close(deadline_s):
            log.warning("tools.environment: %d did not close, or not within %g s", left_open, deadline_s)

    async def _run_episode(self, play: _Play, prompt: Prompt, task: Task, generate: Generate) -> Trajectory:
        if self._settings.openenv_address:  # the server may not hold a whole group, so each episode begins by itself
            outcome = await self._openenv.enter(partial(self._pool.submit, Reset(play.number, task)))
            play.places.append(self._openenv)
            self._begin([play], prompt, [outcome])
        trajectory = await self._play(play, prompt, generate)
        if self._offer.has_get_reward and not play.episode.problem:
            self._observe(play.episode, await self._ask(GetReward(play.number)))
        if self._settings.environment or self._offer.episode_tools:
            await self._close_episode(play)
        return trajectory

    async def _play(self, play: _Play, prompt: Prompt, generate: Generate) -> Trajectory:
        trajectory = Trajectory(play.episode, greedy=play.greedy, transcript=play.transcript)
        prefill, previous = self._chat.template.prefill(prompt.messages), None
        while True:
            request = replace(
                as_greedy(self._request) if play.greedy else self._request,
                tokens=play.opening + trajectory.tokens,
                max_tokens=play.max_tokens - len(trajectory.tokens),
                seed=play.seed,
                drawn=len(trajectory.logprobs),
                follows=previous,
            )
            turn = await generate(request)
            trajectory.add_turn(turn)
            play.episode.turns.append(self._chat.text_of(turn.tokens))
            play.transcript.completion.append({"role": "assistant", "content": play.episode.turns[-1]})
            if not turn.stopped or play.episode.problem:
                return trajectory
            said = self._chat.read(request.tokens[-TAIL_TOKENS:], turn.tokens, self._offer.schemas, prefill=prefill)
            if not (messages := await self._react(said, play)):
                return trajectory
            try:
                reply = self._chat.reply(turn.tokens, messages, _as_message(said, messages))
            except ValueError as error:
                self._observe(play.episode, Outcome(f"its observation cannot be rendered: {error}", problem="error"))
                return trajectory
            if len(trajectory.tokens) + len(reply) >= play.max_tokens:
                trajectory.truncated = True
                return trajectory
            trajectory.add_observation(reply)
            play.transcript.completion += messages
            prefill, previous = "", turn.id

    def _begin(self, plays: list[_Play], prompt: Prompt, outcomes: list[Outcome]) -> None:
        """Join each episode's first observation to the prompt. What they then have in common is still the prompt."""
        stand_in = next((outcome for outcome in outcomes if not outcome.problem), Outcome())  # keeps the prompt shared
        sizes = list(map(checked_size, prompt.images))
        for play, outcome in zip(plays, outcomes, strict=True):
            shown = outcome if self._observe(play.episode, outcome) else stand_in
            messages = self._with_observation(prompt.messages, shown)
            try:
                play.opening = self._chat.template.render(messages, prompt.tools, sizes)
                play.transcript.prompt = messages
            except ValueError as error:
                self._observe(play.episode, Outcome(f"its observation cannot be rendered: {error}", problem="error"))
        shared = self._shared([play.opening for play in plays])
        for play in plays:
            if len(play.opening) - len(shared) >= play.max_tokens:
                reason = "its first observation does not fit data.max_prompt_tokens and rollout.max_response_tokens"
                self._observe(play.episode, Outcome(reason, problem="error"))
                play.opening = shared
            play.max_tokens -= len(play.opening) - len(shared)

    def _shared(self, openings: list[list[int]]) -> list[int]:
        common = takewhile(lambda column: len(set(column)) == 1, zip(*openings, strict=False))
        return openings[0][: max(1, min(len(list(common)), self._max_prompt_tokens))]

    def _with_observation(self, messages: list[Message], outcome: Outcome) -> list[Message]:
        """Add a first observation to the row's messages, before the last if the model continues that.

        Text, or a first message from the user, joins the row's last. A system message joins the row's own.
        """
        if not (outcome.messages or outcome.text):
            return messages
        place = len(messages) - 1 if self._chat.template.continues(messages) else len(messages)
        joined, observation = messages[:place], self._chat.template.dialect.translate(self._as_messages(outcome))
        if observation[0]["role"] == "system":
            system = observation.pop(0)
            if joined and joined[0]["role"] == "system":
                system = with_text(joined.pop(0), after=f"\n\n{system['content']}")
            joined.insert(0, system)
        if joined and observation and (outcome.text or observation[0]["role"] == joined[-1]["role"] == "user"):
            joined[-1] = with_text(joined[-1], after=f"\n\n{observation.pop(0)['content']}")
        return [*joined, *observation, *messages[place:]]

    async def _react(self, said: Turn, play: _Play) -> list[Message]:
        """Return what the tools or the environment reply to a turn, which is nothing if the episode is over."""
        last = len(play.episode.turns) >= self._settings.max_turns
        if said.calls and last:  # no result would be read, but a call on the environment may still earn a reward
            acting = self._offer.environment_tools
            await self._call([call for call in said.calls if isinstance(call, Call) and call.name in acting], play)
            return []
        if said.calls:
            return await self._call(said.calls, play)
        if not self._offer.has_step:
            return []
        outcome = await self._ask(Step(play.number, said.action))
        if not self._observe(play.episode, outcome) or outcome.done or last:
            return []
        return self._as_messages(outcome)

    async def _call(self, calls: list[Call | Outcome], play: _Play) -> list[Message]:
        """Make a turn's calls, and return their results, or nothing if one of them has ended the episode.

        Those that share the episode's state run one after another, and the rest beside them.
        """
        futures = {
            place: self._pool.submit(call) if isinstance(call, Call) else settled(call)
            for place, call in enumerate(calls)
            if not (isinstance(call, Call) and call.name in self._offer.episode_tools)
        }
        over = False
        for place, call in enumerate(calls):
            if place not in futures and isinstance(call, Call) and not over:
                if call.name not in self._offer.environment_tools and self._mcp not in play.places:
                    await self._mcp.take()
                    play.places.append(self._mcp)
                outcome = await self._ask(EpisodeCall(play.number, call))
                futures[place] = settled(outcome)
                self._observe(play.episode, outcome if outcome.fatal else Outcome(reward=outcome.reward))
                over = outcome.fatal or outcome.done
        places = sorted(futures)
        outcomes = await results_of(futures[place] for place in places) if places else []
        results = [self._result(play.episode, calls[p], outcome) for p, outcome in zip(places, outcomes, strict=True)]
        return [] if over else results

    async def _ask(self, request: EpisodeCall | Step | GetReward) -> Outcome:
        (outcome,) = await results_of([self._pool.submit(request)])
        return outcome

    def _result(self, episode: Episode, call: Call | Outcome, outcome: Outcome) -> Message:
        """Count a call, and return the message that tells the model its outcome."""
        episode.calls += 1
        episode.errors += outcome.problem == "error"
        episode.timeouts += outcome.problem == "timeout"
        if isinstance(call, Call) and not outcome.fatal:
            self._warn("a call of a tool failed, and the model was told so", outcome)
        text = self._fitted(f"Error: {outcome.text}" if outcome.problem else outcome.text)
        # Mistral's template insists on an id of nine characters.
        return {"role": "tool", "content": text, "tool_call_id": f"{episode.calls:09d}"}

    def _as_messages(self, outcome: Outcome) -> list[Message]:
        messages = outcome.messages or ({"role": "user", "content": outcome.text},)
        return [message | {"content": self._fitted(message["content"])} for message in messages]

    def _observe(self, episode: Episode, outcome: Outcome) -> bool:
        """Note the outcome, and return whether the environment is well. If it is not, the response gets no score."""
        episode.reward += outcome.reward
        episode.problem, episode.provoked = outcome.problem, outcome.provoked
        self._warn("tools.environment failed, which leaves a response without a score", outcome)
        return not outcome.problem

    async def _close_episode(self, play: _Play) -> None:
        closing = self._pool.submit(Close(play.number))
        closing.add_done_callback(lambda done: self._warn("tools.environment did not close", done.result()))
        if play.places:
            await results_of([closing])
        for capacity in play.places:
            capacity.leave()

    def _warn(self, what: str, outcome: Outcome) -> None:
        if outcome.problem and not self._closed and (what, outcome.problem) not in self._warned:
            self._warned.add((what, outcome.problem))
            log.warning("%s (not shown again): %s", what, outcome.text[-2000:])

    def _fitted(self, text: str) -> str:
        return self._chat.fitted(text, self._settings.max_output_tokens)


def _as_message(said: Turn, replies: list[Message]) -> Message:
    """Return the turn with a call for each result, since some templates name the tool in its result."""
    calls = [call if isinstance(call, Call) else Call("unknown") for call in said.calls]
    tool_calls = [
        {"id": result["tool_call_id"], "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call, result in zip(calls, replies, strict=False)
    ]
    return {"role": "assistant", "content": said.content, "tool_calls": tool_calls}
