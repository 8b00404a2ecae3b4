import asyncio
import inspect
import random

import pytest

import tailrace.queue as tq
from tests.queue.common import eventually, kibibytes, rows, take, waiting


def test_every_call_has_a_twin_with_its_signature():
    calls = [(tq.Client, name) for name in vars(tq.Client) if not name.startswith(("_", "async_")) and name != "close"]
    for owner, name in calls + [(tq, name) for name in tq.__all__ if name.startswith("kv_")]:
        async_version = getattr(owner, f"async_{name}")
        assert inspect.iscoroutinefunction(async_version)
        assert inspect.signature(async_version) == inspect.signature(getattr(owner, name))


def test_hundreds_of_waits_hold_up_neither_the_loop_nor_each_other(client):
    async def main():
        waits = [asyncio.create_task(client.async_get_meta(["x"], 1, "p")) for _ in range(200)]
        await asyncio.to_thread(waiting, client, 200)
        await client.async_put(rows(x=range(200)), partition_id="p")
        meta = tq.BatchMeta.concat(await asyncio.gather(*waits))
        data = await client.async_get_data(meta)
        await client.async_clear_samples(meta)
        return data["x"].tolist()

    assert sorted(asyncio.run(main())) == list(range(200))
    assert client.get_stats()["bytes"] == 0


@pytest.mark.parametrize("lease", [{}, {"lease_s": 600, "max_attempts": 1}])
def test_a_cancelled_wait_loses_no_row(client, lease):
    rng, seen = random.Random(0), []

    async def main():
        for value in range(200):
            call = asyncio.create_task(client.async_get_meta(["x"], 1, "p", task_name="t", **lease))
            put = asyncio.create_task(client.async_put(rows(x=[value]), partition_id="p"))
            await asyncio.sleep(rng.choice([0, 0.0002, 0.001, 0.003]))
            call.cancel()
            await put
            try:
                seen.extend((await call).global_indexes)
            except asyncio.CancelledError:
                continue

    asyncio.run(main())
    assert len(seen) < 200
    assert sorted(seen + take(client, 200 - len(seen)).global_indexes) == list(range(200))


def test_a_put_that_is_cancelled_while_it_waits_does_not_happen(start):
    _, client = start(capacity_bytes="64KiB")
    first = client.put(kibibytes(60), partition_id="p")

    async def main():
        call = asyncio.create_task(client.async_put(kibibytes(60), partition_id="p"))
        await asyncio.to_thread(waiting, client)
        call.cancel()

    asyncio.run(main())
    client.clear_samples(first)
    eventually(lambda: client.get_stats()["waiting"] == 0)
    assert (client.get_stats()["rows"], client.get_stats()["bytes"]) == ({"p": 0}, 0)
