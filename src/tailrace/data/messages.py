"""Turn a row's prompt into chat messages. One that cannot be understood raises ValueError."""

import re
from typing import Any

from tailrace.data.cells import as_json, as_nested, as_text

Message = dict[str, Any]

_SHAREGPT_ROLES = {"system": "system", "human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}
_ASSISTANT_ROLES = {"assistant", "gpt", "model"}
# Text is taken for JSON by how it begins, so that broken JSON and Python's repr are refused, and not trained on.
_TURN = rf"""["']role["']\s*:|["']from["']\s*:\s*["'](?i:{"|".join(_SHAREGPT_ROLES)})["']"""
_LIST_AS_TEXT = re.compile(rf"""\s*\[\s*\{{(?=\s*["']).*?(?:{_TURN})""", re.DOTALL)
_OBJECT_AS_TEXT = re.compile(
    r"""\s*\{\s*["'](?:(?:role|from)["']\s*:\s*["'](?:system|user|human)["']|(?:messages|conversations)["']\s*:\s*\[)"""
)


def as_messages(value: Any, column: str) -> list[Message]:
    if not isinstance(value, list | dict):
        value = as_text(value) or ""
    if isinstance(value, bytes):
        raise ValueError(f"{column!r} is not UTF-8 text: {value[:40]!r}")
    is_text = isinstance(value, str)
    if isinstance(value, dict) or (is_text and _OBJECT_AS_TEXT.match(value) and value.rstrip().endswith("}")):
        raise ValueError(f"{column!r} must be text or a list of messages, not one object: {value!r:.80}")
    if is_text:
        value = as_nested(value, column, list) if _LIST_AS_TEXT.match(value) else [{"role": "user", "content": value}]
    messages = [_message(message) for message in as_json(value)]
    if not any(message["content"].strip() for message in messages):
        raise ValueError(f"no prompt in {column!r} (data.prompt_key)")
    return messages


def ends_with_assistant(messages: list[Message]) -> bool:
    return messages[-1]["role"].strip().casefold() in _ASSISTANT_ROLES


def _message(message: Any) -> Message:
    match message:
        case {"role": str(), "content": str()}:
            return dict(message)
        case {"role": str(), "content": list(parts)}:
            return {**message, "content": "".join(map(_text_part, parts))}
        case {"role": str(), "tool_calls": list()} if "content" not in message:
            return {**message, "content": ""}
        case {"from": str(speaker), "value": str(text)}:
            if speaker.casefold() not in _SHAREGPT_ROLES:
                raise ValueError(f"a ShareGPT turn must be from {', '.join(_SHAREGPT_ROLES)}, not {speaker!r:.80}")
            return {"role": _SHAREGPT_ROLES[speaker.casefold()], "content": text}
    raise ValueError(f"a message needs a 'role' and text as its 'content', not {message!r:.80}")


def _text_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(f"only text prompts are supported, not {part!r:.80}")
