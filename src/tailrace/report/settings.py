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
    with_secrets: Settings | None = None

    @classmethod
    def of(cls, run: RunDirectory) -> "RunSettings":
        """The public copy comes first, since config.yaml may have been edited for a resume or for another run.

        Only config.yaml has the secrets to hide, and only the run's owner can read it.
        """
        loaded, problem = [], ""
        for file in (run.path / "settings.json", run.settings_file):
            if file.exists():
                try:
                    loaded.append(load_settings(file))
                except InputError as error:  # such as a setting of a later release
                    problem = problem or f"{file.name} cannot be read: {error}"
        return cls(loaded[0], with_secrets=loaded[-1]) if loaded else cls(problem=problem)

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
        if self.problem:
            return "not shown, since it may hold a secret of the settings that cannot be read"
        return text if self.with_secrets is None else scrub(text, self.with_secrets)
