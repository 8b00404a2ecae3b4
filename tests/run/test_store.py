"""The supervisor's side of a real queue, with this test as the workers."""

from queue import SimpleQueue

import pytest
import torch

from tailrace.config import load_settings
from tailrace.group import Episode, Group, Prompt, Response
from tailrace.queue import Server, StorageUnit
from tailrace.run.events import GroupReady, RowsLost
from tailrace.run.pipeline import Pipeline
from tailrace.run.rows import PARTITION, Job, connect, read_rows, select, to_batch, to_fields, without_text
from tailrace.run.stages import JOB, SCORES, roles
from tailrace.run.store import RowStore
from tailrace.rundir.checkpoints import Manifest
from tests.run.simulated import Prompts

SETTINGS = load_settings("train.groups_per_step=3", "max_staleness=0", "data.shuffle=false")


@pytest.fixture
def queue():
    with Server(capacity_bytes=1 << 20) as queue:
        yield queue


@pytest.fixture
def client(queue):
    with connect(queue.address) as client:
        yield client


def forked_group(prompt):
    """One response, which called a tool and then went on from a shorter history."""
    episode = Episode(["call", "4"], calls=1)
    group = Group(prompt, [Response(length=5, versions=[(0, 3)], text="call, 4", spans=[(0, 7)], episode=episode)])
    root = group.add_segment(torch.tensor([1, 9]))
    group.add_segment(torch.tensor([5, 6]), root, response=0)
    group.add_segment(torch.tensor([7]), group.add_segment(torch.tensor([8, 8]), root), response=0)
    group.per_token["rollout_logprobs"] = torch.tensor([-0.5, -1.0, -2.0])
    return group


def finish(client, row):
    group = forked_group(row.job().prompt)
    fields = to_fields(group)
    (scored,) = map(without_text, group.responses)
    scored.reward = 1.0
    client.put(to_batch([fields | {SCORES: [scored]}]), row.meta.copy())


def test_a_group_comes_back_from_its_row_with_the_parts_that_were_read(queue, client):
    prompt = Prompt(7, [1, 9], "2 + 2?", ground_truth="4")
    (row,) = read_rows(client, client.put(to_batch([{JOB: Job(1, "", 0, prompt)}]), partition_id=PARTITION))
    finish(client, row)
    (index,) = row.meta.global_indexes
    group, whole = read_rows(client, select([index], roles(SETTINGS)["trainer"].needs))[0].group(), forked_group(prompt)
    shapes = [[(s.tokens.tolist(), s.parent, s.response) for s in each.segments] for each in (group, whole)]
    assert shapes[0] == shapes[1] and group.prompt == prompt
    assert (group.loss_segments(), group.loss_lengths(), group.path(3)) == ([[1, 3]], [3], [0, 2, 3])
    assert {name: values.tolist() for name, values in group.per_token.items()} == {"rollout_logprobs": [-0.5, -1, -2]}
    assert (group.responses[0].text, group.responses[0].episode.turns) == ("", ["", ""])
    whole.responses[0].reward = 1.0
    assert RowStore(queue, client, None).with_text({index: group})[0].responses == whole.responses


@pytest.mark.parametrize("fate", ["cleared", "lost"])
def test_one_row_that_cannot_be_read_costs_no_other(queue, client, monkeypatch, fate):
    pipeline = Pipeline(SETTINGS, Prompts(3), Manifest(identity={}))
    store, events, get_meta = RowStore(queue, client, pipeline), SimpleQueue(), client.get_meta
    pipeline.admit()
    store.place_jobs()
    rows = read_rows(client, client.get_meta([JOB], 3, PARTITION, task_name="worker"))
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
    store.watch(SETTINGS, events.put)
    found = [events.get(timeout=120) for _ in rows]
    assert sorted(event.group.prompt.row for event in found if isinstance(event, GroupReady)) == [0, 2]
    assert RowsLost(rows[1].meta.global_indexes) in found
