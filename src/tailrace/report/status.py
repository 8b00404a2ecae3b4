"""Whether a run is going, and if not, how it ended."""

import textwrap
import time
from dataclasses import dataclass
from typing import Literal

from tailrace.config.settings import Settings
from tailrace.rundir.control import Snapshot
from tailrace.rundir.directory import About, RunDirectory

State = Literal["starting", "running", "finished", "stopped", "failed", "killed"]

_SILENT_S = 30.0  # a live run renews its snapshot every second
_STARTING_S = 600.0  # before its first one it may be copying a model, or waiting for a logger


@dataclass(frozen=True)
class Status:
    state: State
    text: str
    """One line."""
    cause: str = ""
    """The whole message of a failure."""


def status_of(
    run: RunDirectory, about: About, snapshot: Snapshot | None, settings: Settings | None, step: int
) -> Status:
    """`step` is the last one in the logs."""
    if about.ending:
        return _ended(about.ending.outcome, _place(step, about.last_step), about.ending.cause)
    if snapshot:  # a run that ends by itself removes it
        if time.time() - snapshot.written_at <= _SILENT_S:
            return Status("running", f"running to step {snapshot.last_step}, waiting for {snapshot.waiting_for}")
        place = _place(step, snapshot.last_step)
        return Status("killed", f"killed or suspended {place}, while waiting for {snapshot.waiting_for}")
    if time.time() - run.opened_at() <= _STARTING_S:
        return Status("starting", "starting")
    # Release 0.1.0 recorded no ending, and nor can a run whose disk is full.
    last_step = about.last_step
    if last_step is None and settings:
        last_step = settings.train.steps
        if settings.train.epochs and run.model.has_weights():  # that release exported only at the end
            last_step = step
    if last_step and step >= last_step:
        return Status("finished", "finished")
    return Status("stopped", f"stopped {_place(step, last_step)}, with no cause recorded")


def _ended(outcome: State, place: str, cause: str) -> Status:
    if outcome == "failed":
        first_line = textwrap.shorten(cause.strip().partition("\n")[0], 200, placeholder=" …")
        return Status(outcome, f"failed {place}: {first_line}", cause)
    return Status(outcome, "finished" if outcome == "finished" else f"stopped {place}")


def _place(step: int, last_step: int | None) -> str:
    return f"at step {step} of {last_step}" if last_step else f"at step {step}"
