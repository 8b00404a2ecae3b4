import pytest
import torch
from tensordict import TensorDict

import tailrace.queue as tq
from tests.queue.common import jagged, stack


def fill(count, partition="p"):
    fields = {"x": torch.arange(count), "tokens": jagged(*(torch.arange(n + 1) for n in range(count)))}
    tq.get_client().put(TensorDict(fields | {"text": stack(*map(str, range(count)))}, [count]), partition_id=partition)


def loader(config, batch_size=4, micro=2, workers=0, ends=True, **options):
    dataset = tq.StreamingDataset(config, batch_size, micro, ["x", "tokens", "text"], "p", "train", 0, ends, **options)
    return tq.StreamingDataLoader(dataset, num_workers=workers)


def values(batches):
    return [data["x"].tolist() for data, _ in batches]


def test_micro_batches_match_their_metadata_and_can_be_replayed(init):
    batches = loader(init(), batch_size=4, micro=3)
    fill(8)
    for data, meta in batches:
        assert meta.global_indexes == data["x"].tolist() == [len(row) - 1 for row in data["tokens"].unbind()]
        assert list(data["text"]) == list(map(str, meta.global_indexes))
    assert (values(batches), len(batches.get_buffer())) == ([], 2)
    batches.reset()
    assert values(batches) == [[0, 1, 2], [3], [4, 5, 6], [7]]
    fill(4, "next")
    batches.step("next")
    assert values(batches) == [[0, 1, 2], [3]]


def test_a_rank_that_repeats_another_gets_every_batch(init):
    config = init({"controller": {"sampler": tq.RankAwareSampler, "polling_mode": True}})
    fill(8)
    assert values(loader(config)) == values(loader(config)) == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_share_the_rows(init):
    config = init(sampler="RankAwareSampler")
    fill(16)
    assert sorted(x for batch in values(loader(config, workers=2)) for x in batch) == list(range(16))


def test_an_empty_queue_is_not_a_finished_one(init):
    with pytest.raises(TimeoutError, match=r"task 'train' has waited .* for 4 rows"):
        next(iter(loader(init(), timeout_s=0.1)))


def test_a_queue_that_expects_its_rows_gives_a_short_last_batch(init):
    batches = iter(loader(init(expected_rows=5), micro=4))
    fill(4)
    assert next(batches)[0]["x"].tolist() == [0, 1, 2, 3]
    assert not tq.get_client().check_consumption_status("train", "p")
    fill(1)
    assert values(batches) == [[0]]


def test_what_a_leasing_loader_did_not_acknowledge_comes_again(init):
    config = init()
    fill(4)
    for _, meta in loader(config, lease_s=600, keep_batches=False):
        tq.get_client().ack(meta)
        break
    tq.get_client().revoke("")
    second = loader(config, batch_size=2, keep_batches=False)
    assert (values(second), second.get_buffer()) == ([[2, 3]], [])


def test_a_users_own_fetching_and_splitting(init):
    def fetch(tq_client, data_fields, batch_size, partition_id, task_name, sampling_config, batch_index):
        meta = tq_client.get_meta(data_fields, batch_size, partition_id, task_name=task_name)
        return (tq_client.get_data(meta) if meta else None), meta

    def whole(data, meta, micro_batch_size):
        return [(data, meta)]

    config = init(polling_mode=True)
    fill(4)
    assert values(loader(config, fetch_batch_fn=fetch, process_batch_fn=whole)) == [[0, 1, 2, 3]]


def test_a_loader_that_clears_as_it_goes_ends(init):
    batches = loader(init(expected_rows=4), timeout_s=60)
    fill(4)
    assert len([tq.get_client().clear_samples(meta) for _, meta in batches]) == 2
