"""Nodes, devices, shards, offloading and loggers. None changes the update."""

from tailrace.verl.engine import SPLIT
from tailrace.verl.keys import ACTOR, MODEL, OPTIM, ROLLOUT, TEACHERS
from tailrace.verl.launch import Launch

# Each entry is a reason, and the patterns of the keys that it explains.
NOT_NEEDED = {
    "each teacher's process holds the whole model on one device, and distill.workers counts them": """
        distillation.nnodes distillation.n_gpus_per_node distillation.num_workers distillation.*.nnodes
        distillation.*.n_gpus_per_node distillation.*.enable_resource_pool distillation.*.inference.*
    """,
    "the reference is held whole on one device, or with adapters is the trainers' own model": """
        actor_rollout_ref.ref.strategy actor_rollout_ref.ref.fsdp_config.*
    """,
    "train.shards splits the trained model by FSDP2, a layer at a time, and only the optimiser can be offloaded": """
        *.strategy *.fsdp_config.* *.fsdp.* *.enable_activation_offload *.use_precision_aware_optimizer
    """,
    "transformers defines the model, and Tailrace's own trainer trains it": """
        *.megatron.* *.veomni.* *.torchtitan.* *.load_weight *.layer_name_map.*
    """,
    "only train.shards and rollout.tensor_parallel split a model, and a sequence is never split": """
        *_parallel_size *.disaggregation.*
    """,
    "Tailrace sets up and drives the engine; with vLLM, rollout.vllm takes further arguments": f"""
        {ROLLOUT}.mode {ROLLOUT}.cudagraph_capture_sizes {ROLLOUT}.load_format {ROLLOUT}.enable_chunked_prefill
        {ROLLOUT}.enable_prefix_caching {ROLLOUT}.scheduling_policy {ROLLOUT}.layered_summon
        {ROLLOUT}.skip_tokenizer_init {ROLLOUT}.disable_log_stats {ROLLOUT}.router_config_path
        {ROLLOUT}.agent.num_workers {ROLLOUT}.limit_images async_training.concurrent_samples_per_replica
    """,
    "only arguments for vLLM are passed on, and only if it is the engine": f"{ROLLOUT}.engine_kwargs*",
    "an engine never sleeps: it keeps its weights and cache while the trainers work": f"""
        {ROLLOUT}.free_cache_engine {ROLLOUT}.multi_stage_wake_up {ROLLOUT}.enable_sleep_mode
    """,
    "the cache is sized from what the workers on a device leave each other, or by rollout.kv_tokens": """
        *gpu_memory_utilization
    """,
    "`launcher: ray` joins the cluster at RAY_ADDRESS, and waits for room up to placement_timeout_s": """
        ray_kwargs.* ray_init.* trainer.ray_wait_register_center_timeout
    """,
    "workers share devices when there are too few, and `tailrace scale` changes their numbers": """
        actor_rollout_ref.hybrid_engine async_training.use_dynamic_resource_scheduling async_training.dynamic_schedule_*
        trainer.v1.separate_async.hybrid_rollout.*
    """,
    "log.prometheus_port serves the run's metrics, and `tailrace report` shows its workers and responses": f"""
        {ROLLOUT}.prometheus.* {ROLLOUT}.trace.* {ROLLOUT}.moe_load_balance_metrics_interval
    """,
}
_TRAINER, _TEACHER = "trainer", "distillation"


def map_machines(launch: Launch) -> None:
    """A pool is named by the section that holds its `nnodes` and `n_gpus_per_node`."""
    colocated = launch.mode in ("sync", "colocate_async")
    engines = _TRAINER if colocated else ROLLOUT
    teachers = [_TEACHER] if _teachers(launch) else []
    _trainers(launch)
    _offload(launch)
    _engines(launch, engines)
    _launcher(launch, list(dict.fromkeys([_TRAINER, engines, *teachers])))
    if not colocated:
        _memory(launch)
    elif _size(launch, _TRAINER):
        pools = [_TRAINER, *teachers]
        remark = "trainers and engines share these, and both stay in memory"
        keys = [key for pool in pools for key in _keys(pool)]
        launch.put("devices", sum(_size(launch, pool) for pool in pools), *keys, remark=remark)
    launch.skip("this trainer has no separate rollout pool", *_keys(ROLLOUT))
    if (device := "trainer.device") in launch:
        launch.put("device", launch.choice(device, ("cuda", "npu", "cpu")), device)

    launch.copy("train.activation_checkpointing", f"{MODEL}.enable_gradient_checkpointing")
    dynamic, tokens = f"{ACTOR}.use_dynamic_bsz", f"{ACTOR}.ppo_max_token_len_per_gpu"
    if launch[dynamic]:
        launch.put("train.micro_batch_tokens", launch[tokens], tokens, dynamic)
    launch.skip("micro-batches are always packed by tokens, up to train.micro_batch_tokens", dynamic, tokens)
    _tune(launch, "rollout.max_running", f"{ROLLOUT}.max_num_seqs")
    _tune(launch, "rollout.prefill_tokens", f"{ROLLOUT}.max_num_batched_tokens")
    _tune(launch, "reward.workers", "reward.num_workers")
    _loggers(launch)


