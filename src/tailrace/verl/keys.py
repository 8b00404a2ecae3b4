"""The keys of verl 0.9.1 whose values matter, with their defaults and their earlier names."""

from typing import Any

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
OPTIM = f"{ACTOR}.optim"
POLICY_LOSS = f"{ACTOR}.policy_loss"
ROLLOUT = "actor_rollout_ref.rollout"
VAL = f"{ROLLOUT}.val_kwargs"
TURNS = f"{ROLLOUT}.multi_turn"
CORRECTION = "algorithm.rollout_correction"
FUNCTION = "reward.custom_reward_function"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
DISTILL = "distillation.distillation_loss"
TEACHERS = "distillation.teacher_models"

# A type stands for a default of null.
_SECTIONS: dict[str, dict[str, Any]] = {
    "data": {
        "train_files": ["~/data/rlhf/gsm8k/train.parquet"],
        "val_files": ["~/data/rlhf/gsm8k/test.parquet"],
        "prompt_key": "prompt",
        "max_prompt_length": 512,
        "max_response_length": 512,
        "train_batch_size": 1024,
        "val_max_samples": -1,
        "shuffle": True,
        "seed": int,
        "image_key": str,
    },
    MODEL: {
        "path": "~/models/deepseek-llm-7b-chat",
        "custom_chat_template": str,
        "trust_remote_code": False,
        "enable_gradient_checkpointing": True,
        "lora_rank": 0,
        "lora_alpha": 16.0,
        "target_modules": ["all-linear"],
    },
    ACTOR: {
        "ppo_mini_batch_size": 256,
        "ppo_epochs": 1,
        "use_dynamic_bsz": False,
        "ppo_max_token_len_per_gpu": 16384,
        "freeze_vision_tower": False,
        "tau_pos": 1.0,
        "tau_neg": 1.05,
        "clip_ratio": 0.2,
        "clip_ratio_low": 0.2,
        "clip_ratio_high": 0.2,
        "clip_ratio_c": 3.0,
        "loss_agg_mode": "token-mean",
        "loss_scale_factor": float,
        "entropy_coeff": 0.0,
        "use_kl_loss": False,
        "kl_loss_coef": 0.001,
        "kl_loss_type": "low_var_kl",
        "fsdp_config.fsdp_size": -1,
    },
    POLICY_LOSS: {
        "loss_mode": "vanilla",
        "clip_cov_ratio": 2e-4,
        "clip_cov_lb": 1.0,
        "clip_cov_ub": 5.0,
        "kl_cov_ratio": 2e-4,
        "ppo_kl_coef": 0.1,
    },
    OPTIM: {
        "lr": 1e-6,
        "betas": [0.9, 0.999],
        "weight_decay": 0.01,
        "clip_grad": 1.0,
        "lr_warmup_steps": -1,
        "lr_warmup_steps_ratio": 0.0,
        "lr_scheduler_type": "constant",
        "lr_decay_steps": int,
        "min_lr": 0.0,
        "min_lr_ratio": 0.0,
        "num_cycles": 0.5,
        "lr_decay_ratio": 1.0,
        "override_optimizer_config.adam_beta1": 0.9,
        "override_optimizer_config.adam_beta2": 0.999,
    },
    ROLLOUT: {
        "name": str,
        "tensor_model_parallel_size": 2,
        "enforce_eager": False,
        "gpu_memory_utilization": 0.5,
        "n": 1,
        "temperature": 1.0,
        "top_k": -1,
        "top_p": 1.0,
        "prompt_length": int,
        "response_length": int,
        "max_model_len": int,
        "max_num_seqs": 256,
        "max_num_batched_tokens": 8192,
        "nnodes": 1,
        "n_gpus_per_node": 8,
    },
    TURNS: {
        "function_tool_path": str,
        "max_assistant_turns": int,
        "max_user_turns": int,
        "max_tool_response_length": 256,
    },
    VAL: {"n": 1, "do_sample": False, "temperature": 0.0, "top_k": -1, "top_p": 1.0},
    "algorithm": {
        "adv_estimator": "gae",
        "norm_adv_by_std_in_grpo": True,
        "gamma": 1.0,
        "lam": 1.0,
        "use_kl_in_reward": False,
        "kl_penalty": "kl",
        "kl_ctrl.type": "fixed",
        "kl_ctrl.kl_coef": 0.001,
        "filter_groups.enable": False,
        "filter_groups.metric": "reward",
    },
    CORRECTION: {
        "bypass_mode": False,
        "loss_type": "ppo_clip",
        "rollout_is": str,
        "rollout_is_threshold": "2.0",
        "rollout_rs": str,
        "rollout_rs_threshold": str,
    },
    "critic": {"enable": bool, "model.path": str, "optim.lr": 1e-5, "cliprange_value": 0.5},
    "reward": {
        "num_workers": 8,
        "reward_manager.name": "naive",
        "reward_kwargs.max_resp_len": int,
        "reward_model.enable": False,
        "reward_model.model_path": str,
    },
    FUNCTION: {"path": str, "name": "compute_score"},
    OVERLONG: {"enable": False, "len": 0, "penalty_factor": 0.0},
    "distillation": {"enabled": False, "teacher_key": "data_source", "nnodes": 0, "n_gpus_per_node": 0},
    DISTILL: {
        "loss_mode": "k3",
        "topk": 32,
        "use_policy_gradient": False,
        "use_task_rewards": True,
        "distillation_loss_coef": 1.0,
        "log_prob_min_clamp": float,
        "loss_max_clamp": float,
    },
    f"{TEACHERS}.teacher_model": {"key": str, "model_path": str, "num_replicas": 0},
    "trainer": {
        "total_epochs": 30,
        "total_training_steps": int,
        "test_freq": -1,
        "save_freq": -1,
        "max_actor_ckpt_to_keep": int,
        "critic_warmup": 0,
        "logger": list,
        "project_name": "verl_examples",
        "experiment_name": "gsm8k",
        "default_local_dir": str,
        "nnodes": 1,
        "n_gpus_per_node": 8,
        "device": "cuda",
        "v1.trainer_mode": "sync",
        "v1.colocate_async.num_warmup_batches": 1,
        "v1.separate_async.num_warmup_batches": 1,
        "v1.separate_async.parameter_sync_step": 4,
        "v1.sampler.max_off_policy_threshold": 8,
    },
    "async_training": {"staleness_threshold": 0.1, "trigger_parameter_sync_step": 4, "require_batches": 1},
    "rollout": {"total_rollout_steps": 100},
}
_FLAT = {f"{section}.{name}": entry for section, names in _SECTIONS.items() for name, entry in names.items()}
DEFAULTS: dict[str, Any] = {key: None if isinstance(entry, type) else entry for key, entry in _FLAT.items()}
TYPES: dict[str, type] = {key: entry if isinstance(entry, type) else type(entry) for key, entry in _FLAT.items()}

