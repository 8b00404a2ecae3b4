"""The tokens of an assistant's turn, and the context in which the model would write it.

No template needs to mark the assistant's text. A turn's context is the conversation before it with the generation
prompt, exactly as a rollout renders it. The turn is what the template adds when that turn comes last, up to its
end-of-turn token. A template may show the same turn differently once others follow, as Qwen3's does without its
thoughts. The next context then does not continue the last turn, and `as_tree` forks.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from tailrace.data.dialect import sample_tools
from tailrace.data.messages import Message, text_of
from tailrace.data.template import Template
from tailrace.group import GivenSegment
from tailrace.model.chat import MARK, QUESTION, TURN
from tailrace.model.images import Size

_OPEN, _CLOSE = "<think>", "</think>"
_GEMMA_OPEN, _GEMMA_CLOSE = "<|channel>thought", "<channel|>"


class Turn(NamedTuple):
    context: list[int]
    tokens: list[int]
    response: int


class TurnWriter:
    def __init__(self, template: Template, tokenizer: Any, stop_tokens: Collection[int]) -> None:
        self._template, self._tokenizer, self._stop_tokens = template, tokenizer, stop_tokens

    def texts(
        self, before: list[Message], turn: Message, tools: list[Any] | None, sizes: Sequence[Size]
    ) -> tuple[str, str]:
        """Return the text of the context, and that of the turn with all that the template writes after it."""
        template = self._template
        *before, turn = template.dialect.translate([*before, turn])
        context = template.prompt_text(before, tools, sizes)
        if not template.exists:
            return context, template.without_media_tokens(text_of(turn))
        whole = template.prompt_text([*before, turn], tools, sizes, add_generation_prompt=False)
        written = whole[len(context) :] if whole.startswith(context) else self._written_alone(turn)
        if not self._template_ends_turns:
            written += self._opener_that_stops("tool" if turn.get("tool_calls") else "user")
        return context, _with_thoughts(context, turn, written)

    def tokens(self, context: str, context_tokens: list[int], written: str) -> list[int]:
        """Return the turn's tokens. The last is the one that ends it."""
        template, stops = self._template, self._stop_tokens
        if (spelled := template.spelled_end_of_turn) and spelled in written:
            return self._following(context, context_tokens, written[: written.rindex(spelled) + len(spelled)])
        if template.exists and not self._template_ends_turns:
            written = written.rstrip()
        tokens = self._following(context, context_tokens, written)
        end = len(tokens)
        if self._template_ends_turns:
            end = max((place + 1 for place, token in enumerate(tokens) if token in stops), default=end)
        # The data may spell the ending too, and some templates write two.
        first_stop = None
        while end and (tokens[end - 1] in stops or not self._tokenizer.decode(tokens[end - 1 : end]).strip()):
            end -= 1
            first_stop = end if tokens[end] in stops else first_stop
        return tokens + template.end_of_turn(stops) if first_stop is None else tokens[: first_stop + 1]

    def _following(self, context: str, context_tokens: list[int], written: str) -> list[int]:
        """Where a token would span the two texts, the context keeps its own, as it does when the model generates."""
        together = self._template.prompt_tokens(context + written)
        if together[: len(context_tokens)] == context_tokens:
            return together[len(context_tokens) :]
        return self._template.encode_continuation(written)

    def _written_alone(self, turn: Message) -> str:
        """For a template that changes what came before: Mistral's moves the system message, and R1's opens thoughts."""
        tools = sample_tools("f") if turn.get("tool_calls") else None
        context = self._template.bare_text([QUESTION], tools, add_generation_prompt=True)
        whole = self._template.bare_text([QUESTION, turn], tools, add_generation_prompt=False)
        shared = commonprefix([context, whole])  # noqa: RUF071
        if shared != context:
            shared = re.sub(r"<[^<>\s]*\Z", "", shared)  # two different tags begin alike
        if QUESTION["content"] not in shared:
            raise ValueError("the chat template writes a question differently once it has a response")
        return whole[len(shared) :]

    def _opener_that_stops(self, role: str) -> str:
        """GLM's template ends no turn. The model stops by writing the token that opens the next message."""
        try:
            text = self._template.bare_text([QUESTION, TURN, QUESTION | {"role": role}], add_generation_prompt=False)
        except ValueError:
            return ""
        opener = self._template.encode(text.partition(MARK)[2].lstrip())[:1]
        return self._tokenizer.decode([token for token in opener if token in self._stop_tokens])

    @cached_property
    def _template_ends_turns(self) -> bool:
        ending = self._template.bare_text([QUESTION, TURN], add_generation_prompt=False).partition(MARK)[2]
        return any(token in self._stop_tokens for token in self._template.encode(ending))


def thoughts_of(turn: Message) -> str:
    inside, closed, _ = text_of(turn).partition(_CLOSE)
    return (inside.rpartition(_OPEN)[2] if closed else str(turn.get("reasoning_content") or "")).strip()


def _with_thoughts(context: str, turn: Message, written: str) -> str:
    """Fit the turn to a context that opens or closes its thoughts, and put back those that the template strips."""
    thoughts, tail = thoughts_of(turn), context.rstrip()
    if tail.endswith((_CLOSE, _GEMMA_CLOSE)) and thoughts:
        raise ValueError(
            "a turn has thoughts, but the generation prompt closes them: remove them, or turn thinking on in "
            "data.template_options"
        )
    if tail.endswith(_GEMMA_OPEN) and _GEMMA_CLOSE not in written:
        return thoughts + _GEMMA_CLOSE + written
    if tail.endswith(_OPEN):
        if _CLOSE not in written:
            return f"{thoughts}\n{_CLOSE}\n\n{written.lstrip()}"
        return written.lstrip().removeprefix(_OPEN).lstrip() if written.lstrip().startswith(_OPEN) else written
    if thoughts and _CLOSE in text_of(turn) and thoughts not in written:
        return f"{_OPEN}\n{thoughts}\n{_CLOSE}\n\n{written.lstrip()}"
    return written


def as_tree(turns: Iterable[Turn]) -> list[GivenSegment]:
    """Return segments in which each turn follows its own context, and contexts share all that they can."""
    nodes: list[tuple[int, int | None, int | None]] = []  # each has a token, a parent and a response
    children: dict[tuple[int | None, int], int] = {}
    for turn in turns:
        node = None
        for place, token in enumerate(turn.context + turn.tokens):
            trained = place >= len(turn.context)
            if trained or (node, token) not in children:
                children[node, token] = len(nodes)
                nodes.append((token, node, turn.response if trained else None))
            node = children[node, token]

    branches = Counter(parent for _, parent, _ in nodes)
    segments: list[GivenSegment] = []
    segment_of: dict[int | None, int] = {}
    for node, (token, parent, response) in enumerate(nodes):
        if parent != node - 1 or branches[parent] > 1 or segments[-1].response != response:
            segments.append(GivenSegment([], segment_of.get(parent), response))
        segments[-1].tokens.append(token)
        segment_of[node] = len(segments) - 1
    return segments
