"""Who gets which device, and what happens while there is none."""

import time
from multiprocessing import Pipe
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.config import load_settings
from tailrace.device import CPU, KINDS
from tailrace.errors import InputError, RunError
from tailrace.run.fleet.launcher import Machine
from tailrace.run.fleet.local import LocalLauncher
from tailrace.run.fleet.monitor import WorkerMonitor
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.pools import Pools, WorkerId
from tailrace.run.fleet.reconciler import Reconciler, Replicas
from tailrace.run.messages import Train
from tailrace.run.plan import Plan
from tailrace.run.trainers import ShardedTrainers, Trainers

NPU, VLLM = KINDS["npu"], "rollout.engine=vllm"


def arranged(available, *words, kind=NPU):
    settings = load_settings("data.val=val.jsonl", *words)
    (pools := Pools(settings, kind, available)).arrange(Replicas.of(settings).all())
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
    pools, worker_ids = arranged(available, *words), Replicas.of(load_settings(*words))
    for replicas, engines in sizes:
        before = dict(pools.places)
        worker_ids.sizes |= {"trainer": 2 * replicas, "rollout": engines}
        pools.arrange(worker_ids.all())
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
    (placement := Placement(launcher, settings)).arrange(worker_ids := Replicas.of(settings).all())
    for worker_id in worker_ids:
        placement.start(worker_id, Plan(settings, tmp_path))
    assert [env.get(NPU.visibility) for env in started] == ["7", "2,5", None, None]


class Cluster:
    """A launcher of workers that do nothing, which has no room for the bundles that were made for `lost` posts."""

    kind, devices, interface = NPU, None, ""

    def __init__(self, folder, *words):
        self.lost, self.started, self._ends = set(), [], []
        settings = load_settings("placement_timeout_s=0.05", *words)
        plan, worker_ids, self.placement = Plan(settings, folder), Replicas.of(settings), Placement(self, settings)
        self.monitor = WorkerMonitor(self.placement, settings, lend_cores=False)
        sharded = settings.train.shards > 1
        trainers = ShardedTrainers(self.monitor, plan, None, 2) if sharded else Trainers(self.monitor, plan, None)
        self.hire = lambda: Reconciler(worker_ids, plan, self.placement, self.monitor, trainers, Mock(), Mock(), Mock())

    def reserve(self, bundles):
        self.bundles = bundles

    def lacks(self, bundle):
        return bundle.founder in self.lost

    def shortage(self, bundle):
        return "it needs 1 NPU."

    def start(self, worker_id, place, plan):
        self.started.append((*worker_id, place.devices, plan.sharers))
        self._ends += Pipe()
        return Mock(connection=self._ends[-1]), Machine("node", 1)

    def lose(self, *worker_ids):
        self.started.clear()
        for worker in [worker for worker in self.monitor.workers if worker.id in worker_ids]:
            self.monitor.on_loss(worker, self.monitor.dismiss(worker))


def fill_after_the_deadline(reconciler):
    time.sleep(0.06)
    reconciler.fill()


def test_a_new_run_wants_all_that_it_asked_for(tmp_path):
    cluster = Cluster(tmp_path, "rollout.workers=2")
    cluster.lost = {("rollout", 1)}
    with (
        cluster.monitor,
        pytest.raises(RunError, match=r"rollout worker 1 in 0.05 s \(placement_timeout_s\): it needs 1"),
    ):
        fill_after_the_deadline(cluster.hire())


def test_a_command_too_long_for_a_frozen_workers_socket_does_not_hold_the_supervisor(tmp_path):
    cluster = Cluster(tmp_path, "silence_s=2")
    with cluster.monitor as monitor:
        cluster.hire()
        monitor.on_loss = lost = Mock()
        trainer = next(worker for worker in monitor.workers if worker.role == "trainer")
        trainer.send(Train(1, list(range(2**21)), 0.1))
        monitor.poll("a step")
    lost.assert_called_once_with(trainer, f"{trainer} froze while starting: it takes no commands")


def test_a_run_that_has_begun_makes_do_and_shares_a_device_only_for_a_roles_last_worker(tmp_path, caplog):
    cluster, engines = Cluster(tmp_path, "rollout.workers=3"), [("rollout", rank) for rank in range(3)]
    with cluster.monitor:
        reconciler, cluster.placement.begun, cluster.lost = cluster.hire(), True, set(engines[:2])
        cluster.lose(*engines[:2])
        fill_after_the_deadline(reconciler)
        cluster.lose(engines[2])  # an ordinary death
        fill_after_the_deadline(reconciler)
        assert (cluster.started, reconciler.lacking) == ([("rollout", 2, (3,), 1)], False)

        cluster.lost = set(engines)
        cluster.lose(engines[2])
        assert (cluster.started, reconciler.lacking) == ([], True)
        fill_after_the_deadline(reconciler)
        assert (cluster.started, reconciler.lacking) == ([("rollout", 0, (0,), 2)], False)
        assert "shares a device" in caplog.text

        cluster.lost = set()
        reconciler.fill()
        assert [each[:2] for each in cluster.started] == engines and not reconciler.vacant


def test_an_engine_starts_again_with_less_memory_when_another_moves_in(tmp_path):
    cluster = Cluster(tmp_path, "devices=1")
    with cluster.monitor:
        reconciler = cluster.hire()
        cluster.started.clear()
        reconciler.resize({"rollout": 2})
        assert sorted(cluster.started) == [("rollout", 0, (0,), 3), ("rollout", 1, (0,), 3)]


def test_sharded_trainers_go_on_until_there_is_room_for_more(tmp_path):
    cluster = Cluster(tmp_path, "train.workers=2", "train.shards=2")
    with cluster.monitor:
        reconciler, cluster.placement.begun, cluster.lost = cluster.hire(), True, {("trainer", 3)}
        cluster.started.clear()
        reconciler.resize({"trainer": 4})
        fill_after_the_deadline(reconciler)
        assert not (reconciler.regrouping or reconciler.lacking)
        cluster.lost = set()
        reconciler.fill()
        assert reconciler.regrouping and not cluster.started