def _keys(pool: str) -> tuple[str, str]:
    return f"{pool}.n_gpus_per_node", f"{pool}.nnodes"


def _size(launch: Launch, pool: str) -> int:
    """0 unless the launch says how many devices a node has: verl's default of 8 is a guess at the hardware."""
    each, nodes = _keys(pool)
    return launch.count(each) * launch.count(nodes) if each in launch else 0


def _trainers(launch: Launch) -> None:
    key, workers = f"{ACTOR}.fsdp_config.fsdp_size", _size(launch, _TRAINER)
    if not workers:
        launch.skip("trainer.n_gpus_per_node is not given; set train.workers and train.shards", key)
        return
    launch.put("train.workers", workers, *_keys(_TRAINER))
    shards = workers if launch[key] < 0 else min(launch.count(key), workers)
    if workers % shards:
        launch.refuse(key, f"it should divide the number of trainers, which is {workers}")
    if shards > 1 and launch.settings.get("model.train_vision"):
        remark = (
            f"a model whose vision tower is trained is not sharded; to shard it, give {ACTOR}.freeze_vision_tower=True"
        )
        launch.put("train.shards", 1, key, remark=remark)
    else:
        launch.put("train.shards", shards, key)


def _offload(launch: Launch) -> None:
    names = "optimizer_offload", "offload_policy", "enable_fsdp_offload"
    patterns = *(f"{ACTOR}.*.{name}" for name in names), f"{OPTIM}.override_optimizer_config.optimizer_cpu_offload"
    if keys := [key for key in launch.matching(*patterns) if launch[key] is True]:
        remark = "the weights that compute, and their gradients, stay on the device"
        launch.put("train.offload_optimizer", True, *keys, remark=remark)


def _engines(launch: Launch, pool: str) -> None:
    if not _size(launch, pool):
        return
    (each, nodes), width = _keys(pool), launch.settings.get("rollout.tensor_parallel", 1)
    if width > launch.count(each):
        launch.refuse(SPLIT, f"an engine is on one node, and a node has {launch.count(each)} devices for engines")
    launch.put("rollout.workers", launch.count(nodes) * max(1, launch[each] // width), each, nodes)


def _teachers(launch: Launch) -> bool:
    """Whether they have a pool. Each of its devices gets a process, however verl groups them into replicas."""
    teacher = launch.settings.get("distill.teacher")
    if not teacher or min(launch[key] for key in _keys(_TEACHER)) < 1:
        return False
    models = len(set(teacher.values())) if isinstance(teacher, dict) else 1
    remark = "each holds a whole teacher on one device"
    launch.put("distill.workers", max(1, _size(launch, _TEACHER) // models), *_keys(_TEACHER), remark=remark)
    launch.skip("the teachers divide their pool evenly, with a process on each device", f"{TEACHERS}.*.num_replicas")
    return True


def _launcher(launch: Launch, pools: list[str]) -> None:
    nodes = sorted((f"{pool}.nnodes" for pool in pools), key=launch.count, reverse=True)
    several, sized = launch[nodes[0]] > 1, [pool for pool in pools if _size(launch, pool)]
    remark = ""
    if several and sized != pools:
        remark = "a pool without n_gpus_per_node gets one worker; set train.workers and rollout.workers"
    elif not several and len(sized) > 1:
        remark = "if the pools are on different machines, add launcher=ray"
    launch.put("launcher", "ray" if several else "local", *nodes, remark=remark)


def _memory(launch: Launch) -> None:
    """vLLM would take the share whoever else is on the device, and the validator and the reference may be."""
    settings, share = launch.settings, f"{ROLLOUT}.gpu_memory_utilization"
    guests = any(settings.get(name) for name in ("data.val", "algorithm.kl_coef", "algorithm.kl_reward_coef"))
    if "rollout.engine" in settings and _size(launch, ROLLOUT) and not guests:
        _tune(launch, "rollout.vllm.gpu_memory_utilization", share)


def _loggers(launch: Launch) -> None:
    """Only those that the launch names, so that no default sends metrics off the machine."""
    if (key := "trainer.logger") not in launch:
        return
    names = launch[key] or []
    others = [str(name) for name in names if name not in ("console", "file", "tensorboard", "wandb")]
    remark = f"there is no logger for {', '.join(others)}" if others else ""
    launch.put("log.tensorboard", "tensorboard" in names, key, remark=remark)
    if "wandb" in names:
        launch.put("log.wandb", launch["trainer.project_name"], key, "trainer.project_name")


def _tune(launch: Launch, setting: str, key: str) -> None:
    """verl's default is for verl's machinery, so only a value that the launch chose carries over."""
    if key in launch:
        launch.copy(setting, key)
