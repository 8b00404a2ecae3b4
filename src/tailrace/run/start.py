"""From settings to a running job, and the tidying up after it."""

import dataclasses
import logging
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import pyarrow

from tailrace.comm import Coordinator
from tailrace.config import public_settings, scrub
from tailrace.config.settings import Settings
from tailrace.data import PromptSet
from tailrace.device import CPU
from tailrace.errors import InputError, RunError
from tailrace.observe.diagnosis import diagnose
from tailrace.observe.metrics import Metrics
from tailrace.observe.terminal import TerminalView
from tailrace.observe.timeline import Timeline
from tailrace.queue import Server
from tailrace.run.balance import Balance
from tailrace.run.chaining import Start, check_not_own, is_chained, start_training
from tailrace.run.checks import check_input, identify
from tailrace.run.fleet.launcher import Launcher
from tailrace.run.fleet.monitor import WorkerMonitor
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.reconciler import Reconciler
from tailrace.run.loop import TrainingLoop
from tailrace.run.memory import check_memory
from tailrace.run.meter import Meter
from tailrace.run.origin import Origin, find_origin
from tailrace.run.pipeline import Pipeline
from tailrace.run.plan import Plan
from tailrace.run.recorder import Recorder
from tailrace.run.rows import connect
from tailrace.run.saving import Saver
from tailrace.run.space import check_space
from tailrace.run.stopping import Stopping
from tailrace.run.storage import queue_settings, start_queue
from tailrace.run.store import RowStore
from tailrace.run.supervisor import Supervisor
from tailrace.run.trainers import StateLost, Trainers
from tailrace.run.validation import Validation
from tailrace.rundir.directory import FORMAT, About, Ending, RunDirectory
from tailrace.rundir.resuming import listed, unchanged_since
from tailrace.system.disk import PATIENCE_S
from tailrace.system.resources import allow_many_connections, release_freed_memory

log = logging.getLogger(__name__)

_STORAGE_TIMEOUT_S = 0.5  # how long silent storage holds up one call of the supervisor, which then tries again


def train(settings: Settings, launcher: Launcher) -> list[Metrics]:
    directory = RunDirectory(settings.run_dir, min(PATIENCE_S, settings.stall_timeout_s))
    with ExitStack() as stack:
        start = Start.as_given(settings)
        with ExitStack() as if_refused:
            if chained := is_chained(settings):  # the checks need the run's own copy of such a model
                check_not_own(settings)
                stack.enter_context(directory)
                if_refused.callback(directory.remove_if_new)
                start = start_training(settings, directory)
                settings = start.settings
            plan, prompts = check_input(settings, start, training=True)
            storage = stack.enter_context(queue_settings(settings, launcher.interface))
            if_refused.pop_all()
        pyarrow.default_memory_pool().release_unused()
        release_freed_memory()
        allow_many_connections()
        identity = identify(settings, plan.model_folder, prompts)
        if start.adapter:
            identity["lora"] += " continued"
        reconciler = Reconciler(settings, Placement(settings, launcher))
        launcher.reserve(reconciler.arrange([]))
        shared_cores = settings.launcher == "local" and launcher.kind == CPU
        view = stack.enter_context(TerminalView(algorithm=settings.algorithm.name))
        view.setFormatter(_Scrubbing(settings))
        if not chained:
            stack.enter_context(directory)
        # The supervisor reports the death of storage, with its cause. The queue would also report its dismissal.
        (queue_log := logging.getLogger(Server.__module__)).addFilter(silence := lambda _: False)
        stack.callback(queue_log.removeFilter, silence)
        origin = find_origin(plan, prompts, identity, directory)  # first, so that a refused resume changes nothing
        if origin.complete:
            view.say(f"The run has already finished, after step {origin.step}. The model is in {directory.model.path}")
            return directory.metrics()
        if origin.steps_left:
            directory.checkpoints.drop_unfinished()  # what a kill has left takes room too
            check_space(plan, directory, origin.step, origin.last_step)
            check_memory(plan, reconciler.placement.layout, launcher.kind)
        directory.write_lineage(start.as_lineage(plan.model_folder, plan.teachers))
        for note in start.notes():
            view.say(note)
        for name, fit in plan.fits.items():
            view.say(f"{name} runs in {fit}.")
        directory.describe(About(FORMAT, shared_cores, saved=origin.step > 0, last_step=origin.last_step))
        stack.enter_context(_noting_an_early_end(directory, settings))
        timeline = stack.enter_context(closing(directory.open_timeline(partial(scrub, settings=settings))))
        stack.enter_context(directory.loggers).open(settings.log, directory.path, public_settings(settings), timeline)
        stopping = stack.enter_context(Stopping())
        launch = _Launch(plan, prompts, launcher, storage, reconciler, directory, timeline, view, stopping)
        while True:
            try:
                step = launch.train_from(origin)
                break
            except StateLost as cause:
                log.warning("%s", cause)
                if stopping.requested:
                    raise KeyboardInterrupt from None
                origin = find_origin(plan, prompts, identity, directory, launching=False)
        directory.note_ending(Ending("finished"))
        lines, since = directory.metrics(), unchanged_since(directory.setting_changes())
        for finding in diagnose(lines, settings, shared_cores=shared_cores, since=since):
            view.say(finding.text)
        view.say(f"Curves and responses: tailrace report {shlex.quote(str(directory.path))}")
        view.say(f"Done after step {step}. The model is in {directory.model.path}")
        return lines


