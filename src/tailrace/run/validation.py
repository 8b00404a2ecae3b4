"""The supervisor's side of validation: which versions are owed one, and recording the results as they come.

A version's weights wait in a file, so that they outlast any worker, and the run itself.
"""

from collections.abc import Iterable

from tailrace.config.settings import Settings
from tailrace.observe.terminal import TerminalView
from tailrace.run.fleet.worker import Worker
from tailrace.run.messages import Validate, Validated
from tailrace.rundir.directory import RunDirectory

_MOST_PENDING = 3


class Validation:
    def __init__(
        self, settings: Settings, unvalidated: Iterable[int], directory: RunDirectory, view: TerminalView
    ) -> None:
        """`unvalidated` is what the checkpoint left unfinished."""
        self._settings, self._directory, self._view = settings, directory, view
        self._worker: Worker | None = None
        self._begun = directory.validated_steps()
        owed = [version for version in sorted({0, *unvalidated}) if self.wants(version)]
        self.pending = [version for version in owed if version == 0 or directory.checkpoints.can_validate(version)]
        self._begun.update(self.pending)
        self._drop_weights()

    @property
    def has_room(self) -> bool:
        return len(self.pending) < _MOST_PENDING

    def wants(self, version: int) -> bool:
        return bool(self._settings.data.val) and version not in self._begun

    def hand_to(self, worker: Worker) -> None:
        self._worker = worker
        for version in self.pending:
            self._send(version)

    def begin(self, version: int) -> None:
        self._begun.add(version)
        self.pending.append(version)
        self._send(version)

    def record(self, result: Validated) -> None:
        self._directory.write_samples("val", result.version, result.samples)
        self._directory.amend_metrics(result.version, result.metrics)
        self._view.validation(result.version, result.metrics)
        self.pending.remove(result.version)
        self._drop_weights()

    def _drop_weights(self) -> None:
        """The scores are durable by now, so after a kill at any point the next start comes to the same choice."""
        self._directory.keep_best(self._settings)
        self._directory.checkpoints.drop_validated(self.pending)

    def _send(self, version: int) -> None:
        file = self._directory.checkpoints.unvalidated(version)
        if self._worker:
            self._worker.send(Validate(version, str(file) if version else None))