# What differs from the above with each of verl's training engines, which `model_engine` chooses.
ENGINE_DEFAULTS: dict[str, dict[str, Any]] = {
    "dp": {},
    "megatron": {},
    "mindspeed": {},
    "veomni": {f"{OPTIM}.lr_scheduler_type": "cosine"},
    "torchtitan": {f"{OPTIM}.lr_scheduler_type": "linear"},
}

# Where null means something else than the default.
NULLABLE = (f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high", "rollout.total_rollout_steps", "data.val_files")

# Other names of a key or a whole section. The first that fits applies.
RENAMED = {
    "custom_reward_function.overlong_buffer": OVERLONG,
    "custom_reward_function": FUNCTION,
    "reward_model.overlong_buffer": OVERLONG,
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.sandbox_fusion": "reward.sandbox_fusion",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model": "reward.reward_model",
    "reward_manager": "reward.reward_manager",
    "sandbox_fusion": "reward.sandbox_fusion",
    "distillation.teacher_model": f"{TEACHERS}.teacher_model",
    "rollout.test_freq": "trainer.test_freq",
    "rollout.total_epochs": "trainer.total_epochs",
    "rollout.nnodes": f"{ROLLOUT}.nnodes",
    "rollout.n_gpus_per_node": f"{ROLLOUT}.n_gpus_per_node",
    f"{ACTOR}.model_engine": "model_engine",
    f"{ACTOR}.grad_clip": f"{OPTIM}.clip_grad",
    f"{OPTIM}.warmup_style": f"{OPTIM}.lr_scheduler_type",
    f"{OPTIM}.lr_decay_style": f"{OPTIM}.lr_scheduler_type",
    f"{OPTIM}.decay_type": f"{OPTIM}.lr_scheduler_type",
    f"{OPTIM}.lr_min": f"{OPTIM}.min_lr",
    f"{OPTIM}.min_lr_factor": f"{OPTIM}.min_lr_ratio",
    f"{OPTIM}.lr_start": f"{OPTIM}.lr_warmup_init",
    f"{OPTIM}.name": f"{OPTIM}.optimizer",
    f"{ACTOR}.veomni.fsdp_size": f"{ACTOR}.fsdp_config.fsdp_size",
}


def current_name(key: str) -> str:
    old = next((old for old in RENAMED if f"{key}.".startswith(f"{old}.")), None)
    return key if old is None else RENAMED[old] + key.removeprefix(old)
