"""What programs that were written for TransferQueue rely on. Each expected value is what its 0.1.11 gives."""

import numpy as np
import pytest
import torch
from packaging.version import Version
from tensordict import TensorDict

import tailrace.queue as tq
from tests.queue.common import jagged, rows, stack, take


class Heaviest(tq.BaseSampler):
    def sample(self, ready_indexes, batch_size, weights, partition, **_):
        known = partition.get_custom_meta(ready_indexes)
        scores = weights * np.array([known[row]["scores"].sum().item() for row in ready_indexes])
        chosen = list(np.array(ready_indexes)[np.argsort(-scores)[:batch_size]])
        return chosen, chosen


def test_the_version_is_that_of_the_interface(client):
    assert Version(tq.__version__) == Version("0.1.11")
    assert isinstance(client, tq.TransferQueueClient)


def test_a_sampler_is_given_arrays_as_arrays(start):
    _, client = start(sampler=Heaviest)
    client.put(rows(x=[1, 2, 3]), partition_id="p", custom_meta=[{"scores": torch.ones(n)} for n in (1, 2, 3)])
    meta = take(client, 2, sampling_config={"weights": np.array([9.0, 1.0, 2.0])})
    assert client.get_data(meta)["x"].tolist() == [1, 3]


def test_tags_keep_their_arrays_through_a_checkpoint(init, tmp_path):
    init()
    tag = {"ids": np.arange(3), "nested": [torch.ones(2).bfloat16()]}
    torch.testing.assert_close(tq.kv_put("a", "p", {"x": 1}, tag).tags, [tag])
    tq.save_checkpoint(tmp_path)
    tq.load_checkpoint(tmp_path)
    meta = tq.get_client().kv_retrieve_meta("a", "p")
    meta.custom_meta[0]["ids"][0] = tag["ids"][0] = 7
    tq.get_client().put(rows(y=[2]), meta)
    torch.testing.assert_close(tq.kv_list("p"), {"p": {"a": tag}})
    assert isinstance(tq.kv_list("p")["p"]["a"]["ids"], np.ndarray)


def test_keys_and_names_may_come_from_numpy(init):
    init()
    keys, partition = np.array(["a", "b"]), np.str_("p")
    tq.kv_batch_put(keys, partition, rows(x=[1, 2]))
    assert tq.kv_batch_get(list(keys[::-1]), partition)["x"].tolist() == [2, 1]


def test_a_scalar_is_described_as_one_element(client):
    assert client.put(rows(x=[1, 2]), partition_id="p").get_shapes("x") == take(client, 2).get_shapes("x") == [(1,)] * 2


def test_what_a_data_parser_returns_is_stored(client):
    def parse(fields):
        assert (type(fields["n"]), type(fields["ragged"]), fields["size"]) == (torch.Tensor, list, ["1", "3"])
        fields["size"] = [torch.ones(int(size)) for size in fields["size"]]
        return fields

    data = TensorDict({"n": torch.arange(2), "ragged": jagged(torch.ones(1), torch.ones(2)), "size": stack(*"13")}, [2])
    stored = client.get_data(client.put(data, partition_id="p", data_parser=parse))
    assert [len(row) for name in ("ragged", "size") for row in stored[name].unbind()] == [1, 2, 1, 3]
    assert list(data["size"]) == ["1", "3"]


@pytest.mark.parametrize("result", [None, {"y": [1, 2]}, {"x": [1]}])
def test_a_data_parser_must_keep_the_fields_and_the_rows(client, result):
    with pytest.raises((TypeError, ValueError), match="data_parser"):
        client.put(rows(x=[1, 2]), partition_id="p", data_parser=lambda _: result)
    assert client.get_partition_list() == []
