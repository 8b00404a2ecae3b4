"""A run's settings as a report may show them, which is without their secrets."""

import json
from dataclasses import dataclass
from functools import reduce

from tailrace.config import describe, load_settings, public_settings, scrub
from tailrace.config.settings import Settings
from tailrace.errors import InputError
from tailrace.rundir.directory import RunDirectory


@dataclass(frozen=True)
class RunSettings:
    settings: Settings | None = None
    problem: str = ""
    """Why the settings could not be read, if the run has any."""

    @classmethod
    def of(cls, run: RunDirectory) -> "RunSettings":
        """Only the run's owner can read config.yaml. Anyone else gets its public copy."""
        problem = ""
        for file in (run.settings_file, run.path / "settings.json"):
            if file.exists():
                try:
                    return cls(load_settings(file))
                except InputError as error:  # such as a setting of a later release
                    problem = problem or f"{file.name} cannot be read: {error}"
        return cls(problem=problem)

    def table(self) -> dict[str, str]:
        """Return each setting's value as JSON, by its dotted key."""
        if self.settings is None:
            return {}
        public = public_settings(self.settings)
        return {
            key: json.dumps(reduce(dict.__getitem__, key.split("."), public), ensure_ascii=False)
            for key, _ in describe()
        }

    def scrub(self, text: str) -> str:
        """Hide the secrets in a text from the run's logs, such as the cause of a death."""
        return text if self.settings is None or not text else scrub(text, self.settings)
