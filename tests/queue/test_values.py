import datetime
import decimal
import random
import uuid

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

import tailrace.queue as tq
from tests.queue.common import jagged, stack


def round_trip(client, column, size):
    return client.get_data(client.put(TensorDict({"x": column}, batch_size=[size]), partition_id="p"))


TENSORS = {
    "ragged": jagged(torch.arange(3), torch.arange(0), torch.arange(5)),
    "one ragged row": jagged(torch.arange(4.0)),
    "ragged matrices": jagged(torch.ones(2, 3), torch.zeros(1, 3)),
    "ragged in its last dimension": jagged(torch.rand(3, 2), torch.rand(3, 5)),
    "ragged with holes": torch.nested.narrow(
        torch.rand(2, 9), 1, torch.tensor([1, 3]), torch.tensor([2, 4]), torch.jagged
    ),
    "empty matrices": jagged(torch.ones(2, 0), torch.ones(3, 0)),
    "complex": torch.tensor([[1 + 2j]]).conj(),
    "large": torch.rand(3, 50_001).half(),
    "dense": torch.arange(24, dtype=torch.int32).view(2, 3, 4),
    "empty": torch.empty(2, 0),
    "one element": torch.arange(6).view(2, 3).T[:, :1],
    "scalar": torch.tensor([1.5, -2.0], dtype=torch.float64),
    "bf16": torch.tensor([[1.0, 2.015625, -3.0]], dtype=torch.bfloat16),
    "bool": torch.tensor([[True, False], [False, False]]),
    "transposed": torch.arange(12).view(3, 4).T,
    "expanded": torch.tensor([[7], [8]]).expand(2, 3),
    "with gradient": torch.ones(2, 2, requires_grad=True) * 3,
}


@pytest.mark.parametrize("name", TENSORS)
def test_dtype_shape_and_content_survive(client, name):
    rows = TENSORS[name].unbind()
    column = round_trip(client, TENSORS[name], len(rows))["x"]
    assert column.is_nested == (name != "scalar")
    for index, (got, row) in enumerate(zip(column.unbind(), rows, strict=True)):
        torch.testing.assert_close(got, row, rtol=0, atol=0)
        torch.testing.assert_close(column[index], row, rtol=0, atol=0)


@pytest.mark.parametrize(
    "rows", [[b"\0\xff", b""], [b"one"], ["é", "é"], [[1, 2], [3, 4]], [[]], [{"a": [1, None], 2: b"x"}, None, 1.5]]
)
def test_plain_values_survive(client, rows):
    data = round_trip(client, stack(*rows), len(rows))
    assert isinstance(data.get("x"), NonTensorStack)
    assert data.get("x").tolist() == rows
    assert [data["x"][index] for index in range(len(rows))] == rows


def test_one_plain_value_goes_to_every_row(client):
    assert list(round_trip(client, "same", 2)["x"]) == ["same", "same"]


@pytest.mark.parametrize(
    ("whole", "expected"),
    [(["a", "b"], ["a", "b"]), ([[1], {"n": 2}], [[1], {"n": 2}]), ([1, 2, 3], [[1, 2, 3]] * 2), ("ab", ["ab"] * 2)],
)
def test_a_wrapped_list_as_long_as_the_batch_has_a_value_for_each_row(client, whole, expected):
    assert list(round_trip(client, NonTensorData(whole, batch_size=[2]), 2)["x"]) == expected


def test_the_values_of_a_parquet_row_survive(client):
    moment = datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC)
    value = [moment, moment.replace(tzinfo=None), moment.date(), moment.time(), datetime.timedelta(1, 2)]
    value += [decimal.Decimal("1.10"), uuid.UUID(int=5), {1, ("a", 2)}, {np.int64(1): bytearray(b"a")}]
    assert round_trip(client, stack(value), 1)["x"][0] == value


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "1", "P", "F"])
def test_an_image_in_a_prompt_survives(client, mode):
    pillow = pytest.importorskip("PIL.Image")
    image = pillow.fromarray(np.random.default_rng(0).integers(0, 255, (3, 5, 3), np.uint8)).convert(mode)
    got = round_trip(client, stack([{"type": "image", "image": image}]), 1)["x"][0][0]["image"]
    assert (got.mode, got.size, got.convert("RGBA").tobytes()) == (mode, (5, 3), image.convert("RGBA").tobytes())


