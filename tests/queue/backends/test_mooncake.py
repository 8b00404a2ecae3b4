import signal

import pytest

import tailrace.queue as tq
from tests import services
from tests.queue.common import eventually, limit_silence, rows, take


def test_queues_that_share_a_master_keep_apart(start, settings_of):
    (first, one), (_, other) = (start(**settings_of("mooncake"), capacity_bytes="1MiB") for _ in range(2))
    for client, value in ((one, 1), (other, 2)):
        client.put(rows(x=[value]), partition_id="p")
    assert one.get_data(take(one))["x"].tolist() == [1]
    first.close()
    assert other.get_data(take(other))["x"].tolist() == [2]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_rows_are_reported_lost_when_the_master_dies(need, start, fate):
    need("mooncake.store")
    with services.mooncake_master() as (master, address):
        conf = {"storage_backend": "MooncakeStore", "MooncakeStore": {"master_server_address": address}}
        server, client = start(backend=conf, capacity_bytes="1MiB")
        meta = client.put(rows(x=[1]), partition_id="p")
        limit_silence(server._backend, 0.5)
        master.send_signal(fate)
        eventually(lambda: client.get_lost_rows("p"))
        with pytest.raises(tq.RowLost):
            client.get_data(meta)


def test_an_absent_master_is_refused_at_once(need):
    need("mooncake.store")
    with pytest.raises(ConnectionError, match="no mooncake_master answers"):
        tq.Server(backend="mooncake", mooncake={"master_server_address": f"127.0.0.1:{services.free_port()}"})
