"""Clients that misbehave or die, and servers that do."""

import contextlib
import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import tailrace.queue as tq
from tailrace.queue import listener, messages, wire
from tailrace.queue.backends.unit import Free, Load, Store
from tailrace.queue.layout import Block, Column
from tailrace.queue.pool import parse_address
from tests.queue.common import eventually, kibibytes, rows, take, waiting


def ports(server, client):
    (unit,) = client.get_stats()["units"]
    return {"controller": int(server.address.rpartition(":")[2]), "unit": int(unit.split("/")[0].split(":")[1])}


@contextlib.contextmanager
def raw(server, port=None):
    secret, peer = parse_address(server.address)
    sock = socket.create_connection(("127.0.0.1", port or int(peer.split(":")[1])), 30)
    with contextlib.closing(wire.Connection(sock)) as connection:
        connection.answer(secret)
        yield connection


def ask(connection, *parts, kind=object):
    connection.send(parts)
    reply = msgspec.msgpack.decode(connection.receive(2**63), type=wire.Reply)
    connection.skip_payload()
    return reply.result(kind)


def framed(header):
    return struct.pack("<IQ", len(header), 0) + header


def assert_serving(client):
    client.put(rows(x=[7]), partition_id="well")
    assert client.get_data(client.get_meta(["x"], 1, "well", timeout_s=0))["x"].tolist() == [7]


def test_both_ports_refuse_a_wrong_secret(server, client):
    for port in ports(server, client).values():
        with pytest.raises(PermissionError, match="secret"):
            tq.Client(f"tq://{'0' * 32}@127.0.0.1:{port}")
    assert_serving(client)


def test_a_request_with_no_greeting_is_not_carried_out(server, client):
    client.put(rows(x=[1]), partition_id="p")
    with socket.create_connection(("127.0.0.1", ports(server, client)["controller"]), 30) as sock:
        sock.sendall(b"".join(wire.pack(messages.ClearPartition("p"))) * 4)
        with contextlib.suppress(ConnectionResetError):
            assert parse_address(server.address)[0] not in sock.makefile("rb").read()
    assert client.get_stats()["rows"] == {"p": 1}


def test_a_silent_stranger_is_dropped_and_connections_are_limited(server, client, monkeypatch):
    peer = ("127.0.0.1", ports(server, client)["controller"])
    monkeypatch.setattr(listener, "GREETING_TIMEOUT_S", 0.05)
    with socket.create_connection(peer, 30) as sock:
        assert len(sock.makefile("rb").read()) == 32
    with monkeypatch.context() as patch:
        patch.setattr(listener, "MAX_CONNECTIONS", 1)
        with pytest.raises(ConnectionError):
            tq.Client(server.address)
    monkeypatch.undo()
    assert_serving(client)


@pytest.mark.parametrize("port", ["controller", "unit"])
@pytest.mark.parametrize("prefix", [struct.pack("<IQ", 2**31, 0), struct.pack("<IQ", 0, 2**60)])
def test_an_oversized_message_is_refused_before_it_is_sent(server, client, port, prefix):
    with raw(server, ports(server, client)[port]) as connection, pytest.raises(ValueError, match="limit"):
        ask(connection, prefix)
    assert_serving(client)


def test_the_controller_takes_no_payload(server):
    with raw(server) as connection:
        with pytest.raises(ValueError, match="payloads do not go to the controller"):
            ask(connection, *wire.pack(messages.GetStats(), [bytes(1 << 20)]))
        assert ask(connection, *wire.pack(messages.GetStats()))["bytes"] == 0


def test_limits_are_named(client, monkeypatch):
    with pytest.raises(ValueError, match="length <= 1024"):
        client.put(rows(x=[1]), partition_id="p" * 2000)
    with pytest.raises(ValueError, match="1,048,576"):
        take(client, 2**21, min_size=1)
    monkeypatch.setattr(wire, "MAX_HEADER_BYTES", 5000)
    with pytest.raises(ValueError, match="limit is 5,000"):
        client.put(rows(x=[1]), partition_id="p", custom_meta=[{"text": "a" * 6000}])
    eventually(lambda: client.get_stats()["bytes"] == 0)
    assert_serving(client)


def test_rows_are_not_lost_to_a_reply_that_is_over_the_limit(client, monkeypatch):
    client.put(rows(x=[1, 2]), partition_id="p", custom_meta=[{"text": "a" * 3000}] * 2)
    monkeypatch.setattr(wire, "MAX_HEADER_BYTES", 5000)
    with pytest.raises(ValueError, match="smaller batches"):
        take(client, 2)
    assert [take(client, timeout_s=0).global_indexes for _ in range(2)] == [[0], [1]]


def mutations(rng, header):
    """Random bytes rarely get past the first check, so most cases are a good message with a few bytes changed."""
    for _ in range(150):
        changed = bytearray(header)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(changed) + 1)
            changed[at : at + rng.randint(0, 2)] = rng.choice(
                [rng.randbytes(1), b"\xff", b"\xc0", b"\x90", b"\xcf" * 9, b""]
            )
        yield bytes(changed)
    yield from (rng.randbytes(rng.randrange(40)) for _ in range(20))
    yield from (header[:-1] + b"\x91" * 100_000, header[:-1] + b"\xdd\xff\xff\xff\xff", b"\x80\x04N.")


