"""A launch while it is converted: verl's values go in, and settings come out, with a verdict on every key."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from tailrace.config import public_value
from tailrace.verl.command import Command
from tailrace.verl.keys import CORRECTION, DEFAULTS, ENGINE_DEFAULTS, FUNCTION, ROLLOUT, current_name
from tailrace.verl.notes import Note, Verdict, show
from tailrace.verl.values import resolve


class Launch:
    """Keys have their current names here. A refusal outranks a mapping, and a mapping outranks `skip`."""

    def __init__(self, command: Command) -> None:
        self.settings: dict[str, Any] = {}
        self.sources: dict[str, tuple[str, ...]] = {}
        self._remarks: dict[str, list[str]] = defaultdict(list)
        self._skipped: dict[str, str] = {}
        self._refused: dict[str, str] = {}
        self._other_notes = list(command.notes.values())
        self._spelling = self._choose_spellings(command.values)
        self._raw = {key: command.values[spelling] for key, spelling in self._spelling.items()}
        self._values: dict[str, Any] = {}
        for key in self._raw:
            try:
                self._values[key] = resolve(key, self._raw)
            except ValueError as error:
                self.refuse(key, str(error))
        self._defaults = dict(DEFAULTS)
        programs = " ".join(command.programs)
        self.mode = self._choose_mode(programs)
        self.training_engine = self._choose_training_engine(programs)

    def _choose_spellings(self, given: Mapping[str, Any]) -> dict[str, str]:
        """As in verl, an old name wins over the new one unless it is null."""
        names: dict[str, list[str]] = defaultdict(list)
        for spelling in given:
            names[current_name(spelling)].append(spelling)
        for key, spellings in names.items():
            spellings.sort(key=lambda spelling: (given[spelling] is not None, spelling != key))
            reason = f"{spellings[-1]} is another name for it, and wins"
            self._other_notes += [Note(Verdict.NOT_NEEDED, loser, reason) for loser in spellings[:-1]]
        return {key: spellings[-1] for key, spellings in names.items()}

    def _choose_mode(self, programs: str) -> str:
        """Which of verl's trainers this is. Some have defaults of their own."""
        if "dapo" in programs:
            self._defaults["reward.reward_manager.name"] = "dapo"
        own_pool = any(self._spelling.get(f"{ROLLOUT}.{n}") == f"rollout.{n}" for n in ("nnodes", "n_gpus_per_node"))
        if "fully_async" in programs or self.matching("async_training.*", "rollout.total_rollout_steps"):
            mode = "fully_async"
        elif "one_step_off" in programs or own_pool:
            mode = "one_step_off"
        else:
            return self.choice("trainer.v1.trainer_mode", ("sync", "colocate_async", "separate_async"))
        self._defaults |= {f"{CORRECTION}.bypass_mode": True, "trainer.v1.trainer_mode": mode}
        return mode

    def _choose_training_engine(self, programs: str) -> str:
        """Each has defaults of its own for the optimiser, and reads other keys of it."""
        self._defaults["model_engine"] = "megatron" if "megatron" in programs else "dp"
        engine = self.choice("model_engine", tuple(ENGINE_DEFAULTS))
        self._defaults |= ENGINE_DEFAULTS[engine]
        self.skip("Tailrace's own trainer trains the model, with this engine's defaults", "model_engine")
        return engine

    def __getitem__(self, key: str) -> Any:
        """A value that was refused reads as the default, so that the other keys still get their verdicts."""
        return self._values.get(key, self._defaults.get(key))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def matching(self, *patterns: str) -> list[str]:
        return [key for key in self._values if key in patterns or any(fnmatchcase(key, p) for p in patterns)]

    def choice(self, key: str, known: Collection[str]) -> str:
        if self[key] not in known:
            self.refuse(key, f"Tailrace has the equivalents of {', '.join(known)}, and not of this")
            return next(iter(known))
        return self[key]

    def count(self, key: str) -> int:
        if self[key] < 1:
            self.refuse(key, "it should be at least 1")
        return max(1, self[key])

    def put(self, setting: str, value: Any, *keys: str, remark: str = "") -> None:
        """`keys` decided the value. The remark goes with the first of them."""
        self.settings[setting], self.sources[setting] = value, keys
        if remark:
            self.remark(keys[0], remark)

    def remark(self, key: str, text: str) -> None:
        self._remarks[key].append(text)

    def copy(self, setting: str, key: str, remark: str = "") -> None:
        self.put(setting, self[key], key, remark=remark)

    def skip(self, reason: str, *patterns: str) -> None:
        for key in self.matching(*patterns):
            self._skipped.setdefault(key, reason)

    def withdraw(self, setting: str, reason: str) -> None:
        """Take back a setting that turned out to have no effect."""
        del self.settings[setting]
        keys = self.sources.pop(setting)
        self._remarks.pop(keys[0], None)
        self.skip(reason, *keys)

    def refuse(self, key: str, reason: str) -> None:
        self._refused.setdefault(key, reason)

    def rests_on_a_refusal(self, setting: str) -> bool:
        return any(key in self._refused for key in self.sources[setting])

    def undecided(self) -> list[str]:
        decided = {*self._skipped, *self._refused, *(key for keys in self.sources.values() for key in keys)}
        return [key for key in self._values if key not in decided]

    def notes(self, written: Collection[str]) -> Iterator[Note]:
        """One for each key given, and one for each default of verl's that shows in the `written` settings."""
        yield from self._other_notes
        shown = [keys[0] for setting, keys in self.sources.items() if setting in written and not {*keys} & {*self._raw}]
        for key in dict.fromkeys([*self._raw, *shown, *self._remarks, *self._refused]):
            given, value = key in self._raw, self._values.get(key, self._raw.get(key, self[key]))
            names = [name for name, keys in self.sources.items() if key in keys]
            targets = [f"{name}={show(public_value(name, self.settings[name]))}" for name in names]
            own_name = key.replace(f"{FUNCTION}.reward_kwargs", "reward.kwargs")
            value = public_value(names[0] if names else own_name, value)
            if key in self._refused:
                verdict, text = Verdict.REFUSED, ("" if given else "(verl's default) ") + self._refused[key]
            elif targets:
                verdict = Verdict.MAPPED if given else Verdict.DEFAULT
                text = "; ".join([", ".join(targets), *self._remarks.get(key, [])])
            else:
                verdict, text = Verdict.NOT_NEEDED, self._skipped[key]
            yield Note(
                verdict, self._spelling.get(key, key), text, None if isinstance(value, ValueError) else show(value)
            )
