from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import msgspec
import pytest

from tailrace.system.values import MAX_DEPTH, pack, unpack

PLAIN = [None, True, 0, -(10**40), 0.1, -0.0, 18.0, "é", [1, [None]], {"$ref": {"a": []}}]
RICH = [
    float("nan"),
    float("-inf"),
    Decimal("1.50"),
    Decimal("0.12345678901234567890123456789012345678"),
    b"\xff\x00",
    date(2024, 1, 2),
    datetime(2024, 1, 2, 3, 4, 5, 6),
    datetime(2024, 1, 2, tzinfo=UTC),
    time(3, 4),
    timedelta(days=-(10**6), microseconds=1),
    UUID(int=7),
    {1: b"a", date(2024, 1, 2): 2},
    pack(Decimal(1)),
]


@pytest.mark.parametrize("value", PLAIN + RICH, ids=repr)
def test_a_packed_value_survives_json(value):
    nested = {"a": [value]}
    assert repr(unpack(msgspec.json.decode(msgspec.json.encode(pack(nested))))) == repr(nested)


def test_plain_json_is_its_own_packed_form():
    assert pack(PLAIN) == PLAIN


def test_nesting_has_a_limit():
    value = 1
    for _ in range(MAX_DEPTH):
        value = [value]
    assert unpack(pack(value)) == value
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        pack([value])
