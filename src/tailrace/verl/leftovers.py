"""The keys that no setting takes: features that Tailrace lacks, knobs that it does not need, and unknown keys."""

import difflib
from fnmatch import fnmatchcase
from typing import Any

from tailrace.verl import machines
from tailrace.verl.keys import ACTOR, CORRECTION, DEFAULTS, DISTILL, MODEL, OPTIM, OVERLONG, RENAMED, ROLLOUT
from tailrace.verl.launch import Launch
from tailrace.verl.notes import show

OFF: tuple[Any, ...] = (None, False, [], {})  # False also stands for 0
TOOLS = "verl's classes do not run here; give plain functions in function_tool_path, or see docs/tools.md"
LOOPS = "an agent loop is agent.function here, which calls the model through OpenAI's API; see docs/agents.md"
AGENTS = ("single_turn_agent", "partial_single_turn_agent", "tool_agent", "async_partial_tool_agent")

# The keys' patterns, the values at which they change nothing, and why any other value is refused.
UNSUPPORTED: list[tuple[str, tuple[Any, ...], str]] = [
    ("*.tool_config_path *.interaction_config_path", OFF, TOOLS),
    ("*.agent_loop_config_path", OFF, LOOPS),
    ("*.custom_async_server.* *.agent_loop_manager_class *.multi_turn.completion_callback", OFF, LOOPS),
    (f"{ROLLOUT}.agent.default_agent_loop", AGENTS, LOOPS),
    ("reward.sandbox_fusion.url", OFF, "the code scorer has a local sandbox, so remove this; see docs/code.md"),
    ("reward.reward_manager.source", (None, "register"), "there are no reward managers; use reward.function"),
    ("data.reward_fn_key", ("data_source",), "the column data_source chooses the scorer"),
    ("data.train_max_samples", (-1, *OFF), "every row of the training files is used; cut the files"),
    ("data.custom_cls.* data.datagen.* data.sampler.*", OFF, "prompts come from files, in order or shuffled"),
    ("trainer.v1.sampler.custom_sampler.* trainer.v1.sampler.sampler_kwargs*", OFF, "there are no custom samplers"),
    (f"data.tokenizer {MODEL}.tokenizer_path {MODEL}.hf_config_path", OFF, "everything is read from model.path"),
    (f"{MODEL}.external_lib trainer.checkpoint_callback_class", OFF, "no plug-in modules are loaded"),
    (f"{MODEL}.override_config.*drop*", OFF, "there is no dropout"),
    ("*.freeze_moe_router", OFF, "the router is trained with the rest"),
    (f"{MODEL}.override_config {MODEL}.override_config.*", (None, {}), "make the change in the model's config.json"),
    (f"{MODEL}.exclude_modules", OFF, "list the layers that do get an adapter in target_modules"),
    (f"{MODEL}.lora_adapter_path {MODEL}.lora.adapter_path", OFF, "leave it out, and give the adapter as model.path"),
    (f"{MODEL}.lora.rank", OFF, "Megatron's adapters are on fused layers; give lora_rank and lora_alpha"),
    ("*.moe_aux_loss_coeff *.moe_z_loss_coeff", OFF, "the router's only loss is algorithm.router_loss_coef"),
    ("*.mtp.enable*", OFF, "there is no multi-token prediction"),
    ("*.qat.enable *.quantization *.quantization_config_file *.fp8", OFF, "there is no quantisation"),
    ("*.qat_implementation", ("none", *OFF), "there is no quantisation"),
    ("actor_rollout_ref.ref.model actor_rollout_ref.ref.model.path", OFF, "the reference is the starting model"),
    (
        f"{ROLLOUT}.dtype *.fsdp_config.dtype *.megatron.dtype",
        ("bfloat16", "bf16", "auto"),
        "model.dtype sets one precision for sampling and training: bfloat16 or float32",
    ),
    (f"{ROLLOUT}.do_sample", (True,), "training always samples"),
    (f"{ROLLOUT}.ignore_eos", OFF, "a response always ends at an end-of-sequence token"),
    (f"{ROLLOUT}.repetition_penalty", (1, None), "there is no repetition penalty"),
    (f"{ROLLOUT}.use_fire_sampling", OFF, "there is no FIRE sampling"),
    (f"{ROLLOUT}.over_sample_rate", OFF, "slow responses are not aborted; see train.slow_groups"),
    (f"{ROLLOUT}.logprobs_mode", ("processed_logprobs",), "log-probabilities always include the temperature"),
    (f"{ROLLOUT}.skip_rollout {ROLLOUT}.skip.enable skip.*.enable", OFF, "responses are never replayed from a dump"),
    (f"{OPTIM}.optimizer", ("AdamW", "adamw", "adam"), "the optimiser is AdamW"),
    (f"{OPTIM}.optimizer_impl", ("torch.optim",), "the optimiser is torch's AdamW"),
    (f"{OPTIM}.eps {OPTIM}.override_optimizer_config.*eps", (1e-8,), "AdamW's epsilon is 1e-8"),
    (f"{OPTIM}.override_optimizer_config.amsgrad", OFF, "the optimiser is plain AdamW"),
    (f"{OPTIM}.override_optimizer_config*", (None, {}), "AdamW takes only lr, betas and weight_decay"),
    (f"{OPTIM}.lr_warmup_init", OFF, "the warm-up rises from zero"),
    (f"{ACTOR}.use_token_level_loss", (True,), "give loss_agg_mode in its place"),
    (f"{ACTOR}.use_rollout_log_probs", (True,), f"give {CORRECTION}.bypass_mode in its place"),
    ("async_training.compute_prox_log_prob", OFF, f"give {CORRECTION}.bypass_mode=False in its place"),
    (f"{ACTOR}.tis_imp_ratio_cap", (-1, *OFF), f"give {CORRECTION}.rollout_is=token and its threshold instead"),
    (f"{CORRECTION}.use_policy_gradient", OFF, "give loss_type=reinforce in its place"),
    (f"{CORRECTION}.rollout_token_veto_threshold", OFF, "give rollout_rs=seq_max_k2 and its threshold instead"),
    (f"{CORRECTION}.rollout_is_batch_normalize", OFF, "importance weights are not normalised"),
    ("algorithm.use_pf_ppo", OFF, "responses are not resampled by their rewards"),
    (f"{DISTILL}.policy_loss_mode", ("vanilla",), "distillation has no policy loss settings of its own"),
    (f"{DISTILL}.clip_ratio*", (0.2,), "distillation has no policy loss settings of its own"),
    (
        "trainer.resume_from_path *.load_checkpoint_path",
        OFF,
        "verl's checkpoints are not read; merge one, and give it as the model",
    ),
]

