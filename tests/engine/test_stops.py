"""Stop strings, against decoding the whole text after each token."""

import random

import pytest

from tailrace.data.decoder import Decoder
from tailrace.engine.stops import StopStrings
from tests import tiny


def stopping_place(stops, context, tokens):
    scanner = stops.scanner(context)
    return next((place for place, token in enumerate(tokens) if scanner.stops_at(token)), None)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_it_stops_at_the_first_token_that_completes_a_string(kind):
    tokenizer, draw, places = tiny.byte_tokenizer(kind), random.Random(0), set()
    tokenizer.add_tokens(["<a€b>"])
    decode, pieces = Decoder(tokenizer, {0, 2}), ["a", "b", " ", "\n", "é", "€", "😀", "<a€b>"]
    for _ in range(300):
        stops = StopStrings(tuple("".join(draw.choices(pieces[:-1], k=draw.randint(2, 3))) for _ in range(2)), decode)
        context, tokens = tokenizer.encode("x" + stops.strings[0]), []
        for token in tokenizer.encode("".join(draw.choices(pieces, k=60))):
            tokens += [token, *[999] * draw.choice([0] * 20 + [20])]  # an id past the tokenizer spells nothing
        texts = (decode.after(context, tokens[: end + 1]) for end in range(len(tokens)))
        expected = next((end for end, text in enumerate(texts) if any(s in text for s in stops.strings)), None)
        assert stopping_place(stops, context, tokens) == expected
        places.add(expected)
    assert None in places and len(places) > 50


def test_a_string_may_end_in_a_token_that_goes_on_into_half_a_character():
    def decode(tokens):
        return b"".join([b"x", b"a.\xe2", b"\x82\xaca.\xe2"][token] for token in tokens).decode(errors="replace")

    assert stopping_place(StopStrings(("a.",), decode), [0], [0, 1]) == 1
    assert stopping_place(StopStrings((".€a" * 52,), decode), [0], [1] + [2] * 99) == 52


@pytest.mark.parametrize("text", ["é€ text", "\U0001f600"])
def test_the_work_for_a_token_does_not_grow_with_the_response(text):
    tokenizer, decoded = tiny.byte_tokenizer(), []
    decode = Decoder(tokenizer, ())
    stops = StopStrings(("never",), lambda tokens: decoded.append(len(tokens)) or decode(tokens))
    tokens = tokenizer.encode(text)[1:] * 500  # the second is then not UTF-8 at all
    assert stopping_place(stops, [9], tokens) is None
    assert max(decoded) <= 32 and len(decoded) < 1.5 * len(tokens)


def test_the_string_that_is_complete_first_is_the_one_found():
    stops = StopStrings(("abcd", "bc", "c"), str)
    assert (stops.find("xabcd"), stops.find("xab")) == ((2, 4), None)
