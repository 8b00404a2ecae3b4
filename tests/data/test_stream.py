from itertools import islice

import msgspec
import pytest

from tailrace.data import Position, PromptStream
from tailrace.data.stream import check_weights
from tailrace.errors import InputError


@pytest.fixture
def prompts(save, load):
    """Six rows, of which 2 and 5 are overlong."""
    return load(
        save("a.jsonl", [{"prompt": text, "answer": 1} for text in ["a", "b", "long", "c", "d", "long"]]), max_tokens=7
    )


def drain(stream, count=None):
    return [(prompt.row, epoch) for prompt, epoch in islice(iter(stream.next, None), count)]


def test_file_order_skips_overlong_rows(prompts):
    stream = PromptStream(prompts, seed=0, shuffle=False, epochs=2)
    assert drain(stream) == [(row, epoch) for epoch in (0, 1) for row in (0, 1, 3, 4)]
    assert (stream.next(), stream.overlong, stream.position) == (None, 4, Position(2, 0))


def test_exhausted_looks_past_overlong_rows(prompts):
    stream = PromptStream(prompts, seed=0, shuffle=False, epochs=1)
    drain(stream, 3)
    assert not stream.exhausted
    assert drain(stream, 1) == [(4, 0)]
    assert stream.exhausted
    assert stream.overlong == 2


def test_each_seed_and_epoch_has_its_own_permutation(save, load):
    prompts = load(save("a.jsonl", [{"prompt": "same", "answer": 1}] * 20))
    orders = set()
    for seed in (0, 1, -1):
        stream = PromptStream(prompts, seed=seed, shuffle=True, epochs=None)
        orders |= {tuple(row for row, _ in drain(stream, 20)) for _ in range(3)}
        assert not stream.exhausted
    assert len(orders) == 9
    assert all(sorted(order) == list(range(20)) for order in orders)


@pytest.mark.parametrize("look_ahead", [False, True])
def test_resuming_anywhere_gives_the_rest(prompts, look_ahead):
    settings = {"seed": 3, "shuffle": True, "epochs": 3}
    whole = drain(PromptStream(prompts, **settings))
    for taken in range(len(whole) + 1):
        stream = PromptStream(prompts, **settings)
        first = drain(stream, taken)
        if look_ahead:
            assert stream.exhausted == (taken == 12)
        assert first + drain(PromptStream(prompts, **settings, start=stream.position)) == whole


def test_resuming_reads_no_earlier_row(prompts, monkeypatch):
    asked, get = [], prompts.get
    monkeypatch.setattr(prompts, "get", lambda row: asked.append(row) or get(row))
    stream = PromptStream(prompts, seed=0, shuffle=False, epochs=None, start=Position(10**9, 3))
    assert not stream.exhausted
    assert (drain(stream, 1), asked) == ([(3, 10**9)], [3])


@pytest.fixture
def mixed(save, load):
    """Rows 0 to 3, of which 1 and 2 are overlong; 4 to 13; and 14 to 16."""
    texts = [["a", "long", "long", "b"], "cdefghijkl", "mno"]
    files = [save(f"{n}.jsonl", [{"prompt": text, "answer": 1} for text in own]) for n, own in enumerate(texts)]
    return load(*files, max_tokens=7)


@pytest.mark.parametrize("weights", [[3, 1, 1], [0.1, 0.7, 0.2], [1, 0, 2]])
def test_weights_are_the_shares_of_the_prompts_that_are_given(mixed, weights):
    taken = drain(PromptStream(mixed, seed=0, shuffle=True, epochs=None, weights=weights), 200)
    assert len(set(taken)) == 200  # as the ledger needs
    for weight, rows in zip(weights, [{0, 3}, set(range(4, 14)), {14, 15, 16}], strict=True):
        for count in range(200):
            assert abs(sum(row in rows for row, _ in taken[:count]) - count * weight / sum(weights)) < 1
        own = [(row, epoch) for row, epoch in taken if row in rows]
        assert [epoch for _, epoch in own] == [n // len(rows) for n in range(len(own))]
    tenfold = [10 * weight for weight in weights]
    assert taken == drain(PromptStream(mixed, seed=0, shuffle=True, epochs=None, weights=tenfold), 200)
    assert taken != drain(PromptStream(mixed, seed=1, shuffle=True, epochs=None, weights=weights), 200)


def test_a_weighted_epoch_is_as_long_as_the_entries_that_have_a_weight(mixed):
    stream = PromptStream(mixed, seed=0, shuffle=False, epochs=2, weights=[1, 0, 1])
    assert len(drain(stream)) + stream.overlong == 2 * (4 + 3)


def test_a_weighted_stream_resumes_anywhere(mixed):
    settings = {"seed": 3, "shuffle": True, "epochs": 2, "weights": [2, 1, 2]}
    whole = drain(PromptStream(mixed, **settings))
    for taken in range(len(whole) + 1):
        first = drain(stream := PromptStream(mixed, **settings), taken)
        if taken % 2:
            assert stream.exhausted == (taken == len(whole))
        stored = msgspec.json.decode(msgspec.json.encode(stream.position), type=Position)
        assert first + drain(PromptStream(mixed, **settings, start=stored)) == whole


def test_an_entry_with_no_prompt_gets_no_share(save, load):
    prompts = load(*(save(f"{text}.jsonl", [{"prompt": text, "answer": 1}]) for text in ("a", "long")), max_tokens=7)
    check_weights(prompts, ["first", "second"], [1, 0])
    with pytest.raises(InputError, match="gives second a share, but its rows are all skipped"):
        check_weights(prompts, ["first", "second"], [1, 1])