# These outrank the table above, whose patterns are wider.
EXCEPTIONS = {
    "Tailrace supplies its own attention": "*.override_config.*attn_implementation",
    "going beyond the model's positions only brings a warning; if its RoPE scaling reads this, edit config.json": """
        *.override_config.max_position_embeddings *.override_config.model_config.max_position_embeddings
    """,
    "the optimiser's state is in float32, and train.offload_optimizer moves all of it to host memory or none": """
        *.override_optimizer_config.*offload* *.override_optimizer_config.*use_precision_aware_optimizer
        *.override_optimizer_config.pin_cpu_* *.override_optimizer_config.*_dtype
        *.override_optimizer_config.store_param_remainders
    """,
    "it changes how the optimiser's step is run, and not its result": """
        *.override_optimizer_config.overlap_* *.override_optimizer_config.use_distributed_optimizer
        *.override_optimizer_config.fused *.override_optimizer_config.foreach *.override_optimizer_config.capturable
    """,
    "the engine has a cache, and the trainer has none": "*.override_config.*use_cache",
    "it sets up Hydra": "*._target_",
}

# Keys that verl reads only if another one is set: their patterns, and that one.
DEPENDENT = {
    "data.custom_cls.name": "data.custom_cls.path",
    "data.datagen.name": "data.datagen.path",
    "data.sampler.class_name": "data.sampler.class_path",
    "trainer.v1.sampler.custom_sampler.name": "trainer.v1.sampler.custom_sampler.path",
    f"{ROLLOUT}.agent.custom_async_server.name": f"{ROLLOUT}.agent.custom_async_server.path",
    f"{MODEL}.mtp.enable_*": f"{MODEL}.mtp.enable",
    f"{CORRECTION}.rollout_is_batch_normalize": f"{CORRECTION}.rollout_is",
    f"{DISTILL}.policy_loss_mode {DISTILL}.clip_ratio*": f"{DISTILL}.use_policy_gradient",
}

