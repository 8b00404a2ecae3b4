"""How the shards of one replica find each other, and make the process group that FSDP2 needs."""

import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tailrace import comm
from tailrace.comm.messages import parse_address
from tailrace.device import KINDS, loopback_environment
from tailrace.run.plan import Plan
from tailrace.run.workers import watchdog
from tailrace.run.workers.models import take_device
from tailrace.trainer.peers import Shards
from tailrace.trainer.sharded import ShardedPolicy

_NEVER = timedelta(days=7)  # the supervisor keeps the deadlines
_GRACE_S = 5.0


@contextmanager
def sharded_policy(plan: Plan, shards: Shards) -> Iterator[ShardedPolicy]:
    device, dtype = take_device(plan)
    try:
        store = _store(plan, shards)
        dist.init_process_group(
            KINDS[device.type].backend, store=store, rank=shards.rank, world_size=shards.size, timeout=_NEVER
        )
        mesh = init_device_mesh(device.type, (shards.size,))
        yield ShardedPolicy(plan.model_folder, plan.fit, dtype, plan.settings, mesh)
    except (RuntimeError, OSError) as error:
        # This is also how another shard's death shows. The supervisor should hear of that first, to name the cause.
        if isinstance(error, dist.DistError | OSError) or "gloo" in str(error):
            with watchdog.waiting():
                time.sleep(_GRACE_S)
        raise


def _store(plan: Plan, shards: Shards) -> dist.Store:
    """The first shard serves it. Left alone, the store and Gloo would listen on addresses that others may not reach."""
    with socket.create_connection(parse_address(plan.comm_address)[1]) as towards_supervisor:
        own = towards_supervisor.getsockname()[0]
    interfaces = [name for name, addresses in psutil.net_if_addrs().items() if own in [a.address for a in addresses]]
    chosen = loopback_environment() if own == "127.0.0.1" else {"GLOO_SOCKET_IFNAME": interfaces[0]}
    for name, value in chosen.items():
        os.environ.setdefault(name, value)
    listener = None if shards.rank else socket.create_server((own, 0), backlog=socket.SOMAXCONN)
    where = torch.tensor([*socket.inet_aton(own), listener.getsockname()[1] if listener else 0])
    with comm.Group(plan.comm_address, f"shards/{plan.replica}", *shards, timeout_s=math.inf) as group:
        group.broadcast(where, 0)
    *host, port = where.tolist()
    return dist.TCPStore(
        socket.inet_ntoa(bytes(host)),
        port,
        shards.size,
        is_master=listener is not None,
        timeout=_NEVER,
        master_listen_fd=listener.detach() if listener else None,
    )
