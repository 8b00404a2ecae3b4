"""The optimiser and its schedule, of which each of verl's training engines reads its own keys."""

from tailrace.verl.keys import DEFAULTS, OPTIM
from tailrace.verl.launch import Launch

_MEGATRON = ("megatron", "mindspeed")
_DECAY_STEPS = f"{OPTIM}.lr_decay_steps"


def map_optimiser(launch: Launch, horizon: int | None) -> None:
    """`horizon` is the number of steps that verl gives its scheduler, if the launch tells it."""
    launch.copy("train.lr", f"{OPTIM}.lr")
    launch.copy("train.weight_decay", f"{OPTIM}.weight_decay")
    launch.copy("train.max_grad_norm", f"{OPTIM}.clip_grad")
    _betas(launch)
    _warmup(launch, launch[_DECAY_STEPS] or horizon)
    _decay(launch, horizon)


def _betas(launch: Launch) -> None:
    usual = f"{OPTIM}.betas"
    overrides = [f"{OPTIM}.override_optimizer_config.adam_beta{number}" for number in (1, 2)]
    if launch.training_engine in _MEGATRON or launch.matching(*overrides):
        launch.put("train.betas", [launch[key] for key in overrides], *overrides)
        launch.skip("verl does not pass it to Megatron, which reads override_optimizer_config.adam_beta1 and 2", usual)
    else:
        launch.copy("train.betas", usual)


def _warmup(launch: Launch, horizon: int | None) -> None:
    steps, ratio = f"{OPTIM}.lr_warmup_steps", f"{OPTIM}.lr_warmup_steps_ratio"
    by_ratio_alone = launch.training_engine == "veomni"
    if launch[steps] > 0 and not by_ratio_alone:
        launch.copy("train.warmup_steps", steps)
        launch.skip("lr_warmup_steps takes its place", ratio)
    else:
        if launch[ratio] and horizon is None:
            remedy = "trainer.total_training_steps" if by_ratio_alone else "lr_warmup_steps"
            launch.refuse(ratio, f"the number of steps depends on the size of the data; give {remedy}")
        keys = (ratio,) if by_ratio_alone else (ratio, steps)
        launch.put("train.warmup_steps", int(launch[ratio] * (horizon or 0)), *keys)
        launch.skip("verl's veomni engine reads only lr_warmup_steps_ratio; to warm up, set train.warmup_steps", steps)
    if not launch.settings["train.warmup_steps"]:
        launch.skip("there is no warm-up", f"{OPTIM}.lr_warmup_init")


def _decay(launch: Launch, horizon: int | None) -> None:
    kind, share, floor = (f"{OPTIM}.{name}" for name in ("lr_scheduler_type", "min_lr_ratio", "min_lr"))
    shapes: tuple[str, ...] = (f"{OPTIM}.num_cycles", f"{OPTIM}.lr_decay_ratio")
    schedule = launch.choice(kind, ("constant", "cosine", "linear"))
    early = schedule != "constant" and launch.mode == "fully_async" and launch.settings["train.publish_every"] > 1
    remark = "it falls over the whole run; verl's falls within as many steps as the run has syncs" if early else ""
    launch.put("train.lr_schedule", schedule, kind, remark=remark)
    if schedule == "constant":
        launch.skip("the learning rate is constant", share, floor, _DECAY_STEPS, *shapes)
        return
    if schedule == "linear" and launch.training_engine == "veomni":
        launch.skip("veomni's linear schedule does not read it, and falls towards 0", floor, *shapes)
        shapes = ()
    else:
        peak = launch[f"{OPTIM}.lr"]
        launch.put("train.min_lr_ratio", launch[share] or (peak and launch[floor] / peak), share, floor)
    reason = "a schedule falls once, and reaches its floor at the last step"
    usual = {key: (DEFAULTS[key],) for key in shapes} | {_DECAY_STEPS: (None, horizon)}
    for key, values in usual.items():
        if launch[key] not in values:
            launch.refuse(key, reason)
    launch.skip(reason, share, *usual)
