"""All that the page shows of a run, bar the responses themselves."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import get_args

import msgspec

from tailrace.errors import InputError
from tailrace.observe.diagnosis import Finding, diagnose
from tailrace.report.curves import Curve, curves
from tailrace.report.lanes import Lane, lanes
from tailrace.report.responses import sheet_names
from tailrace.report.settings import RunSettings
from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.ledger import Outcome
from tailrace.rundir.resuming import listed

MOST_RUNS = 10

_SILENT_S = 30.0  # a live run renews its status every second


class Summary(msgspec.Struct):
    name: str
    status: str
    step: int
    time_s: float
    findings: list[Finding]
    curves: dict[str, Curve]
    lanes: list[Lane]
    ledger: dict[str, int]
    settings: dict[str, str]
    sheets: list[str]


def open_runs(paths: Sequence[Path]) -> dict[str, RunDirectory]:
    """By the shortest names that tell them apart."""
    found = {path.expanduser().resolve(): path for path in paths}
    if len(found) > MOST_RUNS:
        raise InputError(f"a report compares at most {MOST_RUNS} runs, and {len(found)} were given")
    for path, given in found.items():
        if not (path / "run.json").is_file():
            inside = min((file.parent.name for file in path.glob("*/run.json")), default=None)
            hint = f". Did you mean {given / inside}?" if inside else ""
            raise InputError(f"{given} is not a run directory: it has no run.json{hint}")
    parent = os.path.commonpath([path.parent for path in found])
    distinct = len({path.name for path in found}) == len(found)
    return {path.name if distinct else str(path.relative_to(parent)): RunDirectory(str(path)) for path in found}


def summarise(name: str, run: RunDirectory) -> Summary:
    about, lines, changes, snapshot = run.about(), run.metrics(), run.changes(), run.control.snapshot()
    shown, findings = RunSettings.of(run), []
    if shown.settings:
        findings = diagnose(lines, shown.settings, shared_cores=about.shared_cores)
    elif shown.problem:
        findings = [Finding(f"There is no diagnosis, since {shown.problem}")]
    for step, together in groupby(run.setting_changes(), lambda change: change.step):
        findings.append(Finding(f"Changed from step {step} on: {listed(list(together))}."))
    # Release 0.1.0 wrote causes with their secrets.
    changes = [msgspec.structs.replace(change, cause=shown.scrub(change.cause)) for change in changes]
    end_s = changes[-1].time_s if changes else 0.0
    status = "not running"
    if snapshot:  # a run that ends by itself removes it
        end_s += max(0.0, snapshot.written_at - run.timeline_file.stat().st_mtime) if changes else 0.0
        status = f"running to step {snapshot.last_step}, waiting for {snapshot.waiting_for}"
        if time.time() - snapshot.written_at > _SILENT_S:
            status = f"killed or suspended while waiting for {snapshot.waiting_for}"
    outcomes = Counter(entry.outcome for entry in run.ledger())
    last = lines[-1] if lines else {}
    return Summary(
        name=name,
        status=status,
        step=int(last.get("step") or 0),
        time_s=last.get("time_s") or 0.0,
        findings=findings,
        curves=curves(lines),
        lanes=lanes(changes, end_s),
        ledger={outcome: outcomes[outcome] for outcome in get_args(Outcome)},
        settings=shown.table(),
        sheets=sheet_names(run.samples),
    )
