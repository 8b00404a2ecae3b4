"""`tailrace export`: the weights of one step of a run, as a Hugging Face model in a folder of the user's."""

import logging
import shutil
import tempfile
from pathlib import Path

import torch

from tailrace.errors import InputError
from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.export import write_record
from tailrace.rundir.saved_model import SavedModel
from tailrace.rundir.saved_run import SavedRun, is_checkpoint, is_run, open_checkpoint
from tailrace.system.disk import checksum, make_durable

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def export(
    run_dir: Path, out: Path, *, step: int | None, best: bool, dtype: str, trust_remote_code: bool
) -> int | None:
    """Return the step. Only a model/ of release 0.1.0 whose checkpoints have gone does not tell it."""
    if dtype not in DTYPES:
        raise InputError(f"--dtype cannot be {dtype!r}: it should be one of {', '.join(DTYPES)}")
    if best and step is not None:
        raise InputError("--step and --best each choose the step: give one of them")
    _check_free(out, run_dir)
    try:
        model = _choose(run_dir, step, best, trust_remote_code)
    except InputError as error:
        raise InputError(str(error).replace("set model.trust_remote_code=true", "add --trust-remote-code")) from None
    _write(model, out, DTYPES[dtype])
    return model.step


def _choose(path: Path, step: int | None, best: bool, trust_remote_code: bool) -> SavedModel:
    if is_checkpoint(path):
        if best or step is not None:
            raise InputError(f"{path} is one checkpoint, and --step and --best choose among those of a run directory")
        return open_checkpoint(path, trust_remote_code=trust_remote_code)
    if not is_run(path):
        raise InputError(f"{path} is not a run directory: it has no run.json")
    run = SavedRun(path, trust_remote_code=trust_remote_code)
    if best:
        return run.at(_best_step(run))
    return run.latest() if step is None else run.at(step)


def _best_step(run: SavedRun) -> int:
    metric, ranked = run.best_steps()
    if not ranked:
        raise InputError(f"--best needs a validation, and no step of {run.path} has a {metric}")
    kept = [step for step in ranked if step == 0 or step in run.steps()]
    if ranked[0] not in kept:
        lost = f"step {ranked[0]} has the best {metric}, but train.keep_best was off then, and its weights are gone"
        if not (kept and run.keeps_best()):
            raise InputError(f"{lost}. Choose with --step among {', '.join(map(str, [0, *run.steps()]))}")
        log.warning("%s. Step %d is the best that is kept.", lost, kept[0])
    if kept[0] == 0:
        log.warning("no kept step has a better %s than step 0, so this is the model that the run began with", metric)
    return kept[0]


def _check_free(out: Path, run_dir: Path) -> None:
    if (out.exists() or out.is_symlink()) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and nothing is overwritten: name a new folder, or an empty one")
    if RunDirectory(str(run_dir)).owns(out):
        raise InputError(f"{out} is a place that the run itself writes: name another folder")


def _write(model: SavedModel, out: Path, dtype: torch.dtype) -> None:
    """A new folder gets its name only when it is complete. An empty one stays, since it may be a mount point."""
    place = out if out.is_dir() else out.parent
    try:
        place.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".export-", suffix=".partial", dir=place))
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None
    try:
        (draft := scratch / "model").mkdir()  # which, unlike `scratch`, has the usual permissions
        model.write(draft, dtype)
        files = [file for file in draft.rglob("*") if file.is_file()]
        for file in files:
            make_durable(file)
        if model.step is not None:
            write_record(draft, model.step, model.digest, {file: checksum(file) for file in files})
        if place != out:
            draft.rename(out)  # which fails if someone has put files there meanwhile
        elif set(out.iterdir()) != {scratch}:
            raise InputError(f"{out} is no longer empty, and nothing is overwritten")
        else:
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == "config.json"):  # it opens with that
                entry.rename(out / entry.name)
        make_durable(place)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
