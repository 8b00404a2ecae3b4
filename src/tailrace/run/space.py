"""Whether the run directory's disk can hold what the run will save."""

from rich.filesize import decimal

from tailrace.errors import InputError
from tailrace.model.loading import meta_network
from tailrace.model.lora import adapter_size
from tailrace.run.plan import Plan
from tailrace.rundir.directory import RunDirectory

_FLOAT32, _BFLOAT16 = 4, 2


def check_space(plan: Plan, directory: RunDirectory, step: int, last_step: int) -> None:
    """The estimate leaves out the logs and the tokenizer, so that no run which would fit is refused."""
    settings, train, model = plan.settings, plan.settings.train, meta_network(plan.model_folder)
    whole = sum(parameter.numel() for parameter in model.parameters())
    for name in () if settings.model.train_vision else plan.fit.towers:  # the export has them as they are stored
        whole -= sum(parameter.numel() for parameter in model.get_submodule(name).parameters())
    trained = adapter_size(model, settings.lora) if settings.lora.rank else whole
    checkpoint, export = 3 * _FLOAT32 * trained, _FLOAT32 * whole  # a checkpoint also has AdamW's two moments
    for_validation = _BFLOAT16 * trained if settings.data.val else 0
    if settings.data.val and train.keep_best:
        for_validation = _FLOAT32 * trained

    every = train.checkpoint_every
    to_save = 1 + ((last_step - 1) // every - step // every if every else 0)
    present = len(directory.checkpoints.steps())
    # A checkpoint is written before the oldest goes, and the export comes after that.
    while_saving = max(1, min(to_save, train.keep_checkpoints + 1 - present)) * checkpoint
    at_the_end = min(to_save, train.keep_checkpoints - present) * checkpoint
    if not directory.model.path.is_symlink():
        at_the_end += export
    needed, free = max(while_saving, at_the_end) + for_validation, directory.checkpoints.free_bytes()
    if needed > free:
        raise InputError(
            f"run_dir: {directory.path} has {decimal(free)} free, and the run needs {decimal(needed)}: a checkpoint "
            f"takes {decimal(checkpoint)} and the model {decimal(export)}. Free some space, choose another run_dir, "
            "or lower train.keep_checkpoints"
        )