NOT_NEEDED = {
    "prompts that are too long are always skipped and counted: never truncated, and never an error": """
        data.truncation data.filter_overlong_prompts data.filter_overlong_prompts_workers
    """,
    "prompts are admitted one at a time, and a filtered or failed group is replaced by the next": """
        data.gen_batch_size data.val_batch_size algorithm.filter_groups.max_num_gen_batches
        algorithm.filter_groups.max_inflight_gen_batches trainer.v1.sampler.sync_refill_failed_groups
    """,
    "rows are read and tokenised as they are reached": """
        data.return_* data.dataloader_num_workers data.validation_shuffle data.function_tool_path *.use_shm
    """,
    "the model's own processor prepares the images in the column `images` or `image`": "data.image_*",
    "rows with video or audio are refused": "data.video_key data.audio_key",
    f"{ACTOR}.freeze_vision_tower decides it": "*.freeze_vision_tower",
    f"{MODEL}.trust_remote_code decides it for every model": "*.trust_remote_code",
    "tokens are packed without padding, and train.micro_batch_tokens bounds a pass": """
        *_micro_batch_size *_micro_batch_size_per_gpu *.log_prob_use_dynamic_bsz *.log_prob_max_token_len_per_gpu
        *.use_remove_padding *.pad_to_length *.use_prefix_grouper trainer.balance_batch
    """,
    "Tailrace chooses its own kernels, and never holds all the logits at once": """
        *.use_torch_compile *.use_liger *.use_fused_kernels *.fused_kernel_options.* *.tiled_mlp.*
        *.entropy_from_logits_* *.entropy_checkpointing
    """,
    "the sampler's log-probabilities are always kept": f"{ROLLOUT}.calculate_log_probs",
    "the metrics are a fixed set; see docs/verl.md": f"""
        {ACTOR}.calculate_entropy {ACTOR}.calculate_sum_pi_squared {OVERLONG}.log
    """,
    "`seed` decides the order of the prompts, and so the mini-batches, and the sampling": f"""
        {ACTOR}.shuffle {ACTOR}.data_loader_seed {ROLLOUT}.seed {ROLLOUT}.full_determinism
    """,
    "the reference is not trained": "actor_rollout_ref.ref.optim.*",
    "verl gives Megatron one weight decay for the start and the end": f"{OPTIM}.weight_decay_incr_style",
    "it follows from other keys": f"*.rollout_n rollout.n {OPTIM}.total_training_steps",
    "the first step already trains, at lr / warmup_steps": f"{OPTIM}.zero_indexed_step",
    "it tunes a feature that is off, or is refused by its own key": f"""
        {ACTOR}.tau_pos {ACTOR}.tau_neg {ACTOR}.policy_loss.*_cov_* {ACTOR}.policy_loss.ppo_kl_coef *.dro_beta
        algorithm.pf_ppo.* algorithm.kl_ctrl.horizon algorithm.kl_ctrl.target_kl {CORRECTION}.rollout_rs_threshold*
        {MODEL}.lora.* *.mtp *.mtp.* *.qat *.qat.* *.router_replay.* reward.sandbox_fusion.* skip.* {ROLLOUT}.skip.*
        {ROLLOUT}.skip_dump_dir reward.reward_manager.module.* {OPTIM}.muon_* {OPTIM}.lr_wsd_*
    """,
    "any reward model is whole on one device, in a worker of its own, and reads its own chat template": """
        reward.reward_model.model.* reward.reward_model.rollout.*
        reward.reward_model.nnodes reward.reward_model.n_gpus_per_node reward.reward_model.enable_resource_pool
        reward.reward_model.micro_batch_size* reward.reward_model.max_length reward.reward_model.use_*
        reward.reward_model.forward_* reward.reward_model.launch_reward_fn_async reward.reward_model.reward_loop_*
    """,
    "the optimiser's state is in float32": f"""
        {OPTIM}.*_dtype {OPTIM}.use_layer_wise_distributed_optimizer
    """,
    "calls are read in the model's own format once there are tools; see docs/tools.md": f"""
        {ROLLOUT}.multi_turn.*
    """,
    "an unfinished response always goes on with new weights, and max_staleness bounds its oldest token": """
        async_training.partial_rollout
    """,
    "a group that would be too old is waited for, unless train.slow_groups is drop": "*.max_off_policy_strategy",
    "weights travel by Tailrace's own transports": "*.checkpoint_engine.* *.update_weights_bucket_megabytes",
    "storage.backend and storage.workers say where samples are kept": "transfer_queue.*",
    "stall_timeout_s bounds every wait": "*.nccl_timeout",
    "validation always runs at step 0 and at the end, in a worker of its own": """
        trainer.val_before_train async_training.use_trainer_do_validate
    """,
    "to validate without training, run `tailrace eval` on this YAML": "trainer.val_only",
    "responses are written to samples/ in run_dir": """
        trainer.log_val_generations trainer.rollout_data_dir trainer.validation_data_dir
    """,
    "a run always resumes from its run_dir; name a new one to start afresh": "trainer.resume_mode",
    "a checkpoint holds the whole state, in run_dir, and model/ gets the final weights": f"""
        *.checkpoint.* trainer.default_hdfs_dir trainer.del_local_ckpt_after_load trainer.max_critic_ckpt_to_keep
        trainer.remove_previous_ckpt_in_save trainer.esi_redundant_time {OPTIM}.use_checkpoint_opt_param_scheduler
    """,
    "there is one trainer": "trainer.use_v1 trainer.use_legacy_worker_impl trainer.v1.sync",
    "it sets up verl's profiler": "*profiler.* trainer.profile_* trainer.npu_profile.* trainer.*_nsight_options.*",
    "it sets up Hydra": "hydra.* hydra/* *._target_",
} | machines.NOT_NEEDED


