"""A logged group as the page shows it."""

import base64
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tailrace.group import Entry
from tailrace.model.chat import as_parts
from tailrace.rundir.samples import IMAGES, Sample, SampleResponse

_THUMBNAIL = re.compile(r"[0-9a-f]{32}\.jpg")


class Message(msgspec.Struct):
    """A message of an agent's episode. The rest of its fields are those of an `Entry`."""

    role: str
    text: str
    reasoning: str
    calls: list[str]
    parent: int | None
    tokens: int
    temperature: float | None
    truncated: bool
    fork: str | None


class Response(msgspec.Struct):
    place: int
    """Its index in its group."""
    pieces: list[tuple[int | None, str]]
    """Text, with the version that sampled it."""
    conversation: list[Message]
    """An agent's episode has this in place of `pieces`."""
    versions: list[tuple[int, int]]
    tokens: int
    truncated: bool
    reward: float | None
    extras: dict[str, float]
    unscored: bool
    problem: str | None
    notes: dict[str, str]
    given: str | None
    """What to call a response that the data gives."""


class Group(msgspec.Struct):
    step: int
    offset: int
    """Where its line begins in the step's file. With the step, that tells it from every other group."""
    row: int
    data_source: str
    prompt: str
    ground_truth: str
    images: list[str]
    rewards: list[float | None]
    """Those of all its responses, even where `responses` has only one."""
    responses: list[Response]

    @classmethod
    def of(cls, sample: Sample, step: int, offset: int) -> "Group":
        truth = sample.ground_truth
        if not isinstance(truth, str):
            truth = "" if truth is None else msgspec.json.encode(truth).decode()
        return cls(
            step=step,
            offset=offset,
            row=sample.row,
            data_source=sample.data_source,
            prompt=sample.prompt,
            ground_truth=truth,
            images=sample.images,
            rewards=[response.reward for response in sample.responses],
            responses=[_response(sample, place) for place in range(len(sample.responses))],
        )


def is_unscored(response: SampleResponse) -> bool:
    return response.reward is None or response.imputed or response.problem is not None


def searched_text(response: SampleResponse) -> str:
    """Return the text that a search looks through, which is what the page shows. `search.js` has the same rule."""
    if response.episode is None or not response.episode.conversation:
        return response.text
    messages = map(_message, response.episode.conversation)
    return "\n".join(text for each in messages for text in (each.reasoning, each.text, *each.calls) if text)


def thumbnails(folder: Path, groups: Iterable[Group]) -> dict[str, str]:
    """Return the groups' images by name, each a JPEG in Base64. One whose file is gone is left out."""
    found = {}
    for name in sorted({name for group in groups for name in group.images}):
        file = folder / IMAGES / name
        # The name comes from a file, so it is not trusted to stay in the folder.
        if _THUMBNAIL.fullmatch(name) and file.is_file() and not file.is_symlink():
            found[name] = base64.b64encode(file.read_bytes()).decode()
    return found


def _response(sample: Sample, place: int) -> Response:
    response = sample.responses[place]
    conversation = list(map(_message, response.episode.conversation)) if response.episode else []
    given = None
    if not response.versions and response.reward is None and not response.problem and not response.episode:
        is_pair = len(sample.responses) == 2 and not any(each.spans for each in sample.responses)
        given = ("chosen", "rejected")[place] if is_pair else "given"  # texts to distil on have spans, and no order
    return Response(
        place=place,
        pieces=[] if conversation else _pieces(response),
        conversation=conversation,
        versions=response.versions,
        tokens=response.tokens,
        truncated=response.truncated,
        reward=response.reward,
        extras=response.extras,
        unscored=is_unscored(response),
        problem=response.problem,
        notes=response.notes,
        given=given,
    )


def _pieces(response: SampleResponse) -> list[tuple[int | None, str]]:
    """The text is cut here, since JavaScript counts characters differently."""
    pieces, start = [], 0
    for version, length in response.spans:
        pieces.append((version, response.text[start : start + length]))
        start += length
    if start < len(response.text):
        pieces.append((None, response.text[start:]))
    return pieces


def _message(entry: Entry) -> Message:
    message = entry.message
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return Message(
        message["role"],
        "".join(part.get("text", "[image]") for part in as_parts(message["content"])),
        message.get("reasoning_content", ""),
        [f"{each['name']}({msgspec.json.encode(each['arguments']).decode()})" for each in functions],
        entry.parent,
        entry.tokens,
        entry.temperature,
        entry.truncated,
        entry.fork,
    )