@contextmanager
def _noting_an_early_end(directory: RunDirectory, settings: Settings) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        directory.note_ending(Ending("stopped"))
        raise
    except Exception as error:
        message = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        # A file's name may have bytes that are not UTF-8, which JSON cannot hold.
        cause = scrub(message, settings).encode(errors="backslashreplace").decode()
        directory.note_ending(Ending("failed", cause))
        raise


class _Scrubbing(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings

    def format(self, record: logging.LogRecord) -> str:
        return scrub(super().format(record), self._settings)


@dataclasses.dataclass
class _Launch:
    """What lasts for as long as the command does, however often the run goes back to a checkpoint."""

    plan: Plan
    prompts: PromptSet
    launcher: Launcher
    queue_settings: dict[str, Any]
    reconciler: Reconciler
    directory: RunDirectory
    timeline: Timeline
    view: TerminalView
    stopping: Stopping

    def train_from(self, origin: Origin) -> int:
        """Return the last step. Every worker starts anew, as engines may have versions that the trainers lost."""
        settings, directory, interface = self.plan.settings, self.directory, self.launcher.interface
        directory.go_back_to(origin.manifest)
        if not origin.step:
            directory.write_settings(settings)
        self.view.begin(origin.step, origin.last_step)
        self.view.say(f"{f'Resuming after step {origin.step}' if origin.step else 'Starting'} in {directory.path}")
        if origin.changes and origin.steps_left:
            self.view.say(f"Changed from step {origin.step + 1} on: {listed(origin.changes)}")
        with ExitStack() as stack:
            queue = stack.enter_context(start_queue(self.queue_settings))
            # The monitor ends whoever freezes, and says so. This limit is for a node that it can no longer reach.
            coordinator = stack.enter_context(Coordinator(interface, silence_s=settings.silence_s + 3))
            plan = dataclasses.replace(
                self.plan,
                queue_address=queue.address,
                comm_address=coordinator.address,
                mark=directory.mark,
                checkpoint=directory.checkpoints.folder(origin.step) if origin.step else None,
                step=origin.step,
            )
            record = directory.checkpoints.prompt_record(origin.manifest)
            pipeline = Pipeline(settings, self.prompts, origin.manifest, record)
            client = stack.enter_context(connect(queue.address, _STORAGE_TIMEOUT_S))
            store = RowStore(settings, queue, client, pipeline)
            stack.callback(self._close_logs, pipeline)
            lend = settings.max_staleness > 0 and self.launcher.kind == CPU
            monitor = WorkerMonitor(self.launcher, self.reconciler.placement, settings, self.timeline, lend_cores=lend)
            loop = self._make_loop(origin, pipeline, store, stack.enter_context(monitor))
            Supervisor(plan, loop, self.launcher, directory, self.view).run()
            return pipeline.step

    def _make_loop(self, origin: Origin, pipeline: Pipeline, store: RowStore, monitor: WorkerMonitor) -> TrainingLoop:
        settings, manifest = self.plan.settings, origin.manifest
        trainers = Trainers(settings.train.shards)
        balance = Balance(settings) if Balance.applies(settings, self.launcher.kind) else None
        meter = Meter(monitor, manifest.time_s)
        return TrainingLoop(
            settings.train,
            origin.last_step,
            pipeline,
            store,
            trainers,
            Validation(settings, manifest.unvalidated, self.directory, self.view),
            Saver(self.plan, manifest, self.directory, pipeline, trainers),
            Recorder(
                settings,
                origin.changes,
                self.directory,
                self.view,
                meter,
                balance,
                by_source=len(self.prompts.sources) > 1,
            ),
            monitor,
            self.reconciler,
            self.stopping,
        )

    def _close_logs(self, pipeline: Pipeline) -> None:
        """A failure here must not hide the one that ended the run."""
        try:
            self.directory.write_workers([])
            self.directory.add_to_ledger(pipeline.open_entries())
        except RunError as error:
            log.warning("%s", error)
