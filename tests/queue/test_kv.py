import asyncio

import numpy as np
import pytest
import torch

import tailrace.queue as tq
from tests.queue.common import rows


@pytest.fixture(autouse=True)
def default_queue(init):
    init()


def test_a_key_gathers_fields_and_tags():
    tq.kv_put(
        "a", "p", {"tokens": torch.arange(3), "text": "hi", "array": np.arange(2.0)}, tag={"n": 1, "state": "new"}
    )
    meta = tq.kv_put("a", "p", {"reward": torch.tensor(0.5)}, tag={"state": np.int64(2)})
    assert meta == tq.KVBatchMeta(["a"], [{"n": 1, "state": 2}], "p", ["array", "reward", "text", "tokens"])
    data = tq.kv_batch_get("a", "p")
    assert (data["tokens"][0].tolist(), data["text"][0], data["reward"].tolist()) == ([0, 1, 2], "hi", [0.5])
    assert data["array"][0].tolist() == [0, 1]
    assert list(tq.kv_batch_get_by_meta(meta, "text").keys()) == ["text"]


def test_missing_keys_and_fields_that_some_keys_lack_are_left_out():
    tq.kv_batch_put(["a", "b"], "p", rows(x=[1, 2]))
    tq.kv_batch_put(["c", "a"], "p", rows(x=[3, 4], y=[5, 6]))
    assert tq.kv_batch_get(["c", "nobody", "b", "a"], "p").to_dict().keys() == {"x"}
    assert tq.kv_batch_get(["c", "nobody", "b", "a"], "p")["x"].tolist() == [3, 2, 4]
    assert tq.get_client().kv_retrieve_keys([2, 0, 99], "p") == ["c", "a", None]


def test_a_cleared_key_starts_afresh():
    tq.kv_batch_put(["a", "b"], "p", rows(x=[1, 2]), [{"old": True}, {}])
    tq.kv_put("a", "q", tag={"only": "a tag"})
    old = tq.get_client().kv_retrieve_meta("a", "p")
    for _ in range(2):
        tq.kv_clear("a", "p")
    assert tq.kv_list() == {"p": {"b": {}}, "q": {"a": {"only": "a tag"}}}
    assert tq.kv_put("a", "p", {"y": 1}) == tq.KVBatchMeta(["a"], [{}], "p", ["y"])
    with pytest.raises(tq.RowGone):
        tq.get_client().get_data(old)


def test_concurrent_puts_to_one_key_make_one_row():
    async def main():
        await asyncio.gather(*(tq.async_kv_put("a", "p", {f"f{n}": n}, {f"t{n}": n}) for n in range(20)))
        return await tq.async_kv_list("p"), await tq.async_kv_batch_get("a", "p")

    tags, data = asyncio.run(main())
    assert (len(tags["p"]["a"]), len(data.keys()), tq.get_client().get_stats()["rows"]) == (20, 20, {"p": 1})


def test_a_kv_batch_shares_nothing_with_its_parts():
    meta = tq.KVBatchMeta(list("abc"), [{"n": [n]} for n in range(3)], "p", ["x"], {"info": [1]})
    assert tq.KVBatchMeta.concat(meta.chunk(4)) == meta
    part = meta.select_keys(["c", "a"])
    part.reorder([1, 0])
    assert (part.keys, part.tags) == (["a", "c"], [{"n": [0]}, {"n": [2]}])
    for changed in (part.tags[0]["n"], part.fields, part.extra_info["info"]):
        changed.clear()
    assert (meta.tags[0], meta.fields, meta.extra_info) == ({"n": [0]}, ["x"], {"info": [1]})


def test_mistakes_are_named_and_make_no_key():
    for call, message in [
        (lambda: tq.kv_batch_get("a", "p"), "not found"),
        (lambda: tq.kv_put("a", "p"), "at least one"),
        (lambda: tq.kv_put("a", "p", {"x": 1}, data_parser=lambda _: {}), "data_parser"),
        (lambda: tq.kv_batch_put(["a"], "p", rows(x=[1, 2])), "does not match"),
        (lambda: tq.kv_batch_put(["a", "a"], "p", rows(x=[1, 2])), "duplicated"),
        (lambda: tq.kv_batch_get_by_meta(tq.KVBatchMeta(["a"], [{}], "p", ["x"]), "y"), "not found in the metadata"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="cannot be metadata"):
        tq.kv_put("a", "p", tag={"payload": object()})
    assert tq.kv_list() == {}


def test_a_key_with_only_a_tag_has_no_data(init):
    init()
    tq.kv_put("a", "p", tag={"state": "new"})
    with pytest.raises(ValueError, match="no field is ready"):
        tq.kv_batch_get("a", "p")
