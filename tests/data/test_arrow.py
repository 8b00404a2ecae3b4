from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from tailrace.errors import InputError
from tailrace.system.values import unpack

EXACT = Decimal("0.12345678901234567890123456789012345")
NOON = datetime(2024, 1, 2, 12)
STORED = {
    "text in bytes": (pa.array([b"Paris"]), "Paris"),
    "text in a dictionary of bytes": (pa.array([b"Paris"]).dictionary_encode(), "Paris"),
    "text in bytes of a fixed size": (pa.array([b"Paris"], pa.binary(5)), "Paris"),
    "bytes": (pa.array([b"\xff\x00"]), b"\xff\x00"),
    "bytes of which some are text": (pa.array([[b"a", b"\xff"]]), [b"a", b"\xff"]),
    "decimal": (pa.array([EXACT]), EXACT),
    "date": (pa.array([date(2024, 1, 2)]), date(2024, 1, 2)),
    "time": (pa.array([time(3, 4)], pa.time64("ns")), time(3, 4)),
    "timestamp": (pa.array([NOON], pa.timestamp("ns")), NOON),
    "zoned timestamp": (pa.array([NOON], pa.timestamp("ns", "UTC")), NOON.replace(tzinfo=UTC)),
    "nanoseconds": (pa.array([1], pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
    "duration": (pa.array([timedelta(hours=1)], pa.duration("ns")), timedelta(hours=1)),
    "big integer": (pa.array([2**64 - 1], pa.uint64()), 2**64 - 1),
    "not finite": (pa.array([[float("nan"), float("inf"), None]]), [float("nan"), float("inf"), None]),
    "float32": (pa.array([[0.1]], pa.list_(pa.float32())), [0.1]),
    "map": (pa.array([[(1, b"a"), (2, None)]], pa.map_(pa.int8(), pa.binary())), {1: "a", 2: None}),
    "nested": (pa.array([{"a": [{"b": b"c", "d": None}]}]), {"a": [{"b": "c", "d": None}]}),
}


@pytest.mark.parametrize("name", STORED)
def test_a_value_arrives_as_it_was_stored(name, save, read):
    values, expected = STORED[name]
    columns = {
        "prompt": [b"a"],
        "data_source": [b"sums"],
        "reward_model": pa.StructArray.from_arrays([values], ["ground_truth"]),
        "extra_info": pa.StructArray.from_arrays([values], ["value"]),
    }
    (prompt,) = read(save("a.parquet", pa.table(columns)), require_answer=False)
    assert (prompt.text, prompt.data_source) == ("a", "sums")
    assert repr(unpack(prompt.ground_truth)) == repr(unpack(prompt.extra_info)["value"]) == repr(expected)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([b"Paris"], "Paris"),
        (pa.array([0.1], pa.float32()), "0.1"),
        ([Decimal("180.00")], "180"),
        ([EXACT], str(EXACT)),
        ([date(2024, 1, 2)], "2024-01-02"),
        ([NOON], "2024-01-02T12:00:00"),
        (pa.array(["7"]).dictionary_encode(), "7"),
    ],
)
def test_a_plain_answer_becomes_text(answers, expected, save, read):
    path = save("a.parquet", pa.table({"prompt": ["a"], "answer": answers}))
    assert read(path)[0].ground_truth == read(path, require_answer=False)[0].ground_truth == expected


def test_a_built_in_scorer_gets_a_decimal_as_text(save, read):
    assert read(save("a.parquet", [{"prompt": "a", "reward_model": {"ground_truth": EXACT}}]))[0].ground_truth == str(
        EXACT
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"prompt": [b"a", b"\xff"]}, "'prompt' is not UTF-8 text"),
        ({"answer": [b"a", b"\xff"]}, "a built-in scorer needs text"),
        ({"day": pa.array([0, 2**30], pa.date32())}, "'day': "),
    ],
)
def test_a_value_that_cannot_be_used_is_refused_by_row(columns, message, save, load):
    with pytest.raises(InputError, match=rf"a\.parquet: row 2: {message}"):
        load(save("a.parquet", pa.table({"prompt": ["a", "b"], "answer": [1, 2]} | columns)))


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="Arrow has had a JSON type since version 19")
def test_a_column_of_the_json_type_is_parsed(save, read):
    columns = {"prompt": ["a"], "answer": pa.array(['[1, "b"]'], pa.json_())}
    assert read(save("a.parquet", pa.table(columns)))[0].ground_truth == [1, "b"]
