"""Where a launch begins: at the newest checkpoint if the settings may go on from it, or else from nothing."""

import math
from dataclasses import dataclass
from pathlib import Path

from tailrace.config.settings import Settings
from tailrace.data import PromptSet
from tailrace.data.stream import epoch_rows
from tailrace.errors import InputError, RunError
from tailrace.run.pipeline import open_stream
from tailrace.run.plan import Plan
from tailrace.rundir.checkpoints import Manifest
from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.resuming import Experiment, SettingChange, check_changes, find_changes


@dataclass(frozen=True)
class Origin:
    manifest: Manifest
    last_step: int
    """For the progress bar. Prompts that are skipped, filtered or deferred can end an epoch sooner."""
    changes: tuple[SettingChange, ...] = ()
    steps_left: bool = True
    complete: bool = False
    """Nothing is left to do: no step, no validation and no export."""

    @property
    def step(self) -> int:
        return self.manifest.step


def find_origin(
    plan: Plan, prompts: PromptSet, identity: dict[str, str], directory: RunDirectory, *, launching: bool = True
) -> Origin:
    """Raises `InputError` for a launch that would lose results, or mislead about them."""
    settings, rows = plan.settings, epoch_rows(prompts, plan.settings.data.weights)
    _check_inputs_are_elsewhere(plan, directory)
    if (saved := directory.checkpoints.latest()) is None:
        if directory.about().saved and not launching:
            raise RunError(f"the trainers' weights are lost, and the checkpoints have gone from {directory.path}")
        directory.require_no_results()
        return Origin(start := Manifest(identity=identity), _last_step(settings, rows, start))
    manifest = saved.resumed_as(identity, directory.path)
    before = Experiment(directory.settings_at(saved.step), saved.fingerprints)
    changes = tuple(find_changes(before, Experiment(settings, plan.fingerprints), saved.step + 1))
    steps_left = _has_steps_left(settings, prompts, manifest)
    if launching:
        check_changes(changes, settings, directory.path, saved.step, steps_left=steps_left)
    complete = not steps_left and _is_complete(settings, directory, manifest)
    return Origin(manifest, _last_step(settings, rows, manifest), changes, steps_left, complete)


def _check_inputs_are_elsewhere(plan: Plan, directory: RunDirectory) -> None:
    inputs = {plan.model_folder: "model.path"} | dict.fromkeys(plan.teachers, "distill.teacher")
    for folder, key in inputs.items():
        if Path(folder).resolve() == directory.model.path.resolve():
            raise InputError(f"{key} is {folder}, which a run in that run_dir would overwrite: choose another run_dir")


def _has_steps_left(settings: Settings, prompts: PromptSet, manifest: Manifest) -> bool:
    train = settings.train
    if train.steps is not None and manifest.step >= train.steps:
        return False
    if manifest.open_groups or train.epochs is None:
        return True
    return not open_stream(settings, prompts, manifest).exhausted


def _is_complete(settings: Settings, directory: RunDirectory, manifest: Manifest) -> bool:
    lines, validated = directory.metrics(), directory.validated_steps()
    if directory.checkpoints.unvalidated_steps() and settings.train.keep_best:
        return False  # a kill came before they could be kept as the best
    owed = {0, manifest.step, *manifest.unvalidated} - validated if settings.data.val else set()
    exports = [directory.model, directory.adapter] if settings.lora.rank else [directory.model]
    exported = all(folder.holds(directory.checkpoints.digest(manifest.step)) for folder in exports)
    return exported and not owed and all((line["step"] or 0) <= manifest.step for line in lines)


def _last_step(settings: Settings, rows: int, manifest: Manifest) -> int:
    train, limits = settings.train, [settings.train.steps]
    if train.epochs:
        total = train.epochs * rows
        left = total - manifest.position.epoch * rows - manifest.position.offset + len(manifest.open_groups)
        size = train.groups_per_step  # which may have changed since the checkpoint
        limits.append(max(math.ceil(total / size), manifest.step + math.ceil(left / size)))
    return min(limit for limit in limits if limit)
