"""What a run's settings mean for the code scorer."""

import msgspec

from tailrace.config.settings import Settings
from tailrace.usercode.sandbox import Sandbox
from tailrace.usercode.testcases import chooses_code


def sandbox_of(settings: Settings) -> Sandbox:
    return msgspec.convert(settings.sandbox.model_dump(), Sandbox)


def scores_code(settings: Settings, data_source: str) -> bool:
    """Whether rows from this source go to the code scorer."""
    functions = settings.reward.functions_for(data_source) if settings.calls_scorer else []
    return "code" in functions or (None in functions and chooses_code(data_source))
