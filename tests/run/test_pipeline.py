"""The supervisor's side of a real queue, with this test as the workers."""

from queue import SimpleQueue

import pytest

from tailrace.config import load_settings
from tailrace.model.files import load_tokenizer
from tailrace.queue import Server, StorageUnit
from tailrace.run.pipeline import Pipeline
from tailrace.run.prompts import open_prompts
from tailrace.run.rows import PARTITION, Job, connect, read_rows, to_batch
from tailrace.rundir.checkpoints import Manifest
from tailrace.rundir.samples import Sample, SampleResponse


@pytest.fixture
def parts(tmp_path, tiny_model):
    (file := tmp_path / "train.csv").write_text("prompt,answer\n" + "say 1,1\n" * 3)
    settings = load_settings({"data": file}, "train.groups_per_step=3", "max_staleness=0", "data.shuffle=false")
    prompts = open_prompts(settings, load_tokenizer(tiny_model()), (), training=True)
    with Server(capacity_bytes=1 << 20) as queue, connect(queue.address) as client:
        yield Pipeline(settings, prompts, queue, client, Manifest(identity={})), queue, client


def take_jobs(client, count):
    return read_rows(client, client.get_meta(["job"], count, PARTITION, task_name="worker"))


def finish(client, row):
    sample = Sample(row.decode("job", Job).prompt.row, "", "", None, [SampleResponse("", 1, False, [(0, 1)], 1.0)])
    client.put(to_batch([{"scored": sample, "rollout_logprobs": 0}]), row.meta.copy())


@pytest.mark.parametrize("fate", ["cleared", "lost"])
def test_one_row_that_cannot_be_read_costs_no_other(parts, monkeypatch, fate):
    pipeline, queue, client = parts
    pipeline.admit()
    rows, events, get_meta = take_jobs(client, 3), SimpleQueue(), client.get_meta
    finish(client, rows[0])
    finish(client, rows[2])
    unit = StorageUnit(queue.address, capacity_bytes=1 << 30)  # with more room, so the next put goes there
    finish(client, rows[1])

    def with_a_mishap(*arguments, **options):
        meta = get_meta(*arguments, **options)
        monkeypatch.undo()
        unit.close()
        if fate == "cleared":
            client.clear_samples(rows[1].meta)
        return meta

    monkeypatch.setattr(client, "get_meta", with_a_mishap)
    pipeline.watch(events.put)
    for _ in rows:
        events.get(timeout=120)()
    assert (pipeline.admission.ready, pipeline.admission.unfinished) == (2, 1)
    pipeline.admit()
    (again,) = take_jobs(client, 1)
    assert again.decode("job", Job).prompt.row == 1
    finish(client, again)
    events.get(timeout=120)()
    assert [sample.row for sample in pipeline.take_step().values()] == [0, 1, 2]

    pipeline.undo_step()  # with nothing lost, nothing is generated again
    assert [sample.row for sample in pipeline.take_step().values()] == [0, 1, 2]
