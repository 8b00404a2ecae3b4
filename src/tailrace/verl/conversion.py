"""From the words of a launch to settings that `tailrace train` accepts."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tailrace.config import load_settings
from tailrace.config.conflicts import ineffective, training_conflicts
from tailrace.config.settings import Settings
from tailrace.errors import InputError
from tailrace.verl.algorithm import map_algorithm
from tailrace.verl.command import read_command
from tailrace.verl.distillation import map_distillation
from tailrace.verl.engine import map_engine
from tailrace.verl.inputs import map_data, map_model, map_reward, map_sampling, map_vision
from tailrace.verl.launch import Launch
from tailrace.verl.leftovers import judge_leftovers
from tailrace.verl.machines import map_machines
from tailrace.verl.notes import Note, Verdict
from tailrace.verl.output import as_words, essentials, to_yaml
from tailrace.verl.schedule import map_schedule
from tailrace.verl.tools import map_tools
from tailrace.verl.trainable import judge_model

# The algorithm comes after the reward and the schedule, whose settings it reads. The machines read everyone's.
STAGES = (
    map_model,
    map_data,
    map_vision,
    map_reward,
    map_sampling,
    map_tools,
    map_schedule,
    map_algorithm,
    map_distillation,
    map_engine,
    map_machines,
)
# These stay out of the YAML, so that it runs anywhere. None changes the update.
_HARDWARE: tuple[str, ...] = (
    "device",
    "launcher",
    "train.workers",
    "train.shards",
    "train.offload_optimizer",
    "distill.workers",
    "rollout.workers",
)
_HARDWARE += ("rollout.engine", "rollout.tensor_parallel", "rollout.vllm")
_HINT = "# This runs with one worker of each role. On the launch's own hardware, add to the command:"


@dataclass(frozen=True)
class Conversion:
    settings: dict[str, Any]
    """By dotted key; only those that have to be written."""
    notes: list[Note]

    def yaml(self) -> str:
        """Raises `InputError` if anything was refused."""
        if refused := sum(note.verdict == Verdict.REFUSED for note in self.notes):
            raise InputError(f"{refused} refused, so no YAML was written. Change or leave out what is listed above.")
        portable = {key: value for key, value in self.settings.items() if not key.startswith(_HARDWARE)}
        hardware = {key: value for key, value in self.settings.items() if key not in portable}
        return to_yaml(portable) + (f"{_HINT}\n#   {as_words(hardware)}\n" if hardware else "")


def convert(words: Iterable[str], *, check_model: bool = False) -> Conversion:
    """`check_model` reads the model's config.json, from the Hugging Face hub if that is where it is."""
    launch = Launch(read_command(words))
    for stage in STAGES:
        stage(launch)
    judge_leftovers(launch)
    for setting, reason in ineffective.in_training(_valid_settings(launch)).items():
        launch.withdraw(setting, reason)
    _check(launch)
    if check_model:
        judge_model(launch, _valid_settings(launch))
    written = essentials(launch.settings)
    return Conversion(written, sorted(launch.notes(written), key=lambda note: list(Verdict).index(note.verdict)))


def _valid_settings(launch: Launch) -> Settings:
    """Load the settings. A value that `tailrace train` would refuse is left out, and refused under verl's key."""
    written = essentials(launch.settings)
    try:
        return load_settings(written)
    except InputError as error:
        invalid = {line.split()[0].removesuffix(":"): line for line in str(error).splitlines()}
        for setting, problem in invalid.items():
            _blame(launch, setting, problem)
        return load_settings({key: value for key, value in written.items() if key not in invalid})


def _check(launch: Launch) -> None:
    """Refuse the conflicts that `tailrace train` would, under the key of verl's that led to each."""
    for problem in training_conflicts(_valid_settings(launch)):
        named = [name for name in re.findall(r"\w+(?:\.\w+)*", problem) if name in launch.sources]
        # A refused value has a stand-in, whose conflicts are not the user's.
        if not any(map(launch.rests_on_a_refusal, named)):
            _blame(launch, named[0] if named else "", problem)


def _blame(launch: Launch, setting: str, problem: str) -> None:
    if setting not in launch.sources:
        raise InputError(problem)
    keys = launch.sources[setting]
    launch.refuse(next((key for key in keys if key in launch), keys[0]), problem)
