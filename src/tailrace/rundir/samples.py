"""The lines of the files in samples/: groups as people read them. Their keys are a stored format."""

from typing import Any

import msgspec
import xxhash

from tailrace.group import Episode, Group, Response
from tailrace.model.images import thumbnail

IMAGES = "images"  # the folder in samples/ that has the thumbnails
THUMBNAIL_SIDE = 224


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
    notes: dict[str, str] = {}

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
    images: list[str] = []
    """The file in samples/images/ of each of the prompt's images."""
    thumbnails: dict[str, bytes] | msgspec.UnsetType = msgspec.UNSET
    """Those files, on their way to the run directory. No stored line has them."""

    @classmethod
    def of(cls, group: Group) -> "Sample":
        prompt, responses = group.prompt, list(map(SampleResponse.of, group.responses))
        thinking = any(response.starts_in_thoughts for response in group.responses)
        sample = cls(prompt.row, prompt.data_source, prompt.text, prompt.ground_truth, responses, thinking)
        if prompt.images:
            sample.images = [f"{xxhash.xxh3_128_hexdigest(image)}.jpg" for image in prompt.images]
            originals = dict(zip(sample.images, prompt.images, strict=True))
            sample.thumbnails = {name: thumbnail(image, THUMBNAIL_SIDE) for name, image in originals.items()}
        return sample
