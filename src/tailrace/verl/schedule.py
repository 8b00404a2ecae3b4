"""Steps, batches and staleness."""

import math

from tailrace.verl.keys import ACTOR
from tailrace.verl.launch import Launch
from tailrace.verl.optimiser import map_optimiser

MINI_BATCH = f"{ACTOR}.ppo_mini_batch_size"
BATCH = "data.train_batch_size"
STEPS = "trainer.total_training_steps"
MODE = "trainer.v1.trainer_mode"


def map_schedule(launch: Launch) -> None:
    """`interval` is the number of steps in one of verl's weight syncs, in which it counts its frequencies."""
    interval, horizon = _fully_async(launch) if launch.mode == "fully_async" else _batched(launch)
    launch.put("train.epochs", launch.count("trainer.total_epochs"), "trainer.total_epochs")
    launch.copy("train.passes", f"{ACTOR}.ppo_epochs")
    for setting, key in (("train.eval_every", "trainer.test_freq"), ("train.checkpoint_every", "trainer.save_freq")):
        unit = f"verl counts weight syncs, of {interval} steps each" if interval > 1 and launch[key] > 0 else ""
        launch.put(setting, max(0, launch[key]) * interval, key, remark=unit)
    keep = "trainer.max_actor_ckpt_to_keep"
    if launch[keep]:
        launch.copy("train.keep_checkpoints", keep)
    elif keep in launch or launch["trainer.save_freq"] > 0:
        launch.put("train.keep_checkpoints", 2, keep, remark="verl keeps them all; raise this to keep more")
    map_optimiser(launch, horizon)
    reason = f"the launch is for verl's {launch.mode} trainer, which does not read it"
    launch.skip(reason, MODE, "trainer.v1.*.num_warmup_batches", "*.parameter_sync_step", "*.max_off_policy_threshold")


def _batched(launch: Launch) -> tuple[int, int | None]:
    batch, mini_batch, interval = launch.count(BATCH), launch.count(MINI_BATCH), 1
    if launch.mode == "separate_async":
        interval = launch.count(sync := "trainer.v1.separate_async.parameter_sync_step")
        launch.put("train.publish_every", interval, sync)
    if batch % (mini_batch * interval):
        times = f" times parameter_sync_step={interval}" if interval > 1 else ""
        launch.refuse(MINI_BATCH, f"{BATCH}={batch} should be a multiple of it{times}")
    launch.put("train.groups_per_step", max(1, batch // interval), BATCH)
    launch.put("train.mini_batches", max(1, batch // interval // mini_batch), MINI_BATCH, BATCH)

    if launch.mode == "sync":
        launch.put("max_staleness", 0, MODE, remark="1 or more lets generation and training overlap")
    elif launch.mode == "one_step_off":
        launch.put("max_staleness", 1, MODE)
    else:
        ahead, oldest = f"trainer.v1.{launch.mode}.num_warmup_batches", "trainer.v1.sampler.max_off_policy_threshold"
        batches = min(1 + max(0, launch[ahead]), launch.count(oldest))
        remark = "as many prompts are under way as in verl, and a slow group is waited for"
        launch.put("max_staleness", batches * interval - 1, MODE, ahead, oldest, remark=remark)

    steps = None if launch[STEPS] is None else launch.count(STEPS) * interval
    launch.put("train.steps", steps, STEPS)
    return interval, steps


def _fully_async(launch: Launch) -> tuple[int, int | None]:
    parts, sync = "async_training.require_batches", "async_training.trigger_parameter_sync_step"
    groups, interval = launch.count(MINI_BATCH) * launch.count(parts), launch.count(sync)
    launch.put("train.groups_per_step", groups, MINI_BATCH, parts)
    launch.put("train.mini_batches", launch.count(parts), parts)
    launch.put("train.publish_every", interval, sync)

    if launch[threshold := "async_training.staleness_threshold"] < 0:
        launch.refuse(threshold, "it should be at least 0")
    budget = int(groups * interval * (1 + max(0, launch[threshold])))
    remark = f"verl bounds the prompts for each sync, at {budget}; this is the age that the last of them reaches"
    launch.put("max_staleness", math.ceil(budget / groups) - 1, threshold, remark=remark)

    prompts = launch[total := "rollout.total_rollout_steps"]
    if prompts is not None and prompts < groups:
        launch.refuse(total, f"it counts prompts, and one step takes {groups}")
    launch.put("train.steps", None if prompts is None else max(1, prompts // groups), total)
    launch.skip("verl's fully asynchronous trainer does not read it", BATCH, STEPS)
    # verl gives its scheduler the number of syncs as the horizon, although it advances it at every step.
    return interval, None if prompts is None else prompts // (groups * interval)
