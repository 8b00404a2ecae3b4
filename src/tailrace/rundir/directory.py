"""The run directory: its lock and its logs."""

import logging
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from filelock import Timeout

from tailrace.config import dump_settings, load_settings, public_settings
from tailrace.config.settings import Settings
from tailrace.errors import InputError
from tailrace.observe.loggers import Loggers
from tailrace.observe.metrics import Metrics
from tailrace.observe.timeline import Change, Timeline
from tailrace.rundir import lineage
from tailrace.rundir.best import best_metric, is_validated, ranked_steps, steps_to_keep
from tailrace.rundir.checkpoints import Checkpoints, Manifest
from tailrace.rundir.control import Control
from tailrace.rundir.export import ExportFolder
from tailrace.rundir.ledger import Entry
from tailrace.rundir.resuming import SettingChange
from tailrace.rundir.samples import IMAGES, Sample
from tailrace.system.disk import (
    PATIENCE_S,
    Patience,
    append,
    cut_to_whole_lines,
    make_durable,
    read_lines,
    reading,
    replace_file,
    require_format,
)

log = logging.getLogger(__name__)

FORMAT = 1

_OURS = (
    *("config.yaml", "settings.json", "changes.jsonl", "metrics.jsonl", "ledger.jsonl", "timeline.jsonl", "samples"),
    *("checkpoints", "model", "model.partial", "model.replaced", "adapter", "adapter.partial", "adapter.replaced"),
    *("workers.json", "status.json", "scale.json", lineage.START, lineage.FILE),
)
_SAMPLES_FILE = re.compile(r"(?:step|val)-(\d{6,})\.(?:jsonl|partial)")
_lines = msgspec.json.Encoder().encode_lines


class Ending(msgspec.Struct):
    outcome: Literal["finished", "stopped", "failed"]
    cause: str = ""
    """The message of a failure, with no secret in it."""


class About(msgspec.Struct):
    format: int
    shared_cores: bool = False
    """Whether all the workers last computed on one CPU, which the settings leave open."""
    saved: bool = False
    """Whether a checkpoint was ever saved here. If it is gone, the logs are all that is left of that run."""
    last_step: int | None = None
    """The step that the latest launch set out to reach."""
    ending: Ending | None = None
    """How that launch ended. It is None while it is going, and after a kill."""


