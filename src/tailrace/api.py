"""The functions that `tailrace` exports. Their imports are late, so that `import tailrace` costs nothing."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailrace.errors import InputError, RunError
from tailrace.system.collector import collector_paused
from tailrace.system.extras import require
from tailrace.system.startup import become_supervisor

if TYPE_CHECKING:
    from tailrace.config.settings import Settings
    from tailrace.run.fleet.launcher import Launcher


def train(*sources: str | os.PathLike[str] | Mapping[str, Any], **settings: Any) -> list[dict[str, Any]]:
    """Train, or resume from the checkpoint in `run_dir`, and return the lines of metrics.jsonl.

    A source is a YAML file, a `key=value` string or a mapping. Later ones win, and keywords come last:

        tailrace.train("recipes/gsm8k.yaml", run_dir="runs/a", train={"lr": 2e-6}, reward={"function": my_reward})

    Raises `InputError` for bad settings or input, `RunError` if the run fails, and `KeyboardInterrupt` once an
    interrupted run has saved.
    """
    from tailrace.config import load_settings
    from tailrace.config.conflicts import training_conflicts

    resolved = load_settings(*sources, settings)
    if conflicts := training_conflicts(resolved):
        raise InputError("\n".join(conflicts))
    with _without_secrets(resolved), _launcher(resolved) as launcher:
        with collector_paused():
            from tailrace.run import start

        return start.train(resolved, launcher)


def evaluate(
    *sources: str | os.PathLike[str] | Mapping[str, Any], output: str | os.PathLike[str] | None = None, **settings: Any
) -> dict[str, Any]:
    """Score the responses of `model.path` on `data.val`, and return the `val/` metrics.

    `output` is a file for the responses, a line for each prompt. The other arguments are those of `train`.
    """
    from tailrace.config import load_settings
    from tailrace.config.conflicts import evaluation_conflicts

    resolved = load_settings(*sources, settings)
    if conflicts := evaluation_conflicts(resolved):
        raise InputError("\n".join(conflicts))
    with _without_secrets(resolved), _launcher(resolved) as launcher:
        with collector_paused():
            from tailrace.run import evaluation

        return evaluation.evaluate(resolved, launcher, None if output is None else Path(output).expanduser())


def export(
    run_dir: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    step: int | None = None,
    best: bool = False,
    dtype: str = "float32",
    trust_remote_code: bool = False,
) -> int | None:
    """Write a step's weights to the new folder `out` as a Hugging Face model, and return the step.

    By default that is the latest one that the run has saved. The run may still be going.
    """
    from tailrace.rundir import exporting

    source, target = Path(run_dir).expanduser(), Path(out).expanduser()
    return exporting.export(source, target, step=step, best=best, dtype=dtype, trust_remote_code=trust_remote_code)


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> dict[str, Any]:
    """Compare two evaluations of the same prompts, each the `output` of `evaluate` or a samples/val-N.jsonl."""
    from tailrace.rundir import comparison

    return comparison.compare(Path(first).expanduser(), Path(second).expanduser())


@contextmanager
def _without_secrets(settings: "Settings") -> Iterator[None]:
    """A reward function's traceback may quote its arguments."""
    from tailrace.config import scrub

    try:
        yield
    except (InputError, RunError) as error:
        kind = InputError if isinstance(error, InputError) else RunError
        raise kind(scrub(str(error), settings)) from None


def _launcher(settings: "Settings") -> AbstractContextManager["Launcher"]:
    """Made before the rest is imported, so that it gets ready for the workers in the meantime."""
    if "ray" in (settings.launcher, settings.storage.backend):
        require("ray", "ray", "launcher=ray" if settings.launcher == "ray" else "storage.backend=ray")
        if not (os.environ.get("RAY_ADDRESS") or settings.storage.ray.address):
            # Ray reads this as it is imported, and then keeps to loopback.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with collector_paused():
        if settings.launcher == "local":
            from tailrace.run.fleet.local import LocalLauncher

            launcher = LocalLauncher(settings.device)
            become_supervisor()
            return launcher
        from tailrace.run.fleet.ray.launcher import RayLauncher

        become_supervisor()
    return RayLauncher(settings)
