"""The process's default queue, for code that would rather not pass a client around."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

from tailrace.queue.client import Client
from tailrace.queue.compat.discovery import cluster, family
from tailrace.queue.server import Server

log = logging.getLogger(__name__)


class _Default:
    """A client, the server if it is this process's, and the offers through which other processes find it."""

    def __init__(self, address: str, server: Server | None = None, *, found: bool = False) -> None:
        self.address, self.server, self.client = address.strip(), server, Client(address)
        self.found, self.pid = found, os.getpid()
        self.family_offer = family.Offer(self.address)
        self.cluster_offer: cluster.Offer | None = None

    def is_unoffered(self) -> bool:
        """Whether this process has joined a Ray cluster that has not been offered the queue."""
        if not cluster.joined() or (self.cluster_offer and self.cluster_offer.is_current()):
            return False
        return not self.found or cluster.is_driver()  # a worker would go on offering it after the driver's close()

    def is_outlived(self) -> bool:
        """Whether another process's queue has ended and a new one is offered, as a pool's worker may come to see."""
        if not self.found and self.pid == os.getpid():
            return False
        try:
            self.client.get_stats()
        except (ConnectionError, PermissionError):
            return (family.find() or (cluster.find() if cluster.joined() else None)) not in (None, self.address)
        return False

    def close(self) -> None:
        self.family_offer.withdraw()
        if self.cluster_offer:
            self.cluster_offer.withdraw()
        self.client.close()
        if self.server:
            self.server.close()


_lock = threading.RLock()
_default: _Default | None = None


def init(conf: Mapping[str, Any] | None = None, *, address: str | None = None, **settings: Any) -> dict[str, Any]:
    """Attach to the queue at `address` or in TAILRACE_QUEUE_ADDRESS, or to that of an ancestor process or of the Ray
    cluster; failing all, start one here.

    Harmless to repeat. Returns what `init` and `StreamingDataset` take as a configuration in other processes.
    """
    global _default
    chosen = {**(conf or {}), **settings}
    configured = chosen.pop("address", None)
    address = address or configured
    with _lock:
        if _default is not None and _default.is_outlived():
            close()
        if _default is None:
            _default = _attach(address) or _start(chosen)
            if _default.found and chosen:
                log.warning("attached to the queue of another process, so the settings given to init() have no effect")
        elif address is not None and address.strip() != _default.address:
            raise RuntimeError("this process is attached to another queue; call close() first")
        cluster.when_joining(_offer_to_cluster)
        _offer_to_cluster()
        return {"address": _default.address}


def address() -> str:
    """What another process passes to `init`. It contains the queue's secret."""
    return _current().address


def get_client() -> Client:
    return _current().client


def get_metrics_endpoint() -> str | None:
    """`host:port`, if the queue serves metrics."""
    return current.client._session.metrics_endpoint if (current := _existing()) else None


def save_checkpoint(
    checkpoint_dir: str | os.PathLike[str], *, include_storage: bool = True, metadata: Any = None
) -> None:
    """Payloads are saved whatever `include_storage` says, as TransferQueue does for its own units: they do not outlive
    the queue, so a checkpoint without them could not be loaded."""
    get_client().save_checkpoint(checkpoint_dir, metadata=metadata)


def load_checkpoint(checkpoint_dir: str | os.PathLike[str]) -> Any:
    return get_client().load_checkpoint(checkpoint_dir)


def close() -> None:
    """Detach from the queue, and stop it if this process started it. Harmless to repeat."""
    global _default
    with _lock:
        if _default is not None:
            closing, _default = _default, None
            closing.close()


def _attach(address: str | None = None) -> _Default | None:
    if address := address or os.environ.get(family.ADDRESS_VARIABLE):
        return _Default(address)
    if address := family.find():
        return _Default(address, found=True)
    if not (address := cluster.find()):
        return None
    try:
        return _Default(address, found=True)
    except ConnectionError as error:
        raise ConnectionError(
            f"{error}. If it is on another node, its process must call ray.init() before init(), or give init() a host"
        ) from error


def _start(settings: dict[str, Any]) -> _Default:
    if host := cluster.node_address():
        settings = {"host": host, **settings}
    server = Server(settings)
    try:
        started = _Default(server.address, server)
        started.cluster_offer = cluster.Offer(server.address) if cluster.joined() else None
    except BaseException:
        server.close()
        raise
    if started.cluster_offer and started.cluster_offer.address != server.address:  # another worker was quicker
        started.close()
        return _Default(started.cluster_offer.address, found=True)
    return started


def _offer_to_cluster() -> None:
    with _lock:
        if _default and _default.is_unoffered():
            _default.cluster_offer = cluster.Offer(_default.address)
            if _default.cluster_offer.address != _default.address:
                log.warning("this Ray cluster has another queue already, and its workers will attach to that one")


def _existing() -> _Default | None:
    """As in TransferQueue, a process that has not called `init` attaches on first use."""
    global _default
    if (current := _default) is None or current.is_unoffered():
        with _lock:
            current = _default = _default or _attach()
            _offer_to_cluster()
    return current


def _current() -> _Default:
    if (current := _existing()) is None:
        raise RuntimeError("there is no queue yet; call init() first")
    return current


def _renew_lock() -> None:
    """A forked child stays attached, but lacks any thread that held the lock."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
