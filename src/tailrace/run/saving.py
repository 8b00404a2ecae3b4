"""Having the trainers write: checkpoints, the exported model, and the weights for a validation."""

import errno
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tailrace.config import dump_settings
from tailrace.run.messages import Command, Export, Save, SaveForValidation
from tailrace.run.plan import Plan
from tailrace.run.trainers import Trainers, Until
from tailrace.rundir.checkpoints import Manifest
from tailrace.rundir.directory import RunDirectory


class Saver:
    """Each write waits for a disk that is full. Meanwhile, and while files are read, the other workers are served."""

    def __init__(self, plan: Plan, directory: RunDirectory, trainers: Trainers, until: Until) -> None:
        self._plan, self._directory, self._trainers, self._until = plan, directory, trainers, until
        self._exports = [directory.model, directory.adapter] if plan.settings.lora.rank else [directory.model]

    def checkpoint(self, manifest: Manifest) -> None:
        """A model that is already there is renewed too, so that it never lags behind the checkpoints."""
        self._trainers.check_alike()
        self._patiently(partial(self._checkpoint, manifest))
        self._directory.note_saved()
        if self._directory.model.has_weights():
            self.export(manifest.step)

    def export(self, step: int) -> None:
        """Call it when the trainers have the weights of that step's checkpoint."""
        checkpoint = self._directory.checkpoints.digest(step)
        if not all(folder.holds(checkpoint) for folder in self._exports):
            self._patiently(partial(self._export, step, checkpoint))

    def keep_for_validation(self, step: int) -> None:
        def keep() -> None:
            with self._directory.checkpoints.keeping(step) as file:
                self._ask(SaveForValidation(str(file)), "weights to be written for validation")

        self._patiently(keep)

    def _checkpoint(self, manifest: Manifest) -> None:
        checkpoints, settings = self._directory.checkpoints, self._plan.settings
        if manifest.step in checkpoints.steps():
            checkpoints.amend(manifest)
            return
        with checkpoints.saving(manifest, dump_settings(settings), settings.train.keep_checkpoints) as draft:
            written = self._ask(Save(str(draft.folder)), "the checkpoint to be written")
            draft.checksums.update({file.name: value for file, value in written.items()})

    def _export(self, step: int, checkpoint: str) -> None:
        with ExitStack() as stack:
            drafts = [str(stack.enter_context(folder.drafting())) for folder in self._exports]
            written = self._ask(Export(*drafts), "the model to be written")
            thread = stack.enter_context(ThreadPoolExecutor(1))
            for folder in self._exports:
                installing = thread.submit(folder.install, step, checkpoint, written)
                while not wait([installing], timeout=0.1).done:
                    self._serve_workers("the model to be put in place", 0.1)
                installing.result()

    def _ask(self, command: Command, waiting_for: str) -> dict[Path, str]:
        """Return the checksums of the files that the trainers wrote."""
        replies = self._trainers.ask_one(command, waiting_for)
        if failed := [reply.error for reply in replies if reply.error]:
            raise OSError(errno.EIO, failed[0])
        return {Path(file): value for reply in replies for file, value in reply.files.items()}

    def _patiently(self, write: Callable[[], None]) -> None:
        self._directory.patience.write(write, pause=partial(self._serve_workers, "room on the disk"))

    def _serve_workers(self, waiting_for: str, seconds: float) -> None:
        end = time.monotonic() + seconds
        self._until(waiting_for, lambda: time.monotonic() > end or None)
