"""The training loop. It decides what the trainers do next, and reads from top to bottom as a run happens.

    start ──> wait for scored groups ──> train ──> commit ──> publish, validate, save ──> finish
                 ^                                                       │
                 └───────────────────────────────────────────────────────┘

At each `yield` the supervisor takes over, so prompts keep flowing and dead workers are replaced during any wait.
"""

import logging
from dataclasses import dataclass
from itertools import islice

from tailrace.config.settings import TrainSettings
from tailrace.errors import Diverged, InputError, RunError
from tailrace.group import Group
from tailrace.run.fleet.monitor import WorkerMonitor
from tailrace.run.fleet.reconciler import Reconciler
from tailrace.run.messages import Train
from tailrace.run.pipeline import Pipeline
from tailrace.run.recorder import Recorder
from tailrace.run.saving import Saver
from tailrace.run.stopping import Stopping
from tailrace.run.store import RowStore
from tailrace.run.trainers import StateLost, Trainers
from tailrace.run.validation import Validation
from tailrace.run.waiting import Waiting, until
from tailrace.trainer.optimizer import learning_rate

log = logging.getLogger(__name__)

_MOST_SKIPPED = 10  # steps in a row with a non-finite gradient


@dataclass
class TrainingLoop:
    settings: TrainSettings
    last_step: int
    pipeline: Pipeline
    store: RowStore
    trainers: Trainers
    validation: Validation
    saver: Saver
    recorder: Recorder
    monitor: WorkerMonitor
    reconciler: Reconciler
    stopping: Stopping
    begun: bool = False
    """Whether every worker has started. Until then no prompt is admitted, and there is nothing to save."""
    skipped: int = 0

    def run(self) -> Waiting[None]:
        """Train to the end. If that fails or is interrupted, save first, unless the weights are lost or ruined."""
        yield from self._start()
        try:
            while not (self.pipeline.finished or self.stopping.requested):
                yield from self._look_after_trainers()
                if groups := (yield from self._wait_for_groups()):
                    yield from self._step(groups)
            if not self.stopping.requested:
                yield from self._finish()
        except (StateLost, Diverged):
            raise
        except Exception as error:
            if self.pipeline.in_step or self.trainers.busy:
                raise
            self.stopping.fail(error)
        if self.stopping.requested:
            yield from self._save_before_stopping()
            raise self.stopping.error or KeyboardInterrupt()

    def _start(self) -> Waiting[None]:
        yield from until("room for the workers", lambda: not self.reconciler.lacking)
        self.reconciler.placement.begun = True
        yield from self.trainers.await_founders()
        if self.pipeline.step:  # every engine loads version 0 by itself
            yield from self._publish()
        while not (self.trainers.complete and self.monitor.all_started() and not self.reconciler.lacking):
            yield "the workers to start"
            yield from self._look_after_trainers()
        self.begun = True
        self.recorder.meter.begin()

    def _wait_for_groups(self) -> Waiting[dict[int, Group]]:
        """Return the next step's groups by their rows, or none if something else must come first."""
        while not (self.pipeline.finished or self.stopping.requested or self._trainers_need_attention()):
            if groups := self.pipeline.take_step():
                return groups
            yield "scored groups"
        return {}

    def _step(self, groups: dict[int, Group]) -> Waiting[None]:
        settings, step = self.settings, self.pipeline.step
        command = Train(step, list(groups), learning_rate(settings, step, self.pipeline.expected_last_step()))
        metrics, error = yield from self.trainers.train(command)
        if error:
            self.stopping.fail(InputError(error))
        if not metrics:
            self.pipeline.undo_step(self.store.lost_rows())
            return

        while (logged := self.store.with_text(dict(islice(groups.items(), settings.log_groups)))) is None:
            yield "storage"
        self.reconciler.reached(step)
        self.recorder.before_step()
        entries, counts, unadapted = self.pipeline.commit()
        self.store.clear_garbage()
        measured = {**metrics, **counts, **self.store.depth()}
        self.recorder.step(step, list(groups.values()), logged, measured, entries, self.reconciler.sizes, unadapted)
        self._count_skipped(bool(metrics["skipped"]))

        validate = _is_due(step, settings.eval_every)
        if (validate or _is_due(step, settings.publish_every)) and not (self.pipeline.finished or self.stopping.error):
            yield from self._publish()
        if validate:
            yield from self._validate()
        if _is_due(step, settings.checkpoint_every):
            yield from self._save()

    def _finish(self) -> Waiting[None]:
        self.pipeline.agent_failures.settle()
        if not self.pipeline.step:
            raise RunError("nothing was trained: every group was filtered or got no score, as ledger.jsonl shows")
        yield from self._validate()
        self.recorder.outcomes(self.pipeline.ledger.commit(self.pipeline.step, trained=[]))
        yield from self._save()
        yield from self.saver.export()
        yield from until("validation", lambda: not self.validation.pending or self.stopping.requested)

    def _save_before_stopping(self) -> Waiting[None]:
        if not (step := self.pipeline.step):
            return
        try:
            yield from self._save()
            self.recorder.say(f"Stopped after step {step}, which is saved. The same command resumes the run.")
            yield from self.saver.export()
        except (InputError, RunError) as error:
            if not self.stopping.error:
                raise
            log.warning("%s", error)  # the first cause is the one to end with

    def _publish(self) -> Waiting[None]:
        """A new version makes room for more prompts."""
        yield from self.trainers.publish(self.pipeline.step)
        self.pipeline.admission.version = self.pipeline.step

    def _validate(self) -> Waiting[None]:
        if self.validation.wants(self.pipeline.step):
            yield from until("earlier validations", lambda: self.validation.has_room or self.stopping.requested)
            yield from self.saver.keep_for_validation()
            self.validation.begin(self.pipeline.step)

    def _save(self) -> Waiting[None]:
        if self.pipeline.step:
            yield from self.saver.checkpoint(self.recorder.meter.time_s(), list(self.validation.pending))

    def _trainers_need_attention(self) -> bool:
        return self.trainers.joining or self.trainers.publisher_lost or self.reconciler.surplus_trainers

    def _look_after_trainers(self) -> Waiting[None]:
        """Do what has to wait until they are between steps."""
        yield from until("surplus trainers to go", lambda: not self.reconciler.surplus_trainers or self.stopping.error)
        if self.trainers.publisher_lost:
            yield from self._publish()
        if self.trainers.joining:
            yield from self.trainers.admit_newcomers()

    def _count_skipped(self, skipped: bool) -> None:
        self.skipped = self.skipped + 1 if skipped else 0
        if self.skipped == _MOST_SKIPPED:
            raise RunError(f"the gradient was not finite in {_MOST_SKIPPED} steps in a row; try a lower train.lr")
        if skipped:
            log.warning("an update of step %d changed nothing, since its gradient was not finite", self.pipeline.step)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
