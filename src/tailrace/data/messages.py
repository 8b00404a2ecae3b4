"""Turn a row's prompt into chat messages. One that cannot be understood raises ValueError.

A message's content is text. Only one with an image has a list of parts: {"type": "image"}, which holds nothing, and
{"type": "text", "text": ...}. The images are kept beside the messages, in the order of their parts.
"""

import re
from itertools import groupby
from typing import Any

from tailrace.data.cells import as_json, as_nested, as_text
from tailrace.data.images import Reference, reference
from tailrace.model.chat import as_parts

Message = dict[str, Any]

IMAGE_MARK = "<image>"  # where an image goes, in the text of verl's rows

_IMAGE = {"type": "image"}
_SHAREGPT_ROLES = {"system": "system", "human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}
_ASSISTANT_ROLES = {"assistant", "gpt", "model"}
# Text is taken for JSON by how it begins, so that broken JSON and Python's repr are refused, and not trained on.
_TURN = rf"""["']role["']\s*:|["']from["']\s*:\s*["'](?i:{"|".join(_SHAREGPT_ROLES)})["']"""
_LIST_AS_TEXT = re.compile(rf"""\s*\[\s*\{{(?=\s*["']).*?(?:{_TURN})""", re.DOTALL)
_OBJECT_AS_TEXT = re.compile(
    r"""\s*\{\s*["'](?:(?:role|from)["']\s*:\s*["'](?:system|user|human)["']|(?:messages|conversations)["']\s*:\s*\[)"""
)


def as_messages(
    value: Any, column: str, images: list[Reference] | None, *, may_be_blank: bool = False, finds_images: bool = True
) -> tuple[list[Message], list[Reference]]:
    """Return the messages and all their images. `images` are those of the row's column, or None if there is none."""
    if not isinstance(value, list | dict):
        value = as_text(value) or ""
    if isinstance(value, bytes):
        raise ValueError(f"{column!r} is not UTF-8 text: {value[:40]!r}")
    is_text = isinstance(value, str)
    if isinstance(value, dict) or (is_text and _OBJECT_AS_TEXT.match(value) and value.rstrip().endswith("}")):
        raise ValueError(f"{column!r} must be text or a list of messages, not one object: {value!r:.80}")
    if is_text:
        value = as_nested(value, column, list) if _LIST_AS_TEXT.match(value) else [{"role": "user", "content": value}]
    in_parts: list[Reference | None] = []
    messages = [_message(as_json(_without_images(message, in_parts))) for message in value]
    if in_parts:
        return messages, _filled(in_parts, images or []) if finds_images else []
    if not may_be_blank and not any(message["content"].strip() for message in messages):
        raise ValueError(f"no prompt in {column!r} (data.prompt_key)")
    return (messages, []) if images is None else (_with_images(messages, len(images)), images)


def holds_messages(value: Any) -> bool:
    """Whether a cell has a list of messages, as such or as JSON text."""
    return bool(_LIST_AS_TEXT.match(value) if isinstance(value, str) else isinstance(value, list) and value)


def image_count(message: Message) -> int:
    return 0 if isinstance(message["content"], str) else message["content"].count(_IMAGE)


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def with_text(message: Message, before: str = "", after: str = "") -> Message:
    """Return the message with more text at its start or its end."""
    parts = [*as_parts(before), *as_parts(message["content"]), *as_parts(after)]
    return message | {"content": _content(parts)}


def ends_with_assistant(messages: list[Message]) -> bool:
    return is_assistant(messages[-1])


def is_assistant(message: Message) -> bool:
    return message["role"].strip().casefold() in _ASSISTANT_ROLES


def _message(message: Any) -> Message:
    match message:
        case {"role": str(), "content": str()}:
            return dict(message)
        case {"role": str(), "content": list(parts)}:
            return {**message, "content": _content(parts)}
        case {"role": str(), "tool_calls": list()} if "content" not in message:
            return {**message, "content": ""}
        case {"from": "function_call", "value": str(text)}:
            calls = as_nested(text if text.lstrip().startswith("[") else f"[{text}]", "function_call", list)
            functions = [{"type": "function", "function": call} for call in calls]
            return {"role": "assistant", "content": "", "tool_calls": functions, **_weight(message)}
        case {"from": "observation" | "tool", "value": str(text)}:
            return {"role": "tool", "content": text}
        case {"from": str(speaker), "value": str(text)}:
            if speaker.casefold() not in _SHAREGPT_ROLES:
                known = ", ".join([*_SHAREGPT_ROLES, "function_call", "observation", "tool"])
                raise ValueError(f"a ShareGPT turn must be from {known}, not {speaker!r:.80}")
            return {"role": _SHAREGPT_ROLES[speaker.casefold()], "content": text, **_weight(message)}
    raise ValueError(f"a message needs a 'role' and text as its 'content', not {message!r:.80}")


def _weight(turn: dict[str, Any]) -> dict[str, Any]:
    return {} if turn.get("weight") is None else {"weight": turn["weight"]}


def _content(parts: list[Any]) -> str | list[dict[str, Any]]:
    """Join the texts that follow one another. With no image among the parts, the content is that one text."""
    if _IMAGE not in parts:
        return "".join(map(_text_part, parts))
    joined: list[dict[str, Any]] = []
    for is_image, run in groupby(parts, lambda part: part == _IMAGE):
        if is_image:
            joined += [dict(_IMAGE) for _ in run]
        elif text := "".join(map(_text_part, run)):
            joined += as_parts(text)
    return joined


def _text_part(part: Any) -> str:
    match part:
        case {"type": "text" | "input_text", "text": str(text)}:
            return text
    raise ValueError(f"a part of a message must be text or an image, not {part!r:.80}")


def _without_images(message: Any, found: list[Reference | None]) -> Any:
    """Return the message with its image parts emptied. Add what each held to `found`, which may be nothing."""
    if not (isinstance(message, dict) and isinstance(message.get("content"), list)):
        return message
    parts = []
    for part in message["content"]:
        match part:
            case {"type": "image" | "image_url" | "input_image"}:
                if part.get("index") not in (None, len(found)):
                    raise ValueError("the 'index' of its image parts must count up from 0: put the images in order")
                found.append(reference(part))
                parts.append(_IMAGE)
            case {"type": "video" | "video_url" | "audio" | "audio_url" | "input_audio" as kind}:
                raise ValueError(f"a message has a part of type {kind!r}, and only text and images are supported")
            case _:
                parts.append(part)
    return message | {"content": parts}


def _filled(in_parts: list[Reference | None], images: list[Reference]) -> list[Reference]:
    """Give the column's images to the parts that hold none."""
    if (empty := in_parts.count(None)) != len(images):
        raise ValueError(f"its messages have {empty} empty image part(s), but its column has {len(images)} image(s)")
    remaining = iter(images)
    return [next(remaining) if own is None else own for own in in_parts]


def _with_images(messages: list[Message], count: int) -> list[Message]:
    """Put an image part at each mark, as verl does, or with no marks, all before the user's first text, as TRL does."""
    marks = sum(message["content"].count(IMAGE_MARK) for message in messages)
    if marks == count:
        return [message | {"content": _content(_split_at_marks(message["content"]))} for message in messages]
    if marks:
        raise ValueError(f"its text has {marks} {IMAGE_MARK} mark(s), but it has {count} image(s)")
    for place, message in enumerate(messages):
        if message["role"] == "user":
            content = _content([_IMAGE] * count + as_parts(message["content"]))
            return [*messages[:place], message | {"content": content}, *messages[place + 1 :]]
    raise ValueError(f"it has an image, but no message of the user's and no {IMAGE_MARK} mark to say where that goes")


def _split_at_marks(text: str) -> list[dict[str, Any]]:
    return [part for piece in text.split(IMAGE_MARK) for part in (_IMAGE, *as_parts(piece))][1:]
