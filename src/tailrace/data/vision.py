"""What a prompt needs of a model that may take images. A prompt with none needs no `vision` extra."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tailrace.model.images import Size
from tailrace.model.loading import read_config
from tailrace.model.processor import Processor, why_no_images

_MEDIA_TOKEN = re.compile(r"(image|video|audio|vision|[be]o[ia])(_start|_end)?_token_(id|index)")


class Vision:
    """`tokens` spells each token that stands for an image, a video or a sound, or that opens or closes one."""

    def __init__(self, folder: Path, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._folder, self._options = folder, options
        config = read_config(folder)
        self.refusal = why_no_images(config)
        ids = {id for name, id in config.to_dict().items() if _MEDIA_TOKEN.fullmatch(name) and isinstance(id, int)}
        added = tokenizer.added_tokens_decoder
        self.tokens: list[str] = [added[id].content for id in sorted(ids) if id in added]

    @cached_property
    def processor(self) -> Processor:
        return Processor(self._folder, self._options)

    def expand(self, text: str, sizes: Sequence[Size]) -> str:
        """Replace each placeholder that a chat template wrote with the text that stands for an image of that size."""
        first, *rest = text.split(self.processor.placeholder)
        if len(rest) != len(sizes):
            raise ValueError(
                f"it has {len(sizes)} image(s), but the chat template writes {self.processor.placeholder} "
                f"{len(rest)} time(s). It may show only those of the user's messages"
            )
        pieces = (self.processor.expansion(*size) + after for size, after in zip(sizes, rest, strict=True))
        return first + "".join(pieces)
