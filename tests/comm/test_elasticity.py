"""Real processes that are killed and frozen."""

import os
import random
import signal
import socket
import time

import pytest
import torch

from tailrace.comm import Coordinator, Evicted, Group, RankLost, shared, torch_transport
from tailrace.comm.errors import Broken
from tests.comm.common import churn, found, obey, together
from tests.queue.common import eventually
from tests.signals import strike


@pytest.fixture
def own_address(request):
    """Only a test that waits for an eviction has a short limit, which a busy machine could make a healthy rank pass."""
    with Coordinator(silence_s=getattr(request, "param", 60)) as coordinator:
        yield coordinator.address


def joined(ranks):
    assert [rank.pipe.recv() for rank in ranks] == ["joined"] * len(ranks)
    return ranks


def tell(ranks, method, values, *rest):
    for rank, value in zip(ranks, values or [None] * len(ranks), strict=True):
        rank.pipe.send((method, value, *rest))
    return [rank.pipe.recv() for rank in ranks]


def test_rank_0_is_killed_and_rejoins(spawn, own_address, options):
    ranks = joined([spawn(obey, own_address, rank, 3, options) for rank in range(3)])
    assert tell(ranks, "all_reduce", [2, 3, 4]) == [((0, 1, 2), 9)] * 3
    ranks[0].kill()
    for op, expected in {"sum": 7, "product": 12, "min": 3, "avg": 3.5}.items():
        assert tell(ranks[1:], "all_reduce", [3.0, 4.0], op) == [((1, 2), expected)] * 2
    assert [type(error) for error in tell(ranks[1:], "broadcast", [3, 4], 0)] == [RankLost] * 2
    assert [type(error) for error in tell(ranks[1:], "recv", [3, 4], 0)] == [RankLost] * 2
    ranks[0] = spawn(obey, own_address, 0, 3, options)
    assert tell(ranks[1:], "admit", None, [0]) == [((0,),)] * 2
    joined(ranks[:1])
    assert tell(ranks, "all_reduce", [2, 3, 4]) == [((0, 1, 2), 9)] * 3


@pytest.mark.parametrize("own_address", [3], indirect=True)
def test_a_frozen_rank_cannot_write_into_a_later_epoch(spawn, own_address, options):
    ranks = joined([spawn(obey, own_address, rank, 3, options) for rank in range(3)])
    tell(ranks, "barrier", None)
    strike(ranks[0].pid, signal.SIGSTOP)
    ranks[0].pipe.send(("all_reduce", 1000))
    assert tell(ranks[1:], "all_reduce", [3, 4]) == [((1, 2), 7)] * 2
    os.kill(ranks[0].pid, signal.SIGCONT)
    assert isinstance(ranks[0].pipe.recv(), Evicted)
    assert tell(ranks[1:], "all_reduce", [3, 4]) == [((1, 2), 7)] * 2


@pytest.mark.parametrize("own_address", [3], indirect=True)
def test_a_rank_that_acts_before_it_hears_of_its_eviction_gets_no_result(own_address):
    survivor, zombie = members = found(own_address, 2)
    together(Group.barrier, members)
    client = zombie._coordinator
    with client._sending, client._changed:  # so it neither beats nor hears, while its main thread goes on
        assert survivor.all_reduce(torch.tensor(1)) == (0,)
        with pytest.raises(Evicted):
            zombie.all_reduce(torch.tensor(1))


@pytest.mark.parametrize(("seed", "own_address"), [(0, 3), (1, 60), (2, 60)], indirect=["own_address"])
def test_survivors_of_deaths_at_random_moments_have_one_history(spawn, own_address, options, seed):
    rng, ranks = random.Random(seed), joined([spawn(churn, own_address, rank, 5, options) for rank in range(5)])
    for fate in (signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP if seed == 0 else signal.SIGKILL):
        time.sleep(rng.uniform(0.1, 0.4))
        os.kill(ranks.pop(rng.randrange(len(ranks))).pid, fate)
    ranks[0].pipe.send("stop")
    first, second = (rank.pipe.recv() for rank in ranks)
    assert first == second and len(first[-1]) == 2


