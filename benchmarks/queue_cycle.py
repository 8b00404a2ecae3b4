"""The `queue` workload: put, get_meta, get_data, read every byte, clear; beside TransferQueue.

    python tests/sealed.py python benchmarks/queue_cycle.py

The client is another process than the queue's. Every side runs the same cycle on the same random data, and checks what
it reads. Ray and Mooncake are started here, which is why the command runs with loopback as its only network.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import machine
from tensordict import TensorDict

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import services

TARGETS = {
    "Tailrace": {"bulk": 5, "ragged": 8, "group": 8},
    "Tailrace, TCP": {"bulk": 1.5, "ragged": 1.5, "group": 1.5},
}
CYCLES = {"bulk": 15, "ragged": 25, "group": 300}
WARM_UP = 3


def workload(name: str) -> TensorDict:
    torch.manual_seed(0)
    if name == "bulk":  # 256 rows of 1 MiB
        return TensorDict({"values": torch.randn(256, 1 << 18)}, batch_size=[256])
    lengths = torch.randint(128, 2720, (1024 if name == "ragged" else 8,)).tolist()  # 1,024 rows are 35 MB
    makers = {
        "input_ids": lambda n: torch.randint(50_000, (n,)),
        "position_ids": lambda n: torch.arange(n),
        "logprobs": lambda n: torch.randn(n),
        "advantages": lambda n: torch.randn(n),
    }
    fields = {
        k: torch.nested.as_nested_tensor([make(n) for n in lengths], layout=torch.jagged) for k, make in makers.items()
    }
    return TensorDict(fields, batch_size=[len(lengths)])


def read_every_byte(data: TensorDict) -> dict[str, int]:
    flat = {name: (field.values() if field.is_nested else field).numpy().ravel() for name, field in data.items()}
    return {name: int(np.bitwise_xor.reduce(values.view(np.uint32))) for name, values in flat.items()}


def median_cycle_s(client: Any, name: str) -> float:
    data, seconds = workload(name), []
    fields, expected = list(data.keys()), read_every_byte(data)
    for _ in range(WARM_UP + CYCLES[name]):
        began = time.perf_counter()
        client.put(data, partition_id=name)
        meta = client.get_meta(fields, len(data), name, task_name="read")
        checksums = read_every_byte(client.get_data(meta))
        client.clear_samples(meta)
        seconds.append(time.perf_counter() - began)
        assert checksums == expected
    return statistics.median(seconds[WARM_UP:])


def _serve(settings: dict[str, Any], pipe: Any) -> None:
    import tailrace.queue as tq

    with tq.Server(settings) as server:
        pipe.send(server.address)
        pipe.recv()


@contextlib.contextmanager
def tailrace(settings: dict[str, Any]) -> Iterator[Any]:
    import tailrace.queue as tq

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve, args=(settings | {"capacity_bytes": "1GiB"}, theirs)
    )
    process.start()
    theirs.close()
    try:
        with tq.Client(ours.recv()) as client:
            yield client
    finally:
        ours.send(None)
        process.join()


@contextlib.contextmanager
def transfer_queue() -> Iterator[Any]:
    """As it comes: a controller and two storage units, each a Ray actor."""
    import transfer_queue as tq

    with services.ray_cluster(cpus=8):
        tq.init()
        yield tq.get_client()
        tq.close()


@contextlib.contextmanager
def on_mooncake() -> Iterator[Any]:
    with (
        services.mooncake_master() as (_, address),
        tailrace({"backend": "mooncake", "mooncake": {"master_server_address": address}}) as client,
    ):
        yield client


@contextlib.contextmanager
def on_ray(transport: str) -> Iterator[Any]:
    with (
        services.ray_cluster() as cluster,
        tailrace({"backend": "ray", "ray": {"address": cluster.address, "tensor_transport": transport}}) as client,
    ):
        yield client


SIDES = {
    "TransferQueue": transfer_queue,
    "Tailrace": lambda: tailrace({}),
    "Tailrace, TCP": lambda: tailrace({"shared_memory": False}),
    "Tailrace, Mooncake": on_mooncake,
    "Tailrace, Ray": lambda: on_ray("object_store"),
    "Tailrace, Ray direct": lambda: on_ray("nixl"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", choices=SIDES, help="run one side alone, and print its figures as JSON")
    if side := parser.parse_args().side:
        with SIDES[side]() as client:
            figures = {name: median_cycle_s(client, name) for name in CYCLES}
        print(json.dumps(figures))
        return

    print(machine("tensordict", "TransferQueue", "ray"))
    peer = None
    for side in SIDES:
        output = subprocess.run([sys.executable, __file__, "--side", side], stdout=subprocess.PIPE, check=True).stdout
        figures = json.loads(output.splitlines()[-1])
        peer = peer or figures
        cells = [f"{name} {seconds * 1e3:7.2f} ms {peer[name] / seconds:5.1f}x" for name, seconds in figures.items()]
        targets = f"   targets {', '.join(f'{t}x' for t in TARGETS[side].values())}" if side in TARGETS else ""
        print(f"{side:<22}", "   ".join(cells) + targets, flush=True)


if __name__ == "__main__":
    main()
