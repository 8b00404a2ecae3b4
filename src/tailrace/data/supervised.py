"""What a row means to `algorithm=sft` and `algorithm=dpo`. A broken row raises ValueError."""

from os.path import commonprefix
from pathlib import Path
from typing import Any

import msgspec

from tailrace.data.cells import as_nested, as_text, check_depth, is_blank
from tailrace.data.images import Reference
from tailrace.data.layout import CHOSEN, REJECTED, TRANSCRIPTS, Example, Layout, layout_of, listed
from tailrace.data.messages import Message, as_messages, holds_messages, image_count, is_assistant, text_of
from tailrace.data.rows import Row
from tailrace.system.values import pack


class Transcript(Example, frozen=True, kw_only=True):
    """`messages` is its prompt, and each of `completions` follows that: one, or the chosen and the rejected.

    A row that has nothing to train on has no completions.
    """

    completions: list[list[Message]]
    whole: bool
    """Whether the assistant's turns in the prompt are trained on too."""
    as_text: bool
    """Whether the row gave texts, which a model with no chat template can read too."""
    raw: bool
    """Whether the prompt is only the start of a text, so that no template applies."""


class _Parsed(msgspec.Struct):
    messages: list[Message] = []
    images: list[Reference] = []
    completions: list[list[Message]] = []
    whole: bool = False
    as_text: bool = False
    raw: bool = False


class SupervisedLayout(Layout, frozen=True):
    pairs: bool = False
    completion_key: str = "completion"
    prompts_suffice: bool = False
    """Whether a file of prompts alone will do, as it does for a validation that generates."""

    def check_columns(self, columns: list[str]) -> None:
        if self.prompts_suffice and not self._suits(columns):
            return super().check_columns(columns)
        if not self._suits(columns):
            raise ValueError(self._refusal(columns))
        if self.pairs and self.prompt_keys != ["prompt"] and set(self._respelt(columns)).isdisjoint(self.prompt_keys):
            raise ValueError(f"no column {self.prompt_keys[0]!r}, which data.prompt_key names; {listed(columns)}")
        return self.check_answer_column(columns)

    def parse(self, stored: Row, columns: list[str], folder: Path) -> Example:
        if not self._suits(columns):
            return super().parse(stored, columns, folder)
        check_depth(stored)
        row = self.respelt_row(stored)
        if as_nested(row.get("chat_template_kwargs"), "chat_template_kwargs", dict):
            raise ValueError("its chat_template_kwargs would be ignored: give them to all with data.template_options")
        filled = [key for key, value in row.items() if not _is_empty(value)]
        if self._is_of_another_layout(filled):
            raise ValueError(self._refusal(filled))
        if not self.pairs and self.completion_key in row and str(row.get("label")).lower() == "false":
            raise ValueError(
                "its label is false, as in the layout of unpaired preferences. algorithm=sft would train on it all the "
                "same: leave such rows out"
            )
        images = self._pop_images(row, columns, folder)
        parsed = self._pair(row, images, columns) if self.pairs else self._demonstration(row, images)
        system = as_text(row.get("system"))  # as ShareGPT's layout has it
        if isinstance(system, str) and parsed.messages and parsed.messages[0]["role"] != "system" and not parsed.raw:
            parsed.messages = [{"role": "system", "content": pack(system)}, *parsed.messages]
        if any(image_count(message) for completion in parsed.completions for message in completion):
            raise ValueError("it has an image in a completion, and only a prompt can have one")
        parsed.images = parsed.images[: sum(map(image_count, parsed.messages))]
        example = self.example(stored, columns, row, parsed.messages, parsed.images)
        return Transcript(**msgspec.structs.asdict(example) | msgspec.structs.asdict(parsed))

    def blank_column(self, example: Example) -> str | None:
        if isinstance(example, Transcript) and not example.completions:
            return f"two different responses in {CHOSEN!r} and {REJECTED!r}" if self.pairs else "assistant turn"
        return super().blank_column(example)

    def _keys(self) -> tuple[str | None, ...]:
        return (*super()._keys(), *TRANSCRIPTS, self.completion_key, CHOSEN, REJECTED)

    def _suits(self, columns: list[str]) -> bool:
        names = set(self._respelt(columns))
        if self.pairs:
            return {CHOSEN, REJECTED} <= names
        if self.completion_key in names and names.intersection(self.prompt_keys):
            return True
        return self.completion_key == "completion" and bool(names.intersection(self._transcript_keys()))

    def _is_of_another_layout(self, filled: list[str]) -> bool:
        """A file may mix layouts. `filled` are the columns in which one row has something."""
        sides = {CHOSEN, REJECTED}.intersection(filled)
        if self.pairs:
            return not sides and not {*TRANSCRIPTS, self.completion_key}.isdisjoint(filled)
        return bool(sides) and not self._suits(filled)

    def _transcript_keys(self) -> list[str]:
        """A column that the user has named may hold whole conversations."""
        return [*(key for key in self.prompt_keys if key != "prompt"), *TRANSCRIPTS]

    def _refusal(self, columns: list[str]) -> str:
        wanted = f"algorithm=dpo needs the columns {CHOSEN!r} and {REJECTED!r}"
        if not self.pairs:
            wanted = (
                f"algorithm=sft needs a column 'messages' or 'conversations', or else {self.prompt_keys[0]!r} "
                f"(data.prompt_key) and {self.completion_key!r} (data.completion_key)"
            )
        found = layout_of(columns, self.prompt_keys)
        return f"{wanted}, but {f'it has {found}: ' if found else ''}{listed(columns)}"

    def _demonstration(self, row: Row, images: list[Reference] | None) -> _Parsed:
        prompt_key = next((key for key in self.prompt_keys if not _is_empty(row.get(key))), None)
        if prompt_key and not _is_empty(completion := row.get(self.completion_key)):
            prompt = row.pop(prompt_key)
            messages, images = _conversation(prompt, prompt_key, images)
            completions = _if_trained([_completion(completion, self.completion_key)])
            return _Parsed(messages, images, completions, as_text=not any(map(holds_messages, (prompt, completion))))
        key = next((key for key in self._transcript_keys() if holds_messages(row.get(key))), None)
        if key is None:
            for name in TRANSCRIPTS:
                if not _is_empty(row.get(name)):
                    raise ValueError(f"{name!r} must be a list of messages, not {row[name]!r:.80}")
            return _Parsed()
        messages, images = _conversation(row.pop(key), key, images)
        # Nothing predicts a greeting that opens the conversation.
        last = max((place for place, message in enumerate(messages) if place and is_trained(message)), default=None)
        return _Parsed(messages[:last], images, [[messages[last]]], whole=True) if last else _Parsed()

    def _pair(self, row: Row, images: list[Reference] | None, columns: list[str]) -> _Parsed:
        sides = {key: row.get(key) for key in (CHOSEN, REJECTED)}
        if any(map(_is_empty, sides.values())):
            return _Parsed()
        if len(kinds := {holds_messages(side) or isinstance(side, dict) for side in sides.values()}) > 1:
            raise ValueError(f"{CHOSEN!r} and {REJECTED!r} must both be text, or both be messages")
        conversational = kinds.pop()
        chosen, rejected = (_completion(side, key) for key, side in sides.items())
        if chosen == rejected:
            return _Parsed()
        key = next((key for key in (*self.prompt_keys, *TRANSCRIPTS) if not _is_empty(row.get(key))), None)
        explicit = key and holds_messages(row[key]) and _completion(row[key], key)[0] != chosen[0]
        if not is_assistant(chosen[0]) and not explicit:  # Each is a whole conversation, and repeats any `prompt`.
            alike = [one == other for one, other in zip(chosen[:-1], rejected[:-1], strict=False)]
            shared = [*alike, False].index(False)
            if not shared:
                raise ValueError(f"{CHOSEN!r} and {REJECTED!r} do not begin with the same prompt")
            messages, images = _conversation(sides[CHOSEN], CHOSEN, images)
            return _Parsed(messages[:shared], images, _if_trained([messages[shared:], rejected[shared:]]))
        if key:
            prompt = row.pop(key)
            messages, images = _conversation(prompt, key, images)
            texts = not conversational and not holds_messages(prompt)
            return _Parsed(messages, images, _if_trained([chosen, rejected]), as_text=texts)
        if conversational or images:
            raise ValueError(f"no prompt in {self.prompt_keys[0]!r} (data.prompt_key), nor at the start of {CHOSEN!r}")
        if set(self._respelt(columns)).intersection(self.prompt_keys):  # Other rows have a prompt, and this lacks it.
            return _Parsed()
        return _texts_that_share_their_start(text_of(chosen[0]), text_of(rejected[0]))


