"""The training loop. It decides what happens next; the workers do it, and go on generating while it waits."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

import msgspec

from tailrace.errors import Diverged, InputError, RunError
from tailrace.group import Group
from tailrace.observe.metrics import step_metrics
from tailrace.observe.terminal import TerminalView
from tailrace.run.balance import Balance
from tailrace.run.fleet.monitor import Stalled, WorkerMonitor
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.reconciler import Reconciler, Replicas
from tailrace.run.interrupt import Interrupt
from tailrace.run.messages import Train
from tailrace.run.meter import Meter
from tailrace.run.pipeline import Pipeline
from tailrace.run.plan import Plan
from tailrace.run.saving import Saver
from tailrace.run.trainers import ShardedTrainers, StateLost, Trainers
from tailrace.run.validation import Validation
from tailrace.rundir.checkpoints import Manifest
from tailrace.rundir.control import ScaleReply, Snapshot, WorkerState
from tailrace.rundir.directory import RunDirectory
from tailrace.trainer.optimizer import learning_rate

log = logging.getLogger(__name__)
T = TypeVar("T")

_MOST_SKIPPED = 10  # steps in a row with a non-finite gradient
_STATUS_EVERY_S = 0.5
_REGROUPING = "sharded trainers change their number by way of a checkpoint"


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        manifest: Manifest,
        last_step: int,
        pipeline: Pipeline,
        placement: Placement,
        monitor: WorkerMonitor,
        replicas: Replicas,
        directory: RunDirectory,
        view: TerminalView,
        interrupt: Interrupt,
        on_first_step: Callable[[], None],
    ) -> None:
        self._settings, self._saved, self._last_step = plan.settings.train, manifest, last_step
        self._pipeline, self._monitor, self._directory, self._view, self._interrupt = (
            pipeline,
            monitor,
            directory,
            view,
            interrupt,
        )
        self._placement, size = placement, replicas.sizes["trainer"]
        sharded = self._settings.shards > 1
        self._trainers = (
            ShardedTrainers(monitor, plan, self._until, size) if sharded else Trainers(monitor, plan, self._until)
        )
        self._validation = Validation(bool(plan.settings.data.val), manifest.unvalidated, directory, view)
        self._reconciler = Reconciler(
            replicas, plan, placement, monitor, self._trainers, pipeline, self._validation, directory
        )
        self._saver = Saver(plan, directory, self._trainers, self._until)
        self._meter = Meter(monitor, manifest.time_s)
        self._balance = Balance(plan.settings) if Balance.applies(plan.settings, placement.kind) else None
        self._on_first_step: Callable[[], None] | None = on_first_step
        self._fingerprints, self._skipped = plan.fingerprints, 0
        self._admitting, self._shown_at = False, 0.0
        self._error: Exception | None = None

    def run(self) -> None:
        """Train to the end. If that fails or is interrupted, save first, unless the weights are lost or ruined."""
        try:
            self._start()
            self._train_to_the_end()
            if self._stopping:
                self._stop()
        except StateLost:
            if self._failure:
                raise self._failure from None
            raise

    def _train_to_the_end(self) -> None:
        try:
            while not (self._pipeline.finished or self._stopping):
                self._reconcile()
                if groups := self._until("scored groups", self._next_groups):
                    self._take_step(groups)
            if not self._stopping:
                self._finish()
        except (StateLost, Diverged):
            raise
        except Exception as error:
            if self._pipeline.in_step or self._trainers.busy:
                raise
            self._error = self._failure or error

    def _take_step(self, groups: dict[int, Group]) -> None:
        if not self._train(groups):
            return
        settings, step = self._settings, self._step
        validate = settings.eval_every and step % settings.eval_every == 0
        if (validate or step % settings.publish_every == 0) and not (self._pipeline.finished or self._failure):
            self._publish()
        if validate:
            self._validate()
        if settings.checkpoint_every and step % settings.checkpoint_every == 0:
            self._save()

    def _stop(self) -> NoReturn:
        if self._step:
            try:
                self._save()
                self._view.say(f"Stopped after step {self._step}, which is saved. The same command resumes the run.")
                self._saver.export(self._step)
            except (InputError, RunError) as error:
                if not self._failure:
                    raise
                log.warning("%s", error)
        raise self._failure or KeyboardInterrupt()

    @property
    def _failure(self) -> Exception | None:
        return self._error or self._reconciler.failure or self._pipeline.broken_row

    @property
    def _stopping(self) -> bool:
        return self._interrupt.requested or self._failure is not None

    @property
    def _step(self) -> int:
        return self._pipeline.admission.step

    @property
    def _all_started(self) -> bool:
        return self._trainers.complete and self._monitor.started() and not self._reconciler.lacking

    @property
    def _needs_reconciling(self) -> bool:
        trainers, reconciler = self._trainers, self._reconciler
        return trainers.joining or trainers.publisher_lost or reconciler.regrouping or bool(reconciler.surplus())

    def _reconcile(self) -> None:
        """What has to wait until the trainers are between steps."""
        if self._reconciler.regrouping:
            self._save()
            raise StateLost(_REGROUPING)
        self._reconciler.dismiss_surplus()
        if self._trainers.publisher_lost:
            self._publish()
        if self._trainers.joining:
            self._trainers.admit()

    def _start(self) -> None:
        self._pipeline.watch(self._monitor.post)
        self._until("room for the workers", self._has_room)
        self._placement.begun = True
        self._trainers.await_founder()
        if self._step:  # every engine loads version 0 by itself
            self._publish()
        while not self._all_started:
            self._until("the workers to start", lambda: self._needs_reconciling or self._all_started or None)
            self._reconcile()
        self._admitting = True
        self._meter.begin()

    def _has_room(self) -> bool | None:
        if self._trainers.must_regroup(self._reconciler.replicas.sizes["trainer"]):
            raise StateLost(_REGROUPING)
        if self._reconciler.lacking and self._stopping:
            raise KeyboardInterrupt
        return not self._reconciler.lacking or None

    def _finish(self) -> None:
        if not self._step:
            raise RunError("nothing was trained: every group was filtered or got no score, as ledger.jsonl shows")
        self._validate()
        self._directory.add_to_ledger(self._pipeline.ledger.commit(self._step, trained=[]))
        self._save()
        self._saver.export(self._step)
        self._until("validation", lambda: not self._validation.pending or self._stopping or None)

    def _next_groups(self) -> dict[int, Group] | None:
        if self._pipeline.finished or self._stopping or self._needs_reconciling:
            return {}
        return self._pipeline.take_step() or None

    def _train(self, groups: dict[int, Group]) -> bool:
        """Return whether the step was taken."""
        step, samples = self._step, list(groups.values())
        lr = learning_rate(self._settings, step, self._last_step)
        trained, error = self._trainers.train(Train(step, list(groups), lr))
        if error:
            self._error = self._failure or InputError(error)
        if not trained:
            self._pipeline.undo_step()
            return False
        self._reconciler.replicas.reached(step)
        logged = self._until("storage", self._pipeline.to_log)
        if self._on_first_step:
            self._on_first_step()
            self._on_first_step = None
        entries, counts = self._pipeline.commit()
        timing = self._meter.lap(trained["response_tokens"] or 0)
        line = {"step": step, **timing, **step_metrics(step, samples), **trained, **counts, **self._pipeline.depth()}
        self._directory.add_step(line, entries)
        self._directory.write_samples("step", step, logged)
        self._view.step(line)
        sizes = self._reconciler.replicas.sizes
        if self._balance and (advice := self._balance.advice(timing, sizes["trainer"], sizes["rollout"])):
            self._view.say(advice)
        self._skipped = self._skipped + 1 if trained["skipped"] else 0
        if self._skipped == _MOST_SKIPPED:
            raise RunError(f"the gradient was not finite in {_MOST_SKIPPED} steps in a row; try a lower train.lr")
        if self._skipped:
            log.warning("an update of step %d changed nothing, since its gradient was not finite", step)
        return True

    def _publish(self) -> None:
        self._trainers.publish(self._step)
        self._pipeline.admission.version = self._step
        self._admit()

    def _admit(self) -> None:
        if self._admitting and not self._stopping:
            self._pipeline.admit()

    def _validate(self) -> None:
        if self._validation.wants(self._step):
            self._until("earlier validations", lambda: self._validation.has_room or self._stopping or None)
            self._saver.keep_for_validation(self._step)
            self._validation.begin(self._step)

    def _save(self) -> None:
        if not self._step:
            return
        self._saved = msgspec.structs.replace(
            self._saved,
            fingerprints=self._fingerprints,
            step=self._step,
            time_s=self._meter.time_s(),
            position=self._pipeline.stream.position,
            open_groups=[(entry.row, entry.epoch) for entry in self._pipeline.open_entries()],
            ledger_bytes=self._directory.flush(),
            unvalidated=list(self._validation.pending),
            at_broken_row=self._pipeline.broken_row is not None,
        )
        self._saver.checkpoint(self._saved)

    def _until(self, waiting_for: str, result: Callable[[], T | None]) -> T:
        """Every wait in the loop is this one: it keeps prompts flowing, and ends in an error if the run stalls."""
        while True:
            found = result()
            with self._deferring_errors():
                self._admit()
            if found is not None:
                return found
            with self._deferring_errors():
                self._monitor.poll(waiting_for)
                self._validation.collect()
                if time.monotonic() - self._shown_at > _STATUS_EVERY_S:
                    self._show(waiting_for)

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """An error elsewhere must not cut short what the trainers are doing. It stops the run once they have saved."""
        try:
            yield
        except (StateLost, Diverged):
            raise
        except Exception as error:
            stalled_again = isinstance(error, Stalled) and self._failure
            self._error = self._failure or error
            if stalled_again:
                raise self._error from None
        if self._failure and not self._admitting:  # the run has not begun, so there is nothing to save
            raise self._failure

    def _show(self, waiting_for: str) -> None:
        """To the terminal and to `tailrace status`. It is also when `tailrace scale` is heard, and new room is seen."""
        control, admission, self._shown_at = self._directory.control, self._pipeline.admission, time.monotonic()
        self._reconciler.fill()
        replicas = self._reconciler.replicas
        if (request := control.request()) and request.id != replicas.reply.request:
            try:
                self._reconciler.resize(request.sizes)
                replicas.reply = ScaleReply(request.id)
            except InputError as refusal:
                replicas.reply = ScaleReply(request.id, str(refusal))
        workers = [
            WorkerState(w.role, w.rank, w.process.pid, w.machine.name, w.status.version, w.status.activity)
            for w in self._monitor.workers
        ]
        workers += [WorkerState(*vacant, None, "", None, "waiting for room") for vacant in self._reconciler.vacant]
        queue = self._pipeline.depth()
        control.show(
            Snapshot(self._step, self._last_step, admission.version, waiting_for, queue, workers, replicas.reply)
        )
        self._view.refresh({f"{w.role} {w.rank}": w.activity for w in workers if w.role != "storage"})