def all_reduce_and_die(pipe, address, options, votes, size):
    """Rank 0 of three, which dies once it has given that many votes."""
    group = Group(address, "g", 0, 3, **options)
    group.barrier()

    def dying(method):
        def call(*arguments):
            nonlocal votes
            if not votes:
                os.kill(os.getpid(), signal.SIGKILL)
            votes -= 1
            return method(*arguments)

        return call

    if options["shared_memory"]:

        class Bell(socket.socket):
            send = dying(socket.socket.send)

        bells = group._link._shared._bells
        bells.update({peer: Bell(fileno=bell.detach()) for peer, bell in bells.items()})
        shared.SharedMemory.notes = dying(shared.SharedMemory.notes)
    else:
        torch_transport.TorchTransport._all_to_all = dying(torch_transport.TorchTransport._all_to_all)
    group.all_reduce(torch.full((size,), 2.0))
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("shared_memory", "size", "votes", "outcome"),
    [
        (True, 1, 0, (1, 2)),
        (True, 1, 1, (0, 1, 2)),  # only rank 1 has heard from it, and rank 2 must follow
        (True, 99_999, 1, (1, 2)),  # the same, in the first of two rounds
        (True, 99_999, 3, (1, 2)),
        (True, 99_999, 4, (0, 1, 2)),
        (False, 1, 1, (1, 2)),
        (False, 99_999, 4, (1, 2)),
        (False, 1, 2, None),  # it has sent its data, and the others may or may not have all of it
        (False, 99_999, 5, None),
    ],
)
def test_a_death_at_each_point_of_an_operation(spawn, own_address, shared_memory, size, votes, outcome):
    options = {"shared_memory": shared_memory}
    spawn(all_reduce_and_die, own_address, options, votes, size)

    def survive(rank):
        with Group(own_address, "g", rank, 3, timeout_s=60, **options) as group:
            group.barrier()
            members = group.all_reduce(tensor := torch.full((size,), rank + 2.0))
            return members, set(tensor.tolist()), group.barrier(), group.active.tolist()

    first, second = together(survive, [1, 2])
    assert first == second == (outcome or first[0], {9 if 0 in first[0] else 7}, (1, 2), [False, True, True])


def test_a_group_grows_and_shrinks_and_absent_ranks_slots_are_left_alone(own_address, options):
    members = found(own_address, 2, "g", **options)
    assert together(Group.admit, members) == [(), ()]
    calls = [lambda group=group: group.admit([4]) for group in members]
    *admitted, newcomer = together(lambda call: call(), [*calls, lambda: Group(own_address, "g", 4, 2, **options)])
    assert admitted == [(4,), (4,)]
    members.pop(0).close()

    def gather(group):
        group.all_gather(slots := torch.full((5,), -1), torch.tensor(group.rank))
        group.reduce_scatter(own := torch.tensor(0), torch.arange(5))
        return slots.tolist(), own.item() / group.rank, group.epoch

    assert together(gather, [*members, newcomer]) == [([-1, 1, -1, -1, 4], 2, 3)] * 2


def test_a_rank_that_has_ended_its_work_holds_up_nobody(own_address, options):
    """Rank 0 leaves as soon as its broadcast is done, and rank 1 never calls again."""

    def work(group):
        group.broadcast(tensor := torch.tensor(group.rank + 5), 0)
        group.close() if group.rank == 0 else None
        return tensor.item()

    for _ in range(10):
        assert together(work, found(own_address, 3, **options)) == [5] * 3


def test_without_its_coordinator_a_group_works_until_it_loses_a_rank():
    with Coordinator() as coordinator:
        members = found(coordinator.address, 2)
        together(Group.barrier, members)
    eventually(lambda: not any(member._coordinator._connected for member in members))
    assert together(Group.barrier, members) == [(0, 1)] * 2
    members[1].close()
    with pytest.raises(ConnectionError, match=r"coordinator of group .* has gone"):
        members[0].barrier()


def test_a_rank_that_is_slow_to_arrive_does_not_arrive_from_the_next_epoch(own_address):
    """Rank 1 has arrived while idle. Closing its link lets rank 0 arrive, and the epoch opens before rank 1 goes on."""
    first, slow, doomed = members = found(own_address, 3)
    together(Group.barrier, members)
    close = slow._link.close

    def late_barrier():
        eventually(first._coordinator.busy.locked)
        doomed.close()
        eventually(lambda: slow._coordinator._arrived_from)
        slow._link.close = lambda: (close(), eventually(lambda: slow._coordinator.state.view.epoch == 2))
        return slow.barrier()

    assert together(lambda call: call(), [first.barrier, late_barrier]) == [(0, 1)] * 2
    assert first.epoch == slow.epoch == 2


def test_a_transport_that_never_works_ends_with_its_cause(own_address, monkeypatch):
    def refuse(*_):
        raise Broken("port blocked")

    monkeypatch.setattr(torch_transport.TorchTransport, "notes", refuse)
    errors = together(Group.barrier, found(own_address, 2, shared_memory=False))
    assert any(isinstance(error, ConnectionError) and "cannot connect: port blocked" in str(error) for error in errors)
