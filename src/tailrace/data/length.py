"""Tell that a text is far too long without tokenising all of it, which takes about 200 bytes for each character."""

from collections.abc import Callable

_SLICE = 2**17  # characters
_CUT_TOKENS = 128  # This many tokens may come from cutting words apart at a slice's ends.
# Only a tokenizer that throws text away gets more characters than this into a token.
_CHARACTERS_PER_TOKEN, _SPARE_CHARACTERS = 1024, 2**22


def most_characters(max_tokens: int) -> int:
    """Return the length past which a prompt is skipped unread."""
    return _SPARE_CHARACTERS + _CHARACTERS_PER_TOKEN * max_tokens


def far_too_long(text: str, max_tokens: int, encode: Callable[[str], list[int]]) -> bool:
    """False means that the text may fit, and is safe to tokenise.

    Characters alone cannot tell a long prompt from one that fits, since a token may hold hundreds. So slices are
    tokenised until they have twice the limit, which leaves room for a text that is tokenised differently in pieces.
    """
    if len(text) <= _SLICE:
        return False
    if len(text) > most_characters(max_tokens):
        return True
    tokens = 0
    for start in range(0, len(text), _SLICE):
        tokens += max(0, len(encode(text[start : start + _SLICE])) - _CUT_TOKENS)
        if tokens > 2 * max_tokens:
            return True
    return False
