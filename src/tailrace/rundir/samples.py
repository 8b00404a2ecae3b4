"""The lines of the files in samples/: groups as people read them. Their keys are a stored format."""

from typing import Any

import msgspec

from tailrace.group import Episode, Group, Response


class SampleResponse(msgspec.Struct):
    """The fields mean what those of `Response` do."""

    text: str
    tokens: int
    truncated: bool
    versions: list[tuple[int, int]]
    reward: float | None = None
    extras: dict[str, float] = {}
    problem: str | None = None
    episode: Episode | None = None
    spans: list[tuple[int | None, int]] = []
    imputed: bool = False

    @classmethod
    def of(cls, response: Response) -> "SampleResponse":
        same = {name: getattr(response, name) for name in cls.__struct_fields__ if name != "tokens"}
        return cls(tokens=response.length, **same)


class Sample(msgspec.Struct):
    row: int
    data_source: str
    prompt: str
    ground_truth: Any
    responses: list[SampleResponse] = msgspec.field(name="answers")
    starts_in_thoughts: bool = False

    @classmethod
    def of(cls, group: Group) -> "Sample":
        prompt, responses = group.prompt, list(map(SampleResponse.of, group.responses))
        thinking = any(response.starts_in_thoughts for response in group.responses)
        return cls(prompt.row, prompt.data_source, prompt.text, prompt.ground_truth, responses, thinking)
