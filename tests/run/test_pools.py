"""Who gets which device."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.config import load_settings
from tailrace.device import CPU, KINDS
from tailrace.errors import InputError
from tailrace.run.fleet.local import LocalLauncher
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.pools import Pools, WorkerId
from tailrace.run.plan import Plan
from tailrace.run.stages import roles

NPU, VLLM = KINDS["npu"], "rollout.engine=vllm"


def wanted(settings, **sizes):
    return [
        WorkerId(name, rank) for name, role in roles(settings).items() for rank in range(sizes.get(name, role.workers))
    ]


def arranged(available, *words, kind=NPU):
    settings = load_settings("data.val=val.jsonl", *words)
    (pools := Pools(settings, kind, available)).arrange(wanted(settings))
    return pools


def layout(pools):
    """By role, in the order of the ranks."""
    found = {}
    for worker_id, place in sorted(pools.places.items()):
        if place.devices:
            found.setdefault(worker_id.role, []).extend(place.devices)
    return found


@pytest.mark.parametrize(
    ("available", "words", "expected"),
    [
        (1, ["distill=t"], {"trainer": [0], "rollout": [0], "teacher": [0], "validator": [0]}),
        (2, [], {"trainer": [0], "rollout": [1], "validator": [1]}),
        (8, [], {"trainer": [0], "rollout": [1], "validator": [2]}),
        (8, ["devices=1"], {"trainer": [0], "rollout": [0], "validator": [0]}),
        (
            None,
            ["rollout.workers=2", "distill=t"],
            {"trainer": [0], "rollout": [1, 3], "teacher": [2], "validator": [1]},
        ),
        (4, [VLLM, "rollout.tensor_parallel=2"], {"rollout": [0, 1], "trainer": [2], "validator": [0, 1]}),
        (2, ["train.workers=2", "train.shards=2"], {"trainer": [0, 1], "rollout": [1], "validator": [0]}),
        (
            4,
            ["train.workers=4", "rollout.workers=4"],
            {"trainer": [0, 2, 1, 3], "rollout": [1, 3, 0, 2], "validator": [0]},
        ),
        (None, ["distill=t", "distill.response_key=a"], {"trainer": [0], "teacher": [1], "validator": [1]}),
    ],
)
def test_the_devices_are_split_among_the_roles(available, words, expected):
    assert layout(arranged(available, *words)) == expected


def test_on_the_host_nobody_has_a_device():
    pools = arranged(1, "train.workers=4", "train.shards=2", kind=CPU)
    assert layout(pools) == {} and len(pools.bundles) == len(pools.places)
    assert [bundle.team.rank for bundle in pools.bundles if bundle.team.role == "trainer"] == [0, 0, 2, 2]


@given(st.none() | st.integers(4, 12), st.integers(1, 2), st.lists(st.tuples(st.integers(1, 2), st.integers(1, 9))))
def test_scaling_moves_nobody_and_never_changes_the_kind(available, width, sizes):
    words = ["train.workers=2", "train.shards=2", VLLM, f"rollout.tensor_parallel={width}", "data.val=v"]
    pools, settings = arranged(available, *words), load_settings(*words)
    for replicas, engines in sizes:
        before = dict(pools.places)
        pools.arrange(wanted(settings, trainer=2 * replicas, rollout=engines))
        assert all(place == before.get(worker_id, place) for worker_id, place in pools.places.items())
        devices = [device for bundle in pools.bundles for device in bundle.devices]
        assert len(set(devices)) == len(devices) and all(device < (available or 99) for device in devices)
        assert len(set(layout(pools)["trainer"])) == 2 * replicas
        assert len(layout(pools)["rollout"]) == width * engines
        assert all(
            place.bundle.kind == (NPU if worker_id.role not in ("reward", "storage") else CPU)
            for worker_id, place in pools.places.items()
        )


def test_what_can_never_fit_is_refused_and_changes_nothing():
    with pytest.raises(InputError, match="tensor_parallel=4 needs as many NPU on one machine, and the run has 2"):
        arranged(2, VLLM, "rollout.tensor_parallel=4")
    pools = arranged(3, "train.workers=2", "train.shards=2")
    before = dict(pools.places)
    with pytest.raises(InputError, match="needs a device that no other has, and 3 NPU are too few"):
        pools.arrange([*before, WorkerId("trainer", 2), WorkerId("trainer", 3)])
    assert pools.places == before


def test_a_local_worker_sees_only_its_own_of_the_visible_devices(monkeypatch, tmp_path):
    started = []
    monkeypatch.setenv(NPU.visibility, "2, 5,7")
    monkeypatch.setattr("tailrace.run.fleet.local.is_cpu", lambda _: False)
    monkeypatch.setattr("tailrace.run.fleet.local.Child", lambda _, start: started.append(start.keywords["env"]))
    launcher, settings = LocalLauncher("cpu"), load_settings(VLLM, "rollout.tensor_parallel=2")
    launcher.kind, launcher.devices = NPU, 3
    (placement := Placement(settings, launcher)).arrange(worker_ids := wanted(settings))
    for worker_id in worker_ids:
        launcher.start(worker_id, placement.place(worker_id), Plan(settings, tmp_path))
    assert [env.get(NPU.visibility) for env in started] == ["7", "2,5", None, None]
