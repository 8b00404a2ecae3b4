import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.comm import Coordinator, Group
from tailrace.comm.coordinator_client import CoordinatorClient
from tailrace.comm.membership import Arrival, Member, Membership
from tailrace.comm.messages import MAX_LINE_BYTES, Beat, Join, as_line, parse_address, proof


def founded(size):
    membership = Membership(size)
    for rank in range(size):
        assert membership.view.epoch == 0
        membership.join(Member(rank, str(rank), ""), size)
    return membership


@given(st.lists(st.sampled_from(["complete", "staged", "neither", "dead"]), min_size=1, max_size=5), st.randoms())
def test_a_round_counts_if_a_survivor_completed_it_or_all_can(fates, rng):
    membership = founded(len(fates))
    for rank in rng.sample(range(len(fates)), len(fates)):
        assert membership.view.epoch == 1
        if fates[rank] == "dead":
            membership.leave(str(rank))
        else:
            membership.arrive(str(rank), Arrival(1, 7 + (fates[rank] == "complete"), fates[rank] == "staged"))
    if survivors := [rank for rank, fate in enumerate(fates) if fate != "dead"]:
        assert [member.rank for member in membership.view.members] == survivors
        assert membership.view.rounds == 7 + ("complete" in fates or "neither" not in fates)
        membership.arrive(str(survivors[0]), Arrival(1, 99))  # late, and of the old epoch
        assert (membership.view.epoch, membership.state.closing) == (2, False)


def test_a_rank_that_is_no_founder_waits_to_be_admitted_even_if_it_comes_first():
    membership = Membership(1)
    for rank in (1, 0):
        membership.join(Member(rank, str(rank), ""), 1)
    assert (membership.state.present, membership.state.waiting) == ({"0"}, {1})


def test_a_replacement_waits_for_its_rank_to_be_free_and_for_all_to_admit_it():
    membership = founded(3)
    membership.join(Member(0, "new", ""), 3)
    assert membership.state.waiting == set()
    membership.leave("0")
    for epoch, admits, admitted in ((1, (True, False), None), (2, (True, True), (0,))):
        for key, admit in zip("12", admits, strict=True):
            membership.arrive(key, Arrival(epoch, 0, admit=admit))
        assert membership.view.admitted == admitted


@pytest.mark.parametrize(("ranks", "sizes", "named"), [((0, 0), (2, 2), "already waiting"), ((0, 1), (2, 3), "size")])
def test_founders_that_contradict_each_other(address, ranks, sizes, named):
    first = CoordinatorClient(address, named, ranks[0], sizes[0], "")
    assert first.wait(lambda: ranks[0] in first.state.waiting, 60)
    with pytest.raises(ValueError, match=named):
        Group(address, named, ranks[1], sizes[1], timeout_s=60)
    assert first.dismissal is None
    first.close()


def test_bad_addresses_and_messages_are_refused_and_the_coordinator_goes_on(address):
    secret, peer = parse_address(address)
    with pytest.raises(PermissionError, match="secret"):
        Group(address.replace(secret, "0" * 32), "g", 0, 1)
    with pytest.raises(ValueError, match="tc://SECRET@HOST:PORT"):
        Group("localhost:29500", "g", 0, 1)
    with pytest.raises(ValueError, match="from 0 to"):
        Group(address, "g", -1, 1)
    for message in (b"hello\n", b'{"type": "Join"}\n', b"[" * 100_000 + b"\n", b" " * (MAX_LINE_BYTES + 1)):
        with socket.create_connection(peer, 30) as sock, sock.makefile("rb") as lines:
            lines.readline()
            sock.sendall(message)
            assert b"Dismissal" in lines.readline()
    with Group(address, "g", 0, 1) as group:
        assert group.barrier() == (0,)


def test_an_evicted_rank_is_left_to_hang_up():
    """Over a mended link its old beats can arrive before its dismissal does, which a reset would then lose."""
    with Coordinator(silence_s=0.2) as coordinator:
        secret, peer = parse_address(coordinator.address)
        with socket.create_connection(peer, 30) as sock, sock.makefile("rb") as lines:
            nonce = json.loads(lines.readline())["nonce"]
            sock.sendall(as_line(Join(proof(secret, nonce), "g", Member(0, "id", "host"), 1)))
            assert any(b"Evicted" in line for line in lines)
            sock.sendall(as_line(Beat(0.0)))
            sock.settimeout(0.5)
            with pytest.raises(TimeoutError):
                lines.readline()
