"""The model's tokens back into text."""

from collections.abc import Collection, Iterable
from os.path import commonprefix
from typing import Any

TAIL_TOKENS = 16


class Decoder:
    """Only stop and padding tokens are left out. Other special tokens, such as `<think>`, are part of what was said.

    Any thread may use it, also while another one encodes with the same tokenizer.
    """

    def __init__(self, tokenizer: Any, stop_tokens: Collection[int]) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._left_out = {*stop_tokens, tokenizer.pad_token_id}

    def __call__(self, tokens: list[int]) -> str:
        # A model often has more rows than its tokenizer has tokens. Such an id is trained on, but it spells nothing.
        kept = [token for token in tokens if token not in self._left_out]
        return self._backend.decode_batch([kept], skip_special_tokens=False)[0]  # `decode` would hold the GIL

    def tail(self, tokens: list[int]) -> str:
        """Decode the last few tokens."""
        return self(tokens[-TAIL_TOKENS:])

    def after(self, context: list[int], tokens: list[int]) -> str:
        """Decode tokens as a continuation. By themselves, they would lose a leading space with some tokenizers."""
        return self(context + tokens)[len(self(context)) :]

    def offsets(self, tokens: list[int], text: str, ends: Iterable[int]) -> list[int]:
        """For each of the ascending `ends`, count the characters of `text` that `tokens[:end]` complete.

        Each stretch between two ends is decoded after the one before it and no more, so the time is linear.
        """
        offsets = []
        context = start = offset = 0  # `tokens[:start]` spell `text[:offset]`
        for end in ends:
            piece = self.after(tokens[context:start], tokens[start:end])
            if piece.endswith("\ufffd") and not text.startswith(piece, offset):  # it ends inside a character
                offsets.append(offset + len(commonprefix([piece, text[offset : offset + len(piece)]])))  # noqa: RUF071
                continue
            if piece:
                context, start, offset = start, end, min(offset + len(piece), len(text))
            offsets.append(offset)
        return offsets