class RunDirectory:
    """Enter it to write. Reading needs no lock."""

    def __init__(self, path: str, patience_s: float = PATIENCE_S) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.model, self.adapter = ExportFolder(self.path / "model"), ExportFolder(self.path / "adapter")
        self.start = self.path / lineage.START
        self._metrics, self._ledger = self.path / "metrics.jsonl", self.path / "ledger.jsonl"
        self.samples, self.settings_file = self.path / "samples", self.path / "config.yaml"
        self._marker, self.timeline_file = self.path / "run.json", self.path / "timeline.jsonl"
        self._setting_changes, self._public_settings = self.path / "changes.jsonl", self.path / "settings.json"
        self.control, self.loggers = Control(self.path), Loggers()
        self.patience = Patience(self.path, patience_s)
        self._unwritten: dict[Path, bytes] = defaultdict(bytes)  # lines that a failing disk has refused
        self._lock, self._is_new = self.control.lock(), False
        self.mark = self.path / f".mark-{secrets.token_hex(8)}"

    def __enter__(self) -> Self:
        if self._marker.exists():
            self.about()
        elif taken := [name for name in _OURS if (self.path / name).exists()]:
            raise InputError(f"run_dir: {self.path} is not a run directory, and a run would overwrite its {taken[0]}")
        try:
            self._is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=1)  # `tailrace status` takes it for an instant
            if not self._marker.exists():
                replace_file(self._marker, _lines([About(FORMAT)]))
            self._tidy()
            for folder in (self.model, self.adapter):
                folder.recover()
            self.mark.touch()
        except Timeout:
            raise InputError(f"run_dir: {self.path} is in use by a run that is still going") from None
        except OSError as error:
            self._lock.release()
            raise InputError(f"run_dir: cannot use {self.path}: {error.strerror}") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._tidy()
        self._lock.release()

    def remove_if_new(self) -> None:
        """For a run that is refused after it has made the directory, and before it has begun."""
        if self._is_new:
            shutil.rmtree(self.start, ignore_errors=True)
            with suppress(OSError):
                for file in (self.mark, self._marker, Path(self._lock.lock_file)):
                    file.unlink(missing_ok=True)
                self.path.rmdir()

    def owns(self, path: Path) -> bool:
        """Tell whether the path is, or is inside, something that a run writes here."""
        return any(path.resolve().is_relative_to((self.path / name).resolve()) for name in _OURS)

    def about(self) -> About:
        with reading(self._marker, "Choose another run_dir."):
            require_format(self._marker, FORMAT)
            return msgspec.json.decode(self._marker.read_bytes(), type=About)

    def describe(self, about: About) -> None:
        self._replace(self._marker, _lines([about]))

    def note_saved(self) -> None:
        if not (about := self.about()).saved:
            self.describe(msgspec.structs.replace(about, saved=True))

    def note_ending(self, ending: Ending) -> None:
        """The first one stands. It neither waits nor raises, since the disk may be why the run is ending."""
        with suppress(OSError, InputError):
            if not (about := self.about()).ending:
                replace_file(self._marker, _lines([msgspec.structs.replace(about, ending=ending)]))

    def opened_at(self) -> float:
        """Return the time at which a run entered the directory, or 0 if it has left. One that is killed never does."""
        with suppress(OSError):
            return max((mark.stat().st_mtime for mark in self.path.glob(".mark-*")), default=0.0)
        return 0.0

    def require_no_results(self) -> None:
        """Call it when there is no checkpoint, before the run starts from the beginning."""
        if self.about().saved or self.model.has_weights() or self.adapter.has_weights():
            raise InputError(
                f"run_dir: {self.path} holds the results of a run, and no checkpoint to resume it from. A new run "
                "would overwrite them: choose another run_dir"
            )

    def open_timeline(self, scrub: Callable[[str], str] = str) -> Timeline:
        earlier = self.changes() if self.checkpoints.steps() else []
        return self.patience.write(partial(Timeline, self.timeline_file, earlier, scrub))

    def settings_at(self, step: int) -> Settings:
        """Read the settings with which the step of that checkpoint was taken."""
        own = self.checkpoints.settings_file(step)
        if not (own.exists() or self.settings_file.exists()):
            raise InputError(f"{self.settings_file} is missing, so nothing says how that run was made: put it back")
        return load_settings(own if own.exists() else self.settings_file)

    def go_back_to(self, manifest: Manifest) -> None:
        """Cut the logs back to the checkpoint, so that they describe the history that the weights really have."""
        last = manifest.step or -1  # with no checkpoint, the validation of step 0 goes too
        self._unwritten.clear()
        self._replace(self._metrics, _lines(line for line in self.metrics() if (line["step"] or 0) <= last))
        self.patience.write(partial(cut_to_whole_lines, self._ledger, manifest.ledger_bytes))
        if self._ledger.stat().st_size < manifest.ledger_bytes:
            log.warning("%s is shorter than it was at the checkpoint, so it lacks some groups", self._ledger)
        self.patience.write(partial(self.samples.mkdir, exist_ok=True))
        for file in self.samples.iterdir():
            if (name := _SAMPLES_FILE.fullmatch(file.name)) and int(name[1]) > last:
                file.unlink()
        self.checkpoints.drop_unfinished()
        for step in self.checkpoints.steps():
            if not (own := self.checkpoints.settings_file(step)).exists():
                self._replace(own, dump_settings(self.settings_at(step)).encode(), private=True)
        if manifest.step:
            self._go_back_to_settings(manifest.step)
        else:
            self._setting_changes.unlink(missing_ok=True)
        self.loggers.begin(last + 1)

    def _go_back_to_settings(self, step: int) -> None:
        """config.yaml is left alone unless it is of steps that are lost, since the user may be editing it."""
        changes = self.setting_changes()
        undone = any(change.step > step for change in changes)
        if undone or not (self.settings_file.exists() and self._public_settings.exists()):
            self.write_settings(self.settings_at(step))
        if undone:
            self._replace(self._setting_changes, _lines(change for change in changes if change.step <= step))

    def write_settings(self, settings: Settings, changes: Sequence[SettingChange] = ()) -> None:
        if changes:
            self._append(self._setting_changes, changes)
        self._replace(self.settings_file, dump_settings(settings).encode(), private=True)
        self._replace(self._public_settings, msgspec.json.format(msgspec.json.encode(public_settings(settings))))

    def write_lineage(self, sources: lineage.Lineage) -> None:
        self._replace(self.path / lineage.FILE, msgspec.json.format(msgspec.json.encode(sources)))

    def validated_steps(self) -> set[int]:
        return {int(line["step"] or 0) for line in self.metrics() if is_validated(line)}

    def keep_best(self, settings: Settings) -> None:
        """Keep the weights that the logs show to be the best, and drop those that can never be the best again."""
        checkpoints = self.checkpoints
        at_hand = checkpoints.best_steps() + (checkpoints.unvalidated_steps() if settings.train.keep_best else [])
        if at_hand:
            lines = self.metrics()
            ranked = ranked_steps(lines, self.setting_changes(), best_metric(settings, lines))
            # If the log has lost a best step of the surviving history, nothing is known to be better.
            newest = max(checkpoints.steps(), default=0)
            unknown = {step for step in checkpoints.best_steps() if step <= newest} - self.validated_steps()
            kept = steps_to_keep(ranked, at_hand, checkpoints.steps()) | unknown
            self.patience.write(partial(checkpoints.keep_as_best, kept))

    def metrics(self) -> list[Metrics]:
        return [line for line in read_lines(self._metrics, Metrics) if "step" in line]

    def ledger(self) -> list[Entry]:
        return read_lines(self._ledger, Entry)

    def changes(self) -> list[Change]:
        return read_lines(self.timeline_file, Change)

    def setting_changes(self) -> list[SettingChange]:
        return read_lines(self._setting_changes, SettingChange)

    def add_step(self, line: Metrics, entries: Sequence[Entry]) -> None:
        """Lines that cannot be written now are written before the next checkpoint."""
        self._unwritten[self._ledger] += _lines(entries)
        self.add_metrics(line)

    def add_metrics(self, line: Metrics) -> None:
        self._append(self._metrics, [line])
        self.loggers.add(int(line["step"] or 0), line)

    def amend_metrics(self, step: int, more: Metrics) -> None:
        """Add to a line that is already written, since a validation ends after training has moved on."""
        lines = self.metrics()
        if step == 0:  # which has nothing but its validation
            lines.insert(0, {"step": 0, "time_s": 0.0})
        self._replace(self._metrics, _lines(line | more if line["step"] == step else line for line in lines))
        make_durable(self.path)  # the weights that it was made from are about to go
        self.loggers.add(step, more)

    def add_to_ledger(self, entries: Sequence[Entry]) -> None:
        self._append(self._ledger, entries)

    def flush(self) -> int:
        """Make the logs durable, and return the ledger's length."""
        self._append(self._ledger, [])
        for file in (self._metrics, self._ledger, self._setting_changes):
            if file.exists():
                self.patience.write(partial(make_durable, file))
        return self._ledger.stat().st_size

    def write_samples(self, kind: str, step: int, samples: list[Sample]) -> None:
        def write() -> None:
            self.samples.mkdir(exist_ok=True)
            for sample in samples:
                for name, thumbnail in (sample.thumbnails or {}).items():
                    file = self.samples / IMAGES / name
                    if not file.exists() or file.stat().st_size != len(thumbnail):  # A full disk may have cut it short.
                        file.parent.mkdir(exist_ok=True)
                        file.write_bytes(thumbnail)
            stored = [msgspec.structs.replace(sample, thumbnails=msgspec.UNSET) for sample in samples]
            (self.samples / f"{kind}-{step:06d}.jsonl").write_bytes(_lines(stored))

        if samples:
            self.patience.write(write)

    def write_workers(self, roster: list[dict[str, Any]]) -> None:
        self._replace(self.path / "workers.json", _lines([roster]))

    def _tidy(self) -> None:
        with suppress(OSError):
            self.control.clear()
            for mark in self.path.glob(".mark-*"):
                mark.unlink()

    def _replace(self, file: Path, content: bytes, *, private: bool = False) -> None:
        self.patience.write(partial(replace_file, file, content, private=private))

    def _append(self, file: Path, objects: Iterable[object]) -> None:
        self._unwritten[file] += _lines(objects)
        for each in list(self._unwritten):
            self.patience.write(partial(append, each, self._unwritten[each]))
            del self._unwritten[each]
