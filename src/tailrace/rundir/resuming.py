"""Whether these settings may go on from a checkpoint, and what they change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec

from tailrace.config import describe, plain_settings, public_settings
from tailrace.config.conflicts.ineffective import unused_in_training
from tailrace.config.settings import SUPERVISED, Settings
from tailrace.errors import InputError

# The checkpoint's identity covers what these name, wherever it has moved to.
_PLACES = ("run_dir", "model.path", "data.train")
# These decide what a row becomes, or whether it is skipped.
_CHOOSING_DATA = (
    *("data.prompt_key", "data.answer_key", "data.max_prompt_tokens", "data.system_prompt", "data.template_options"),
    *("distill.response_key", "data.completion_key", "data.weights", "data.processor_options"),
)
_LENGTH = ("train.steps", "train.epochs")
# These change how a run is carried out, and not which experiment it is.
OPERATIONAL = (
    *("device", "devices", "launcher", "placement_timeout_s", "stall_timeout_s", "silence_s", "max_restarts"),
    *("train.workers", "train.shards", "train.micro_batch_tokens", "train.activation_checkpointing"),
    *("train.offload_optimizer", "train.weight_broadcast"),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.keep_best", "train.eval_every", "train.log_groups"),
    *("rollout.workers", "rollout.tensor_parallel", "rollout.max_running", "rollout.kv_tokens"),
    *("rollout.prefill_tokens", "reward.workers", "distill.workers", "tools.max_concurrent"),
    *("reward.replicas", "reward.max_concurrent", "reward.judge.api_key_env", "reward.judge.patience_s"),
    *("sandbox.isolation", "agent.max_concurrent", "agent.host"),
    *(key for key, _ in describe() if key.startswith("storage.")),
    *("log.tensorboard", "log.wandb", "log.prometheus_port", "log.prometheus_host"),
)
_NAMED_BY_CONTENT = ("data.val", "distill.teacher", "reward.model")


class SettingChange(msgspec.Struct, frozen=True):
    """One line of changes.jsonl."""

    step: int
    """The first step that was taken with the new value."""
    setting: str
    old: Any
    new: Any
    """Equal to `old` if what changed is a secret, or the content of the file that the setting names."""

    def __str__(self) -> str:
        old, new = (msgspec.json.encode(value).decode() for value in (self.old, self.new))
        return f"{self.setting} (the content of {new})" if old == new else f"{self.setting} ({old} to {new})"


def unchanged_since(changes: Sequence[SettingChange]) -> int:
    """Return the step from which the run has been the same experiment, or 0 if it always has."""
    return max((change.step for change in changes if change.setting not in (*OPERATIONAL, *_LENGTH)), default=0)


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    fingerprints: Mapping[str, str]
    """By setting, a hash of the code, data or model that it names. Checkpoints of release 0.1.0 have none."""


def find_changes(before: Experiment, now: Experiment, first_step: int) -> list[SettingChange]:
    old, new = (_by_key(plain_settings(each.settings)) for each in (before, now))
    old_shown, new_shown = (_by_key(public_settings(each.settings)) for each in (before, now))

    def has_changed(key: str) -> bool:
        if key not in before.fingerprints or key not in now.fingerprints:
            return old[key] != new[key]
        if before.fingerprints[key] != now.fingerprints[key]:
            return True
        return key not in _NAMED_BY_CONTENT and _function_names(old[key]) != _function_names(new[key])

    ignored = {*_PLACES, *(unused_in_training(before.settings) & unused_in_training(now.settings))}
    changed = [key for key in new if key not in ignored and has_changed(key)]
    return [SettingChange(first_step, key, old_shown[key], new_shown[key]) for key in changed]


def check_changes(
    changes: Sequence[SettingChange], settings: Settings, run_dir: Path, step: int, *, steps_left: bool
) -> None:
    """Refuse a resume that would mix two experiments by accident, or report one that never ran."""
    if refused := [change for change in changes if _chooses_data(change, settings)]:
        raise InputError(
            f"{run_dir} holds a run with a different {listed(refused)}, which changes the data that it trains on, so "
            "it cannot be resumed: choose another run_dir"
        )
    another = [change for change in changes if change.setting not in (*OPERATIONAL, *_LENGTH)]
    if not steps_left:
        ends_here = settings.train.steps == step
        if refused := another + [change for change in changes if change.setting in _LENGTH and not ends_here]:
            raise InputError(
                f"{run_dir} holds a run that has no step left to take after step {step}, so nothing would be trained "
                f"with the new {listed(refused)}: choose another run_dir, or raise train.steps or train.epochs"
            )
    if another and "run_dir" not in settings.model_fields_set:
        raise InputError(
            f"{run_dir} holds a run with a different {listed(another)}. For a new experiment, give it a run_dir of its "
            f"own. To go on from step {step} of that run with these changes, say run_dir={settings.run_dir}"
        )


def _chooses_data(change: SettingChange, settings: Settings) -> bool:
    if change.setting == "algorithm.name":
        return change.old in SUPERVISED or change.new in SUPERVISED
    return change.setting in _CHOOSING_DATA or (settings.supervised and change.setting == "rollout.max_response_tokens")


def listed(changes: Sequence[SettingChange]) -> str:
    return ", ".join(map(str, changes))


def _by_key(nested: dict[str, Any]) -> dict[str, Any]:
    return {key: reduce(dict.__getitem__, key.split("."), nested) for key, _ in describe()}


def _function_names(value: Any) -> list[str]:
    """Leave out the files, since code that has only moved has not changed."""
    if isinstance(value, dict):
        return [f"{source}: {_function_names(each)}" for source, each in sorted(value.items())]
    return [str(each).rpartition(":")[2] for each in (value if isinstance(value, list) else [value])]