def is_trained(message: Message) -> bool:
    """Whether it is a turn of the assistant that says something. OpenAI's layout exempts one with `weight: 0`."""
    says = text_of(message).strip() or message.get("tool_calls") or image_count(message)
    return is_assistant(message) and bool(says) and message.get("weight") != 0


def _if_trained(completions: list[list[Message]]) -> list[list[Message]]:
    return completions if all(any(map(is_trained, completion)) for completion in completions) else []


def _is_empty(value: Any) -> bool:
    return is_blank(value) or value in ([], "[]")


def _conversation(value: Any, column: str, images: list[Reference] | None) -> tuple[list[Message], list[Reference]]:
    messages, images = as_messages(value, column, images, may_be_blank=True)
    return list(map(_usual, messages)), images


def _completion(value: Any, column: str) -> list[Message]:
    if isinstance(value, dict):
        value = [value]
    if holds_messages(value):
        messages, _ = as_messages(value, column, None, may_be_blank=True, finds_images=False)
        return list(map(_usual, messages))
    if not isinstance(text := as_text(value), str):
        raise ValueError(f"{column!r} must be text or a list of messages, not {value!r:.80}")
    return [{"role": "assistant", "content": pack(text)}]


def _usual(message: Message) -> Message:
    """Return it as chat templates expect it: with the role `assistant`, and a call's arguments as an object."""
    if not is_assistant(message):
        return message | {"role": "user"} if message["role"] == "human" else message
    usual = {key: value for key, value in message.items() if key != "tool_calls"} | {"role": "assistant"}
    if calls := as_nested(message.get("tool_calls"), "tool_calls", list):
        usual["tool_calls"] = list(map(_call, calls))
    return usual


def _call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(), **rest} as function}:
            arguments = as_nested(rest.get("arguments"), "arguments", dict)
            return {"type": "function", **call, "function": {**function, "arguments": arguments}}
        case {"name": str()}:
            return _call({"function": call})
    raise ValueError(f"a tool call needs a function's 'name' and its 'arguments', not {call!r:.80}")


def _texts_that_share_their_start(chosen: str, rejected: str) -> _Parsed:
    """The prompt ends before the white space that leads to the first word in which they differ."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071
    spaces = [place for place, character in enumerate(shared) if character.isspace()]
    if not (prompt := shared[: spaces[-1]].rstrip() if spaces else shared):
        raise ValueError(f"it has no prompt (data.prompt_key), and {CHOSEN!r} and {REJECTED!r} do not begin alike")
    completions = [[{"role": "assistant", "content": text[len(prompt) :]}] for text in (chosen, rejected)]
    return _Parsed([{"role": "user", "content": prompt}], [], _if_trained(completions), as_text=True, raw=True)
