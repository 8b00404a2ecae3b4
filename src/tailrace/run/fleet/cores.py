"""Sharing each machine's cores among the workers on it that run a model."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from tailrace.run.fleet.launcher import Machine
from tailrace.run.fleet.worker import Worker
from tailrace.run.messages import SetThreads

_AWAKE_S = 2.0


class Cores:
    def __init__(self, *, lend: bool) -> None:
        """With `lend`, the busy get the cores of the idle. The thread count changes how sums are rounded, so a run
        that must repeat exactly keeps it fixed."""
        self._lend = lend
        self._workers: dict[Machine, list[Worker]] = defaultdict(list)
        self._unsettled: set[Machine] = set()

    def add(self, worker: Worker) -> None:
        self._workers[worker.machine].append(worker)
        self._unsettled.update(self._workers)  # the workers of other machines are told how many peers they have

    def remove(self, worker: Worker) -> None:
        self._workers[worker.machine].remove(worker)
        self._unsettled.update(self._workers)

    def note_idle_or_busy(self, worker: Worker) -> None:
        if self._lend:
            self._unsettled.add(worker.machine)

    def share(self, peers: Mapping[str, int], now: float) -> None:
        """Tell each worker whose share has changed. `peers` has the number of workers in each role."""
        self._unsettled = {machine for machine in self._unsettled if not self._share(machine, peers, now)}

    def _share(self, machine: Machine, peers: Mapping[str, int], now: float) -> bool:
        """Return whether all have been told."""
        workers, told = self._workers[machine], True
        neighbours = Counter(worker.role for worker in workers)
        shares = share_cores(machine.cores, [not worker.status.idle for worker in workers])
        for worker, lent in zip(workers, shares, strict=True):
            cores = lent if self._lend else max(1, machine.cores // neighbours[worker.role])
            if (threads := SetThreads(cores, peers[worker.role])) == worker.threads:
                continue
            # A frozen worker reads nothing, and once its socket was full this process would wait with it.
            if now - worker.heard_at < _AWAKE_S:
                worker.threads = threads
                worker.send(threads)
            else:
                told = False
        return told


def share_cores(cores: int, busy: list[bool]) -> list[int]:
    """Equal shares for the busy, the remainder to the first. An idle worker gets what it would have if it woke."""
    shares = []
    for index in range(len(busy)):
        share, remainder = divmod(cores, sum(busy) + (not busy[index]))
        shares.append(max(1, share + (sum(busy[:index]) < remainder)))
    return shares