def test_tensors_that_cannot_be_jagged_come_back_one_by_one(client):
    rows = [torch.ones(2, 3), torch.ones(2, 4), torch.arange(2)]
    torch.testing.assert_close(list(round_trip(client, stack(*rows), 3)["x"]), rows)


@pytest.mark.parametrize("column", [stack(range(2)), stack([object()]), stack(2**70), TensorDict({"y": [1]}, [1])])
def test_other_values_are_refused_by_field_name(client, column):
    with pytest.raises(TypeError, match="field 'x'"):
        round_trip(client, column, 1)


ARRAYS = [
    np.arange(6, dtype=">i2").reshape(2, 3).T,
    np.empty((0, 3)),
    np.array(2.5),
    np.float32(1.5),
    np.array(["é", "long"]),
    np.array(["2020-01-01"], "M8[D]"),
    np.array([[{"a": 1}], [None]], object),
]


@pytest.mark.parametrize("array", ARRAYS, ids=repr)
def test_numpy_values_survive(client, array):
    got = round_trip(client, stack(array, None), 2)["x"][0]
    assert type(got) is type(array)
    np.testing.assert_array_equal(got, array, strict=True)


def test_an_array_of_text_has_a_value_for_each_row(client):
    assert list(round_trip(client, np.array(["a", "b"], object), 2)["x"]) == ["a", "b"]


def test_tensors_and_tuples_survive_inside_values(client):
    value = {
        "image": [torch.arange(3, dtype=torch.uint8), torch.rand(2, 2).bfloat16()],
        "size": (2, (3, torch.tensor(4))),
    }
    got = round_trip(client, stack(value), 1)["x"][0]
    torch.testing.assert_close(got, value, rtol=0, atol=0)
    assert type(got["size"][1]) is tuple


@pytest.mark.parametrize("seed", range(10))
def test_any_choice_of_rows_from_any_puts_comes_back_right(server, seed):
    rng, known, parts = random.Random(seed), [], []
    with tq.Client(server.address, shared_memory=bool(seed % 2)) as client:
        for _ in range(5):
            tensors = [torch.rand(rng.choice([0, 1, 30, 20_000])) for _ in range(rng.randint(1, 3))]
            tensors = [tensor for tensor in tensors for _ in range(rng.choice([1, 1, 4]))]
            column = jagged(*tensors) if rng.random() < 0.8 else stack(*tensors)
            parts.append(
                client.put(
                    TensorDict({"x": column, "n": torch.arange(len(tensors)) + len(known)}, [len(tensors)]),
                    partition_id="p",
                )
            )
            known += tensors
        meta = tq.BatchMeta.concat(parts, validate=False)
        for chosen in (range(len(known)), rng.choices(range(len(known)), k=9)):
            data, each = (read(meta.select_samples(chosen)) for read in (client.get_data, client.get_rows))
            assert data["n"].tolist() == [row["n"] for row in each] == list(chosen)
            for got in (list(data["x"].unbind()), [row["x"] for row in each]):
                torch.testing.assert_close(got, [known[row] for row in chosen], rtol=0, atol=0)


def test_a_jagged_field_behaves_as_torchs_own(client):
    column = round_trip(client, TENSORS["ragged"], 3)["x"]
    assert column.to_padded_tensor(-1).tolist() == [[0, 1, 2, -1, -1], [-1] * 5, [0, 1, 2, 3, 4]]
    assert (column.float() * column + 1).sum(1).tolist() == [8, 0, 35]
    assert (column.offsets().tolist(), column.values().shape) == ([0, 3, 3, 8], (8,))
