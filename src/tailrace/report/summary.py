"""All that the page shows of a run, bar the responses themselves."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import get_args

import msgspec

from tailrace.errors import InputError
from tailrace.observe.diagnosis import FEWEST_STEPS, Finding, diagnose
from tailrace.observe.metrics import Metrics
from tailrace.report.curves import Curve, curves
from tailrace.report.headlines import Headline, training_headlines, validation_headlines
from tailrace.report.lanes import Lane, lanes
from tailrace.report.settings import RunSettings
from tailrace.report.status import State, status_of
from tailrace.rundir.directory import About, RunDirectory
from tailrace.rundir.ledger import Outcome
from tailrace.rundir.resuming import listed, unchanged_since

MOST_RUNS = 10


class Summary(msgspec.Struct):
    name: str
    state: State
    status: str
    step: int
    time_s: float
    training: list[Headline]
    validation: list[Headline]
    findings: list[Finding]
    curves: dict[str, Curve]
    lanes: list[Lane]
    ledger: dict[str, int]
    settings: dict[str, str]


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
    # A run records its ending before it removes its snapshot, so in this order one of the two is always found.
    snapshot, about = run.control.snapshot(), run.about()
    lines, changes, shown = run.metrics(), run.changes(), RunSettings.of(run)
    last = lines[-1] if lines else {}
    step = int(last.get("step") or 0)
    status = status_of(run, about, snapshot, shown.settings, step)
    findings = _findings(run, about, shown, lines)
    if status.cause:
        findings.insert(0, Finding(f"The run failed: {status.cause}", kind="failed"))
    for change in changes:
        if change.cause:  # release 0.1.0 wrote causes with their secrets
            change.cause = shown.scrub(change.cause)
    end_s = changes[-1].time_s if changes else 0.0
    if snapshot and changes:
        end_s += max(0.0, snapshot.written_at - run.timeline_file.stat().st_mtime)
    outcomes = Counter(entry.outcome for entry in run.ledger())
    return Summary(
        name=name,
        state=status.state,
        status=status.text,
        step=step,
        time_s=last.get("time_s") or 0.0,
        training=training_headlines(lines),
        validation=validation_headlines(lines),
        findings=findings,
        curves=curves(lines),
        lanes=lanes(changes, end_s),
        ledger={outcome: outcomes[outcome] for outcome in get_args(Outcome)},
        settings=shown.table(),
    )


def _findings(run: RunDirectory, about: About, shown: RunSettings, lines: list[Metrics]) -> list[Finding]:
    changes, findings = run.setting_changes(), []
    if shown.settings:
        since = unchanged_since(changes)
        findings = diagnose(lines, shown.settings, shared_cores=about.shared_cores, since=since)
        if sum((line["step"] or 0) >= max(1, since) for line in lines) < FEWEST_STEPS:
            text = f"The diagnosis begins after {FEWEST_STEPS} steps{' with the same settings' if since else ''}."
            findings = [Finding(text, warning=False, kind="too_early")]
    elif shown.problem:
        findings = [Finding(f"There is no diagnosis, since {shown.problem}", kind="unreadable")]
    for step, together in groupby(changes, lambda change: change.step):
        findings.append(Finding(f"Changed from step {step} on: {listed(list(together))}.", kind="changed"))
    return findings
