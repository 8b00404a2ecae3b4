"""The Ray actor that holds one bundle, and runs its workers as children. It imports no torch, and so stays small."""

import contextlib
import os
import pickle
import socket
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import NamedTuple

import ray

from tailrace.system.child import Child, Process, new_interpreter


class Node(NamedTuple):
    id: str
    address: str
    accelerators: dict[str, list[str]]
    """By resource, those that Ray has given the bundle."""
    tailrace: str


class BundleActor:
    """Its children die with it, and it dies with the driver."""

    def __init__(self) -> None:
        self._children: dict[int, Child] = {}

    def describe(self) -> Node:
        context = ray.get_runtime_context()
        address = ray.util.get_node_ip_address()
        return Node(context.get_node_id(), address, context.get_accelerator_ids(), version("tailrace"))

    def start(self, target: bytes, env: dict[str, str], folder: str, supervisor: tuple[str, int], secret: bytes) -> int:
        """The child's connection leads straight to the supervisor, so that Ray has no part in what follows."""
        with contextlib.suppress(OSError):  # if not, relative paths start from the job's working_dir
            os.chdir(folder)
        with socket.create_connection(supervisor, timeout=10) as connection:
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(secret)

            def start(descriptors: Sequence[int]) -> Process:
                job, _, lifeline = descriptors
                return new_interpreter((job, connection.fileno(), lifeline), env)

            child = Child(partial(_call, target), start)
        self._children[child.pid] = child
        return child.pid

    def kill(self, pid: int) -> str:
        return self._children.pop(pid).kill()


def _call(target: bytes, connection: Connection) -> None:
    pickle.loads(target)(connection)