def judge_leftovers(launch: Launch) -> None:
    _skip_unread(launch)
    for key in launch.undecided():
        feature = next((row for row in UNSUPPORTED if _fits(key, row[0])), None)
        if reason := _reason(key, EXCEPTIONS if feature else NOT_NEEDED):
            launch.skip(reason, key)
        elif feature is None:
            launch.refuse(key, f"this key is not known. Did you mean {_nearest(key)}?")
        elif launch[key] in feature[1]:
            launch.skip(f"{show(launch[key])} asks for nothing that Tailrace lacks", key)
        else:
            launch.refuse(key, feature[2])


def _skip_unread(launch: Launch) -> None:
    for patterns, switch in DEPENDENT.items():
        if not launch[switch]:
            launch.skip(f"verl reads it only with {switch}", *patterns.split())
    if launch["trainer.resume_mode"] != "resume_path":
        launch.skip("verl reads it only with trainer.resume_mode=resume_path", "trainer.resume_from_path")
    if not any(launch.settings.get(f"algorithm.{name}") for name in ("kl_coef", "kl_reward_coef")):
        launch.skip("there is no KL term, and so no reference", "actor_rollout_ref.ref.model*")


def _fits(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def _reason(key: str, table: dict[str, str]) -> str | None:
    return next((reason for reason, patterns in table.items() if _fits(key, patterns)), None)


def _nearest(unknown: str) -> str:
    """A pattern such as `*.use_liger` is completed with the unknown key's own section."""
    section = unknown.rpartition(".")[0]
    patterns = " ".join([*(row[0] for row in UNSUPPORTED), *NOT_NEEDED.values()]).split()
    completed = (section + pattern[1:] if section and pattern.startswith("*.") else pattern for pattern in patterns)
    known = [*DEFAULTS, *RENAMED, *(key for key in completed if "*" not in key)]

    def likeness(key: str) -> float:
        pairs = (unknown, key), (unknown.rpartition(".")[2], key.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return max((key for key in known if key != unknown), key=likeness)
