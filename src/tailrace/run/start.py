"""From settings to a running job, and the tidying up after it."""

import dataclasses
import logging
import shlex
from contextlib import ExitStack, closing
from functools import partial

import pyarrow

from tailrace.comm import Coordinator
from tailrace.config import public_settings, scrub
from tailrace.config.settings import Settings
from tailrace.data import PromptSet
from tailrace.device import CPU
from tailrace.errors import RunError
from tailrace.observe.diagnosis import diagnose
from tailrace.observe.metrics import Metrics
from tailrace.observe.terminal import TerminalView
from tailrace.observe.timeline import Timeline
from tailrace.queue import Server
from tailrace.queue.serving import allow_many_connections
from tailrace.run.checks import check_input, identify
from tailrace.run.fleet.launcher import Launcher
from tailrace.run.fleet.monitor import WorkerMonitor
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.pools import WorkerId
from tailrace.run.fleet.reconciler import Replicas
from tailrace.run.interrupt import Interrupt
from tailrace.run.messages import Validate
from tailrace.run.origin import Origin, find_origin
from tailrace.run.pipeline import Pipeline
from tailrace.run.plan import Plan
from tailrace.run.rows import connect
from tailrace.run.space import check_space
from tailrace.run.supervisor import Supervisor
from tailrace.run.trainers import StateLost
from tailrace.rundir.directory import FORMAT, About, RunDirectory
from tailrace.rundir.resuming import listed
from tailrace.system.disk import PATIENCE_S
from tailrace.system.resources import release_freed_memory

log = logging.getLogger(__name__)

_STORAGE_TIMEOUT_S = 0.5  # how long silent storage holds up one call of the supervisor, which then tries again


def train(settings: Settings, launcher: Launcher) -> list[Metrics]:
    plan, prompts = check_input(settings, training=True)
    pyarrow.default_memory_pool().release_unused()
    release_freed_memory()
    allow_many_connections()
    replicas, identity = Replicas.of(settings), identify(settings, plan.model_folder, prompts)
    (placement := Placement(launcher, settings)).arrange(replicas.all())
    shared_cores = settings.launcher == "local" and placement.kind == CPU
    with ExitStack() as stack:
        view = stack.enter_context(TerminalView())
        view.setFormatter(_Scrubbing(settings))
        directory = stack.enter_context(RunDirectory(settings.run_dir, min(PATIENCE_S, settings.stall_timeout_s)))
        # The supervisor reports the death of storage, with its cause. The queue would also report its dismissal.
        (queue_log := logging.getLogger(Server.__module__)).addFilter(silence := lambda _: False)
        stack.callback(queue_log.removeFilter, silence)
        origin = find_origin(plan, prompts, identity, directory)  # first, so that a refused resume changes nothing
        if origin.complete:
            view.say(f"The run has already finished, after step {origin.step}. The model is in {directory.model.path}")
            return directory.metrics()
        if origin.steps_left:
            check_space(plan, directory, origin.step, origin.last_step)
        directory.describe(About(FORMAT, shared_cores, saved=origin.step > 0))
        timeline = stack.enter_context(closing(directory.open_timeline(partial(scrub, settings=settings))))
        stack.enter_context(directory.loggers).open(settings.log, directory.path, public_settings(settings), timeline)
        interrupt = stack.enter_context(Interrupt())
        while True:
            try:
                step = _train_from(origin, plan, prompts, placement, replicas, directory, timeline, view, interrupt)
                break
            except StateLost as cause:
                log.warning("%s", cause)
                origin = find_origin(plan, prompts, identity, directory, launching=False)
        for finding in diagnose(lines := directory.metrics(), settings, shared_cores=shared_cores):
            view.say(finding.text)
        view.say(f"Curves and answers: tailrace report {shlex.quote(str(directory.path))}")
        view.say(f"Done after step {step}. The model is in {directory.model.path}")
        return lines


class _Scrubbing(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings

    def format(self, record: logging.LogRecord) -> str:
        return scrub(super().format(record), self._settings)


def _train_from(
    origin: Origin,
    plan: Plan,
    prompts: PromptSet,
    placement: Placement,
    replicas: Replicas,
    directory: RunDirectory,
    timeline: Timeline,
    view: TerminalView,
    interrupt: Interrupt,
) -> int:
    """Returns the last step. Every worker starts anew, since the engines may have versions that the trainers lost."""
    settings, manifest, resumed = plan.settings, origin.manifest, origin.step > 0
    directory.go_back_to(manifest)
    # New settings replace the checkpoint's only once a step has been taken with them.
    directory.write_settings(directory.settings_at(origin.step) if resumed else settings)
    record_settings = partial(directory.write_settings, settings, origin.changes)
    view.begin(origin.step, origin.last_step)
    view.say(f"{f'Resuming after step {origin.step}' if resumed else 'Starting'} in {directory.path}")
    if origin.changes and origin.steps_left:
        view.say(f"Changed from step {origin.step + 1} on: {listed(origin.changes)}")
    with ExitStack() as stack:
        # The supervisor gives storage up once it has been silent for this long, and no sooner must anyone else.
        queue = Server(
            host=placement.interface, capacity_bytes=0, unit_timeout_s=settings.silence_s, units_may_return=False
        )
        stack.enter_context(queue)
        # The monitor ends whoever freezes, and says so. The limit is for those on a node that it can no longer reach.
        coordinator = stack.enter_context(Coordinator(placement.interface, silence_s=settings.silence_s + 3))
        checkpoint = directory.checkpoints.folder(manifest.step) if resumed else None
        plan = dataclasses.replace(
            plan,
            queue_address=queue.address,
            comm_address=coordinator.address,
            mark=directory.mark,
            checkpoint=checkpoint,
            step=manifest.step,
        )
        client = stack.enter_context(connect(queue.address, _STORAGE_TIMEOUT_S))
        pipeline = Pipeline(settings, prompts, queue, client, manifest)
        stack.callback(_close_logs, directory, pipeline)
        lend_cores = settings.max_staleness > 0 and placement.kind == CPU
        monitor = stack.enter_context(WorkerMonitor(placement, settings, timeline, lend_cores=lend_cores))
        Supervisor(
            plan,
            manifest,
            origin.last_step,
            pipeline,
            placement,
            monitor,
            replicas,
            directory,
            view,
            interrupt,
            record_settings,
        ).run()
        return pipeline.admission.step


def _close_logs(directory: RunDirectory, pipeline: Pipeline) -> None:
    """A failure here must not hide the one that ended the run."""
    try:
        directory.write_workers([])
        directory.add_to_ledger(pipeline.open_entries())
    except RunError as error:
        log.warning("%s", error)


def evaluate(settings: Settings, launcher: Launcher) -> Metrics:
    plan, _ = check_input(settings, training=False)
    (placement := Placement(launcher, settings)).arrange([worker_id := WorkerId("validator", 0)])
    with WorkerMonitor(placement, settings, lend_cores=False) as monitor:
        while not placement.has_room(worker_id, essential=True):
            monitor.poll("room for the validator")
        validator = monitor.start(worker_id, plan)
        validator.send(Validate(0))
        while not validator.replies:
            monitor.poll("validation")
        return validator.replies[0].metrics