def test_fuzzed_requests_get_a_reply_and_the_server_goes_on(start, caplog):
    (server, client), rng = start(capacity_bytes="4MiB"), random.Random(0)
    client.put(rows(x=range(8)), partition_id="p")
    (unit,) = client.get_stats()["units"]
    column, refused = Column("dense", "torch.int8", (2,), 2, [0], [3]), 0
    fetch = messages.Fetch("p", "t", ["x"], 1, 2, 0, 5, 3, {"dp_rank": 0})
    requests = {
        "controller": [
            messages.Commit(1, Block(1, 64, unit), {"x": column}, "p", ["k"], [], [], [{"a": 1}]),
            messages.Commit(2, rows=[1, 2], leases=[0, 0], ack=True),
            messages.Settle("ack", [1, 2], [3, 4]),
            messages.Locate([0, 1], ["x"]),
            messages.Browse("p", "all", ["x"]),
            messages.LookUp("p", ["a", "b"], True),
            messages.Annotate([1], [{"a": [1]}]),
            messages.Status("p", ["x"], "t"),
            messages.Restore(1),
            messages.Undo(fetch, [1], [2]),
            fetch,
        ],
        "unit": [Load([(1, 0, 8)]), Free([900, 901]), Store(Block(77, 64, unit))],
    }
    for name, port in ports(server, client).items():
        with raw(server, port) as connection:
            for request in requests[name]:
                for header in mutations(rng, msgspec.msgpack.encode(request)):
                    with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
                        if msgspec.msgpack.decode(header, type=messages.Fetch).timeout_s:
                            continue  # a good request, to wait
                    try:
                        ask(connection, framed(header))
                    except wire.REFUSALS as error:
                        assert "could not carry this out" not in str(error), header
                        refused += 1
            assert ask(connection, *wire.pack(messages.Release() if name == "controller" else Free([]))) is None
    assert refused > 1000
    assert not [record for record in caplog.records if record.exc_info]
    assert_serving(client)


@pytest.mark.parametrize("seed", range(20))
def test_the_frame_decoder_gives_whole_messages_or_an_error_however_the_bytes_arrive(seed):
    rng = random.Random(seed)
    sent = [(rng.randbytes(rng.randrange(99)), rng.randbytes(rng.choice([0, 5, 70_000]))) for _ in range(5)]
    stream = b"".join(b"".join(wire.pack(header, [payload])) for header, payload in sent) + rng.randbytes(
        rng.randrange(40)
    )
    ours, theirs = socket.socketpair()

    def trickle():
        with theirs:
            at = 0
            while at < len(stream):
                at += theirs.send(stream[at : at + rng.choice([1, 3, 11, 9000])])

    with ours, ThreadPoolExecutor(1) as threads:
        threads.submit(trickle)
        connection = wire.Connection(ours)
        for header, payload in sent:
            assert msgspec.msgpack.decode(connection.receive(1 << 20)) == header
            connection.read_payload(got := bytearray(connection.unread))
            assert got == payload
        with pytest.raises((ValueError, ConnectionError)):
            connection.receive(1 << 20)


def test_a_put_cannot_point_outside_its_block_or_at_anothers(server, client):
    with raw(server) as connection, raw(server) as other:
        for sender, length, message in ((other, 64, "not reserved"), (connection, 65, "do not fit")):
            block = ask(connection, *wire.pack(messages.Reserve(64, "", 0)), kind=Block)
            with pytest.raises(ValueError, match=message):
                ask(
                    sender, *wire.pack(messages.Commit(1, block, {"x": Column("value", "", (), 1, [0], [length])}, "p"))
                )
    assert client.get_stats()["rows"] == {}


def test_a_writer_that_dies_halfway_leaves_nothing(server, client):
    slots = server._backend._own._arena.slots
    with raw(server) as control, raw(server, ports(server, client)["unit"]) as storage:
        block = ask(control, *wire.pack(messages.Reserve(1 << 20, "", 0)), kind=Block)
        storage.socket.sendall(b"".join(wire.pack(Store(block), [bytes(1 << 20)]))[:5000])
        eventually(lambda: slots)
        assert client.get_stats()["bytes"] == 1 << 20
    eventually(lambda: client.get_stats()["bytes"] == 0 and not slots)


def test_rows_do_not_go_to_a_client_that_died_waiting(server, client):
    with raw(server) as connection:
        connection.send(wire.pack(messages.Fetch("well", "", ["x"], 1, 1, 60.0)))
        waiting(client)
    assert_serving(client)


@pytest.mark.parametrize("closing", ["server", "client"])
def test_closing_either_end_ends_every_wait(start, closing):
    server, client = start(capacity_bytes="64KiB")
    client.put(kibibytes(60), partition_id="full")
    message = {"server": "does not answer", "client": "client is closed"}[closing]
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(take, client), threads.submit(client.put, kibibytes(60), partition_id="p")]
        waiting(client, 2)
        {"server": server, "client": client}[closing].close()
        for call in calls:
            with pytest.raises(ConnectionError, match=message):
                call.result()
    with pytest.raises(ConnectionError, match=message) as error:
        client.put(rows(x=[1]), partition_id="p")
    assert parse_address(server.address)[0].hex() not in str(error.value)


def test_a_silent_server_is_not_taken_for_an_empty_queue(server, client):
    client.put(rows(x=[1]), partition_id="p")
    with tq.Client(server.address) as impatient, server._lock, pytest.raises(ConnectionError, match="timed out"):
        impatient._session.control.silence_s = 0.1
        take(impatient, timeout_s=0)
    assert take(client, timeout_s=0).global_indexes == [0]
