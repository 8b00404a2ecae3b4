"""Finding the tool calls in what a model wrote."""

import re
from itertools import accumulate
from typing import Any

import msgspec

from tailrace.tools.messages import Call, Outcome

MOST_CALLS = 16  # in one turn
_DEEPEST = 100  # JSON that is nested far deeper overflows the stack of whoever handles it next

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FORM = 'a tool call must be JSON of the form {"name": ..., "arguments": {...}}'


def read_calls(said: str) -> list[Call | Outcome]:
    """Qwen's `<tool_call>{...}</tool_call>`, or a turn that is nothing but such an object (Llama 3) or a list of them
    (Mistral). A call that cannot be made comes back as the outcome that says so.

    `said` is what follows the turn's thoughts. Llama 3 and Mistral may announce their calls with a special token.
    """
    if _OPEN in said:
        calls = [_call(_json(part.partition(_CLOSE)[0])) for part in said.split(_OPEN)[1:]]
    else:
        found = _json(re.split(r"\[TOOL_CALLS\]|<\|python_tag\|>", said, maxsplit=1)[-1])
        objects = found if isinstance(found, list) else [found]
        meant = all(isinstance(o, dict) and "name" in o and {"arguments", "parameters"} & o.keys() for o in objects)
        calls = list(map(_call, objects)) if meant else []
    too_many = Outcome(f"only the first {MOST_CALLS} calls of a turn are made", problem="error")
    return calls if len(calls) <= MOST_CALLS else [*calls[:MOST_CALLS], too_many]


def _json(text: str) -> Any:
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", text))
    try:
        return msgspec.json.decode(text) if max(depths, default=0) <= _DEEPEST else None
    except msgspec.DecodeError:
        return None


def _call(found: Any) -> Call | Outcome:
    if isinstance(found, dict) and isinstance(name := found.get("name"), str):
        arguments = found.get("arguments", found.get("parameters", {}))
        if isinstance(arguments := _json(arguments) if isinstance(arguments, str) else arguments, dict):
            return Call(name, arguments)
    return Outcome(_FORM, problem="error")
