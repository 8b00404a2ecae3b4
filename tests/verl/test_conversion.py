import re
import shlex
from collections import Counter
from operator import attrgetter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from tailrace.config import describe, load_settings
from tailrace.config.conflicts import training_conflicts
from tailrace.device import KINDS
from tailrace.engine.vllm import options
from tailrace.run.fleet.pools import Pools, WorkerId
from tailrace.run.stages import roles
from tailrace.verl import convert
from tailrace.verl.keys import DEFAULTS, RENAMED

PAGE = (Path(__file__).parents[2] / "docs/verl.md").read_text()
SHORT = {
    "M": "actor_rollout_ref.model",
    "A": "actor_rollout_ref.actor",
    "R": "actor_rollout_ref.rollout",
    "C": "algorithm.rollout_correction",
    "D": "distillation.distillation_loss",
    "T": "distillation.teacher_models",
    "O": "reward_model.reward_kwargs.overlong_buffer_cfg",
}
GRPO = "algorithm.adv_estimator=grpo R.n=4 "
TEACHER = "distillation.enabled=True T.teacher_model.model_path=big "
OVERLONG = "reward_model.reward_manager=dapo data.max_response_length=1000 +O.enable=True +O.penalty_factor=1 "
ASYNC = "rollout.total_rollout_steps=8000 A.ppo_mini_batch_size=8 "
VLLM = "R.name=vllm "
NODES = "trainer.nnodes=2 trainer.n_gpus_per_node=8 "
OWN_POOL = VLLM + "rollout.n_gpus_per_node=4 R.gpu_memory_utilization=0.8 "


def words(text):
    return re.sub(r"\b([MARCDTO])\.", lambda match: SHORT[match[1]] + ".", text).split()


def load(conversion, *overrides):
    """With the words for the launch's own hardware."""
    hardware = shlex.split(conversion.yaml().partition("add to the command:\n#")[2])
    return load_settings(YAML(typ="safe").load(conversion.yaml()), *hardware, *overrides)


def refused(text):
    return {note.key: note.text for note in convert(words(text)).notes if note.verdict == "refused"}


@pytest.mark.parametrize(
    ("named", "logged"),
    [
        ("[console,wandb,tensorboard]", {"log.tensorboard": True, "log.wandb": "maths"}),
        ("[console,mlflow]", {}),
        ("null", {}),
    ],
)
def test_only_the_loggers_that_are_named_carry_over(named, logged):
    conversion = convert([f"trainer.logger={named}", "trainer.project_name=maths"])
    assert {key: value for key, value in conversion.settings.items() if key.startswith("log.")} == logged
    assert any("no logger for mlflow" in note.text for note in conversion.notes) == ("mlflow" in named)


def test_what_is_left_out_takes_verls_defaults():
    assert convert([]).settings == {
        "run_dir": "checkpoints/verl_examples/gsm8k",
        "max_staleness": 0,
        "model.path": "~/models/deepseek-llm-7b-chat",
        "data.train": ["~/data/rlhf/gsm8k/train.parquet"],
        "data.val": ["~/data/rlhf/gsm8k/test.parquet"],
        "data.max_prompt_tokens": 512,
        "rollout.group_size": 1,
        "rollout.max_response_tokens": 512,
        "algorithm.name": "ppo",
        "algorithm.correction": "none",
        "train.epochs": 30,
        "train.groups_per_step": 1024,
        "train.mini_batches": 4,
        "train.weight_decay": 0.01,
        "train.activation_checkpointing": True,
        "train.checkpoint_every": 0,
        "train.eval_every": 0,
    }


# A launch, and the settings that its YAML gives.
MAPPED = {
    "data.train_batch_size=96 A.ppo_mini_batch_size=32 A.ppo_epochs=2 trainer.test_freq=5 trainer.save_freq=7": (
        "train.groups_per_step=96 train.mini_batches=3 train.passes=2 train.eval_every=5 train.checkpoint_every=7 "
        "train.steps=null"
    ),
    "trainer.total_training_steps=100 A.optim.lr_warmup_steps_ratio=0.25 A.optim.warmup_style=cosine": (
        "train.steps=100 train.epochs=30 train.warmup_steps=25 train.lr_schedule=cosine"
    ),
    "A.grad_clip=0.5 A.optim.clip_grad=3 A.optim.betas=[0.9,0.95]": "train.max_grad_norm=0.5 train.betas=[0.9,0.95]",
    ASYNC + "async_training.require_batches=2 async_training.staleness_threshold=0.5 rollout.test_freq=3 "
    "trainer.save_freq=5 A.optim.lr_warmup_steps=6 rollout.total_epochs=2": (
        "train.groups_per_step=16 train.mini_batches=2 train.publish_every=4 max_staleness=5 train.steps=500 "
        "train.eval_every=12 train.checkpoint_every=20 train.warmup_steps=6 train.epochs=2 algorithm.correction=ratio"
    ),
    ASYNC + "async_training.trigger_parameter_sync_step=10": "max_staleness=10",
    ASYNC + "async_training.trigger_parameter_sync_step=1 async_training.staleness_threshold=0": "max_staleness=0",
    ASYNC + "trainer.n_gpus_per_node=2 rollout.n_gpus_per_node=6": (
        "train.workers=2 train.shards=2 rollout.workers=6 devices=null launcher=local"
    ),
    ASYNC + VLLM + NODES + "rollout.nnodes=3 rollout.n_gpus_per_node=8 R.tensor_model_parallel_size=4": (
        "launcher=ray devices=null train.workers=16 train.shards=16 rollout.workers=6 rollout.tensor_parallel=4"
    ),
    "trainer.n_gpus_per_node=4": "train.workers=4 train.shards=4 rollout.workers=4 devices=4 launcher=local",
    NODES + "A.fsdp_config.fsdp_size=8": "launcher=ray devices=16 train.workers=16 train.shards=8 rollout.workers=16",
    NODES + "A.fsdp_config.fsdp_size=32 trainer.device=npu": "train.shards=16 device=npu",
    "trainer.nnodes=2 A.fsdp_config.fsdp_size=8": "launcher=ray devices=null train.workers=1 train.shards=1",
    NODES + VLLM: "rollout.engine=vllm rollout.tensor_parallel=1 rollout.workers=16 rollout.vllm={}",
    NODES + "R.name=sglang R.tensor_model_parallel_size=4 R.enforce_eager=True +R.engine_kwargs.vllm.block_size=32": (
        "rollout.engine=builtin rollout.tensor_parallel=1 rollout.workers=16 rollout.vllm={}"
    ),
    VLLM + "R.enforce_eager=True +R.engine_kwargs.vllm={block-size:32,compilation_config:{mode:0},seed:null}": (
        'rollout.vllm={"enforce_eager":true,"block_size":32,"compilation_config":{"mode":0}}'
    ),
    OWN_POOL + "data.val_files=null": 'rollout.vllm={"gpu_memory_utilization":0.8} rollout.workers=4',
    OWN_POOL: "rollout.vllm={}",
    OWN_POOL + "data.val_files=null A.use_kl_loss=True": "rollout.vllm={}",
    NODES + VLLM + "data.val_files=null R.gpu_memory_utilization=0.8": "rollout.vllm={}",
    TEACHER + "trainer.n_gpus_per_node=4 distillation.nnodes=1 distillation.n_gpus_per_node=2": (
        "distill.workers=2 devices=6 launcher=local"
    ),
    TEACHER + "+T.a={key:x,model_path:m,num_replicas:2} +T.b={key:y,model_path:n} distillation.nnodes=2 "
    "distillation.n_gpus_per_node=4": "distill.workers=4 launcher=ray",
    "distillation.nnodes=2 distillation.n_gpus_per_node=4": "launcher=local",
    "-m verl.experimental.one_step_off_policy.main_ppo": "max_staleness=1 algorithm.correction=ratio",
    "trainer.v1.trainer_mode=colocate_async": "max_staleness=1 train.groups_per_step=1024 algorithm.correction=none",
    "trainer.v1.trainer_mode=separate_async trainer.total_training_steps=10 trainer.test_freq=2": (
        "train.groups_per_step=256 train.mini_batches=1 train.publish_every=4 max_staleness=7 train.steps=40 "
        "train.eval_every=8"
    ),
    "model_engine=veomni A.optim.lr_min=1e-7 A.optim.lr_warmup_steps=9 A.optim.lr_start=1e-8": (
        "train.lr_schedule=cosine train.min_lr_ratio=0.1 train.warmup_steps=0"
    ),
    "model_engine=veomni A.optim.lr_scheduler_type=constant": "train.lr_schedule=constant",
    "model_engine=veomni A.optim.lr_scheduler_type=linear A.optim.lr_min=5e-7": "train.min_lr_ratio=0",
    NODES + "model_engine=veomni A.veomni.fsdp_size=4": "train.shards=4",
    "model_engine=torchtitan A.optim.min_lr_factor=0.2 A.optim.name=AdamW A.optim.eps=1e-8": (
        "train.lr_schedule=linear train.min_lr_ratio=0.2"
    ),
    "model_engine=torchtitan A.optim.decay_type=cosine": "train.lr_schedule=cosine",
    "model_engine=megatron A.optim.betas=[0.8,0.9]": "train.lr_schedule=constant train.betas=[0.9,0.999]",
    "--config-name=ppo_megatron_trainer +A.optim.override_optimizer_config.adam_beta2=0.95": "train.betas=[0.9,0.95]",
    "model_engine=megatron A.optim.lr_decay_steps=200 A.optim.lr_warmup_steps_ratio=0.1": "train.warmup_steps=20",
    "data.val_files=null R.val_kwargs={do_sample:true,temperature:0.6,n:8}": "eval.temperature=0 eval.group_size=1",
    "A.use_kl_loss=True A.kl_loss_coef=0 A.kl_loss_type=mse": "algorithm.kl_estimator=k3",
    GRPO: "algorithm.name=grpo algorithm.correction=none rollout.group_size=4",
    GRPO + "algorithm.norm_adv_by_std_in_grpo=False": "algorithm.name=dr_grpo algorithm.aggregation=token-mean",
    GRPO + "A.clip_ratio_high=0.28 A.clip_ratio_c=10 algorithm.filter_groups.enable=True": (
        "algorithm.name=dapo algorithm.filter_groups=true algorithm.overlong_penalty=0"
    ),
    GRPO + "A.policy_loss.loss_mode=gspo": "algorithm.name=gspo algorithm.clip_low=0.2 algorithm.correction=none",
    GRPO + "A.policy_loss.loss_mode=cispo A.clip_ratio_low=10": "algorithm.loss=cispo algorithm.clip_low=1",
    "A.clip_ratio=0.3 A.clip_ratio_high=null": "algorithm.clip_low=0.2 algorithm.clip_high=0.3",
    "critic.optim.lr=6e-6 A.optim.lr=2e-6 algorithm.lam=0.9 algorithm.gamma=0.8 critic.cliprange_value=0.1": (
        "algorithm.value_lr_factor=3 algorithm.gae_lambda=0.9 algorithm.gamma=0.8 algorithm.value_clip=0.1"
    ),
    "A.use_kl_loss=True": "algorithm.kl_coef=0.001 algorithm.kl_estimator=k3 algorithm.kl_reward_coef=0",
    "A.use_kl_loss=True A.kl_loss_type=k3+": "algorithm.kl_estimator=k2",
    "A.kl_loss_coef=1 algorithm.use_kl_in_reward=True": "algorithm.kl_coef=0 algorithm.kl_reward_coef=0.001",
    "C.rollout_is=sequence C.rollout_is_threshold=5": "algorithm.correction=sequence algorithm.correction_cap=5",
    "C.bypass_mode=True C.rollout_is=token": "algorithm.correction=ratio algorithm.loss=ppo",
    "C.bypass_mode=True C.loss_type=reinforce C.rollout_is=token C.rollout_is_threshold=3": (
        "algorithm.correction=ratio algorithm.loss=cispo algorithm.clip_low=1 algorithm.clip_high=2"
    ),
    "C.bypass_mode=True C.loss_type=reinforce": "algorithm.loss=reinforce",
    "R.calculate_log_probs=False": "algorithm.correction=none",
    GRPO + "A.policy_loss.loss_mode=sapo A.tau_neg=2 A.clip_ratio_high=0.28": (
        "algorithm.name=sapo algorithm.sapo_temperatures=[1,2] algorithm.aggregation=seq-mean-token-mean"
    ),
    GRPO + "A.policy_loss.loss_mode=geo_mean A.clip_ratio_low=0.4": (
        "algorithm.name=gmpo algorithm.clip_low=0.4 algorithm.clip_high=0.2 algorithm.aggregation=seq-mean-token-mean"
    ),
    GRPO + "A.policy_loss={loss_mode:clip_cov,clip_cov_ratio:0.01,clip_cov_ub:3,kl_cov_ratio:0.5}": (
        "algorithm.loss=clip_cov algorithm.cov_fraction=0.01 algorithm.cov_bounds=[1,3]"
    ),
    GRPO + "A.policy_loss={loss_mode:kl_cov,clip_cov_ratio:0.01,kl_cov_ratio:0.002,ppo_kl_coef:1}": (
        "algorithm.loss=kl_cov algorithm.cov_fraction=0.002 algorithm.cov_kl_coef=1"
    ),
    "algorithm.adv_estimator=gpg A.policy_loss.loss_mode=gpg R.n=5": "algorithm.name=gpg algorithm.loss=reinforce",
    "algorithm.adv_estimator=remax algorithm.use_kl_in_reward=True": "algorithm.name=remax rollout.group_size=1",
    "C.bypass_mode=True C.rollout_rs='token_k1,seq_max_k2' C.rollout_rs_threshold='0.6_1.6,2.5'": (
        'algorithm.correction=ratio algorithm.rejection={"token_k1":[0.6,1.6],"seq_max_k2":2.5}'
    ),
    "C.rollout_rs='token_k2,seq_sum_k1' C.rollout_rs_threshold=2": 'algorithm.rejection={"token_k2":2,"seq_sum_k1":2}',
    # These bounds are on the weight, and those of k1 on its inverse.
    "C.rollout_is=token C.rollout_is_threshold=0.5_5.0": (
        'algorithm.correction=token algorithm.correction_cap=5 algorithm.rejection={"token_k1":[0.2,2]}'
    ),
    "C.bypass_mode=True C.rollout_is=token C.rollout_is_threshold=0.5_5.0": "algorithm.rejection={}",
    NODES + VLLM + "data.image_key=images": "model.train_vision=true rollout.engine=builtin train.shards=1",
    NODES + "data.image_key=images A.freeze_vision_tower=True": "model.train_vision=false train.shards=16",
    VLLM + "+data.mm_processor_kwargs.max_pixels=9 M.lora_rank=8": "model.train_vision=false rollout.engine=builtin",
    VLLM + "A.freeze_vision_tower=False": "model.train_vision=false rollout.engine=vllm",
    "reward_model.enable=True reward_model.model.path=rm": "reward.model=rm reward.function=null",
    OVERLONG
    + "+O.len=9 reward.reward_model={enable:true,model_path:rm}": "reward.model=rm algorithm.overlong_penalty=0",
    "A.fsdp_config.optimizer_offload=True": "train.offload_optimizer=true",
    "+A.optim.override_optimizer_config.optimizer_cpu_offload=True": "train.offload_optimizer=true",
    "critic.fsdp.optimizer_offload=True A.megatron.optimizer_offload=False": "train.offload_optimizer=false",
    VLLM + "A.megatron.router_replay.mode=R3 R.enable_rollout_routing_replay=True": (
        "algorithm.routing_replay=true rollout.engine=builtin"
    ),
    VLLM + "R.enable_rollout_routing_replay=True": "algorithm.routing_replay=false rollout.engine=vllm",
    OVERLONG + "+O.len=200": "algorithm.overlong_penalty=1 algorithm.overlong_buffer=null",
    OVERLONG + "+O.len=300": "algorithm.overlong_penalty=1 algorithm.overlong_buffer=300",
    # The slope begins at 900 tokens, and has fallen by a quarter at the limit of 1000.
    OVERLONG + "+O.len=400 +reward.reward_kwargs.max_resp_len=1300": (
        "algorithm.overlong_penalty=0.25 algorithm.overlong_buffer=100"
    ),
    OVERLONG + "+O.len=300 reward_model.reward_manager=naive": "algorithm.overlong_penalty=0",
    "-m recipe.dapo.main_dapo reward_model.overlong_buffer={enable:true,len:50,penalty_factor:2}": (
        "algorithm.overlong_penalty=2 algorithm.overlong_buffer=50"
    ),
    "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs={a:1,b:{c:x}}": (
        'reward.function=r.py:compute_score reward.kwargs={"a":1,"b":{"c":"x"}}'
    ),
    "reward.custom_reward_function={path:'pkg://my/rewards',name:f}": "reward.function=my.rewards:f",
    "+data.apply_chat_template_kwargs.enable_thinking=False M.custom_chat_template='{{$x}}'": (
        'data.template_options={"enable_thinking":false,"chat_template":"{{$x}}"}'
    ),
    "R.val_kwargs={do_sample:true,temperature:0.6,n:8,top_k:20} R.top_k=0": (
        "eval.temperature=0.6 eval.group_size=8 eval.top_k=20 rollout.top_k=null"
    ),
    "R.val_kwargs={temperature:0.6,n:8}": "eval.temperature=0 eval.group_size=1",
    "M.lora_rank=8": "lora.rank=8 lora.alpha=16 lora.targets=[]",
    "M.lora_rank=8 M.target_modules=[q_proj,v_proj]": "lora.targets=[q_proj,v_proj]",
    TEACHER + "D.loss_max_clamp=10": "distill.max_loss=10",
    "A.optim.lr_scheduler_type=cosine A.optim.min_lr_ratio=0.1": "train.min_lr_ratio=0.1",
    TEACHER + "D.distillation_loss_coef=2": "distill.teacher=big distill.loss=k3 distill.coef=2 distill.task_coef=1",
    TEACHER + "algorithm.adv_estimator=grpo D.loss_mode=k1 D.use_policy_gradient=True D.use_task_rewards=False": (
        "distill.loss=k1 distill.task_coef=0 rollout.group_size=1"
    ),
    TEACHER
    + "+T.a={key:x,model_path:m,num_replicas:2} +T.b={key:y,model_path:n} D.loss_mode=forward_kl_topk D.topk=8": (
        'distill.teacher={"x":"m","y":"n"} distill.workers=2 distill.loss=forward_kl distill.top_k=8'
    ),
}


@pytest.mark.parametrize("launch", MAPPED)
def test_a_launch_gives_these_settings(launch):
    conversion = convert(words(launch))
    resolved, expected = load(conversion), load_settings(*MAPPED[launch].split())
    for key in (word.partition("=")[0] for word in MAPPED[launch].split()):
        assert attrgetter(key)(resolved) == attrgetter(key)(expected), key


@pytest.mark.parametrize(
    ("launch", "key", "named"),
    [
        ("data.train_bach_size=8", "data.train_bach_size", "data.train_batch_size?"),
        ("M.use_ligr=True", "M.use_ligr", "actor_rollout_ref.model.use_liger?"),
        ("reward_model.reward_manger=dapo", "reward_model.reward_manger", "reward_model.reward_manager?"),
        ("algorithm.adv_estimator=opo", "algorithm.adv_estimator", "rloo"),
        ("algorithm.adv_estimator=grpo", "R.n", "verl's default"),
        ("R.top_p=2", "R.top_p", "rollout.top_p cannot be 2"),
        ("data.train_batch_size=64", "A.ppo_mini_batch_size", "multiple"),
        ("async_training.require_batches=1", "rollout.total_rollout_steps", "256"),
        ("A.optim.lr_warmup_steps_ratio=0.1", "A.optim.lr_warmup_steps_ratio", "lr_warmup_steps"),
        ("A.optim.lr_scheduler_type=cosine A.optim.num_cycles=2", "A.optim.num_cycles", "once"),
        ("algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive", "algorithm.kl_ctrl.type", "fixed"),
        ("C.rollout_rs=geometric C.rollout_rs_threshold=2", "C.rollout_rs", "seq_mean_"),
        ("C.rollout_rs=token_k2 C.rollout_rs_threshold=1.0_2.0", "C.rollout_rs", "only an upper bound"),
        ("C.rollout_rs=token_k1 C.rollout_rs_threshold=0.5", "C.rollout_rs", "at least 1"),
        ("C.rollout_rs=token_k1", "C.rollout_rs_threshold", "one threshold"),
        ("C.rollout_is=token R.calculate_log_probs=False", "R.calculate_log_probs", "rollout_correction"),
        ("C.bypass_mode=True R.calculate_log_probs=False", "R.calculate_log_probs", "rollout_correction"),
        ("C.rollout_is=token C.rollout_is_threshold=2.0_0.5", "C.rollout_is_threshold", "lower and an upper"),
        ("A.policy_loss={loss_mode:clip_cov,clip_cov_lb:9}", "A.policy_loss.clip_cov_lb", "lower bound"),
        ("A.veomni.router_replay.mode=R2", "A.veomni.router_replay.mode", "R3"),
        ("data.image_key=pictures", "data.image_key", "rename"),
        ("reward_model.enable=True", "reward.reward_model.model_path", "needs one"),
        ("trainer.critic_warmup=5", "trainer.critic_warmup", "value head"),
        ("M.path=a critic.model.path=b", "critic.model.path", "another model"),
        (GRPO + OVERLONG + "+O.len=9 algorithm.filter_groups.enable=True", "algorithm.filter_groups.metric", "acc"),
        (
            "reward_model={enable:true,model_path:m} custom_reward_function.path=r",
            "reward_model.enable",
            "reward.judge",
        ),
        ("R.multi_turn.enable=True R.multi_turn.tool_config_path=t.yaml", "R.multi_turn.tool_config_path", "tools.md"),
        ("+M.override_config.rope_theta=5", "M.override_config.rope_theta", "config.json"),
        (TEACHER + "D.use_policy_gradient=True", "D.use_policy_gradient", "k1"),
        ("distillation.enabled=True", "T.teacher_model.model_path", "teacher"),
        (NODES + "A.fsdp_config.fsdp_size=6", "A.fsdp_config.fsdp_size", "16"),
        (NODES + VLLM + "R.tensor_model_parallel_size=16", "R.tensor_model_parallel_size", "one node"),
        (VLLM + "+R.engine_kwargs.vllm.kv_cache_dtype=fp8", "R.engine_kwargs.vllm.kv_cache_dtype", "trained"),
        ("trainer.resume_mode=resume_path trainer.resume_from_path=a", "trainer.resume_from_path", "merge"),
        ("data.custom_cls.path=a.py", "data.custom_cls.path", "files"),
        ("model_engine=veomni A.optim.lr_decay_ratio=0.5", "A.optim.lr_decay_ratio", "last step"),
        ("model_engine=torchtitan A.optim.eps=1e-15", "A.optim.eps", "1e-8"),
        ("model_engine=vemoni", "model_engine", "veomni"),
        ("trainer.nnodes=0", "trainer.nnodes", "at least 1"),
        ("trainer.device=tpu", "trainer.device", "npu"),
    ],
)
def test_a_refusal_names_verls_key_and_no_other(launch, key, named):
    reasons = refused(launch)
    assert list(reasons) == words(key)
    assert named in reasons[words(key)[0]]


def test_what_is_off_or_only_tunes_verl_changes_nothing():
    launch = """reward_model.enable=False C.rollout_rs=null algorithm.use_pf_ppo=False
    R.multi_turn.tool_config_path=null
    A.fsdp_config.param_offload=True A.megatron.tensor_model_parallel_size=2 critic.ppo_micro_batch_size_per_gpu=4
    +M.override_config.attention_dropout=0. +R.engine_kwargs.vllm.swap_space=4 global_profiler.steps=[1]
    data.truncation=left"""
    conversion = convert(words(launch))
    assert conversion.settings == convert([]).settings
    assert Counter(note.verdict for note in conversion.notes if note.verdict != "default") == {"not needed": 11}


@pytest.mark.parametrize(
    "word",
    [
        "+A.optim.override_optimizer_config.overlap_cpu_optimizer_d2h_h2d=True",
        "+A.optim.override_optimizer_config.fused=True",
        "+A.optim.override_optimizer_config.adam_eps=1e-8",
        "trainer.resume_from_path=checkpoints/global_step_5",
        "+M.override_config.model_config.max_position_embeddings=32768",
        r"+A.fsdp_config.turbo_config.plan={layers.\{*\}:{}}",
        "data.custom_cls.name=Mine",
        "M.mtp.enable_train=True",
        "C.rollout_is_batch_normalize=True",
        "actor_rollout_ref.ref.optim.lr=1e-3",
        "+actor_rollout_ref.ref.model.path=other",
        "R.multi_turn.max_assistant_turns=5",
    ],
)
def test_a_key_that_cannot_change_the_result_is_not_needed(word):
    conversion = convert(words(word))
    assert [note.verdict for note in conversion.notes if note.verdict != "default"] == ["not needed"]
    assert conversion.settings == convert([]).settings


@pytest.mark.parametrize(
    ("launch", "without", "said"),
    [
        (ASYNC + "A.policy_loss.loss_mode=gspo", "C.bypass_mode=False", "other than V1 use vanilla"),
        ("C.bypass_mode=True C.loss_type=reinforce", "C.bypass_mode=False", "V1 trainer ignores it"),
        ("C.bypass_mode=True C.rollout_rs=token_k2 C.rollout_rs_threshold=2", "C.bypass_mode=False", "rejects nothing"),
        ("R.top_k=20", "R.top_k=-1", "algorithm.mask_replay=false"),
        ("R.top_p=0.9", "R.top_p=1 R.val_kwargs={do_sample:true,temperature:1,top_p:0.7}", "mask_replay=false"),
    ],
)
def test_a_loss_that_may_not_be_the_one_that_verl_trains_with_gets_a_remark(launch, without, said):
    assert any(said in note.text for note in convert(words(launch)).notes)
    assert not any(said in note.text for note in convert(words(f"{launch} {without}")).notes)


def test_an_engines_default_gets_a_note():
    notes = "\n".join(map(str, convert(["model_engine=veomni"]).notes))
    assert "default    actor_rollout_ref.actor.optim.lr_scheduler_type=cosine -> train.lr_schedule=cosine" in notes


@pytest.mark.parametrize("path", ["r.py", "null"])
def test_a_secret_goes_into_the_yaml_and_not_into_the_notes(from_verl, path):
    result = from_verl(f"custom_reward_function.path={path}", "+custom_reward_function.reward_kwargs.auth=sk-4711")
    assert ("sk-4711" in result.stdout) == (path == "r.py")
    assert "reward_kwargs.auth=<hidden>" in result.stderr
    assert "sk-4711" not in result.stderr


def test_a_colocated_launch_puts_a_trainer_and_an_engine_on_each_device():
    resolved = load(convert(words(NODES + VLLM + "R.tensor_model_parallel_size=4")))
    pools = Pools(resolved, KINDS["cuda"], None)
    pools.arrange([WorkerId(role, rank) for role, row in roles(resolved).items() for rank in range(row.workers)])
    for role in ("trainer", "rollout"):
        used = [device for post, place in pools.places.items() if post.role == role for device in place.devices]
        assert sorted(used) == list(range(16))


def test_no_argument_that_the_engine_refuses_is_passed_on():
    launch = [f"+R.engine_kwargs.vllm.{name}=1" for name in (*options._FIXED, *options._SET_BY)]
    assert not [key for key in convert(words(VLLM + " ".join(launch))).settings if key.startswith("rollout.vllm")]


KEYS = [*DEFAULTS, *RENAMED, "data.custom_cls.path", "no.such.key", f"{SHORT['T']}.b.key"]
VALUES = ["0", "1", "4", "-1", "0.5", "True", "False", "null", "x", "token", "[a]", "[", "$X", "${data.seed}", "{}"]
BASES = ["", GRPO, TEACHER, ASYNC, OVERLONG, "trainer.v1.trainer_mode=separate_async", "C.bypass_mode=True"]
BASES += ["data.image_key=images A.policy_loss.loss_mode=clip_cov C.rollout_is=token C.rollout_rs=token_k1"]
BASES += ["model_engine=veomni", "data.val_files=null", NODES + VLLM, NODES + OWN_POOL + TEACHER]


@settings(max_examples=60)
@given(st.sampled_from(BASES), st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(VALUES)), max_size=12))
def test_every_key_gets_one_verdict_and_any_yaml_can_be_trained(base, pairs):
    launch = [*words(base), *map("=".join, pairs)]
    conversion = convert(launch)
    noted = Counter(note.key for note in conversion.notes)
    assert {noted[word.partition("=")[0].lstrip("+")] for word in launch} <= {1}
    if all(note.verdict != "refused" for note in conversion.notes):
        assert training_conflicts(load(conversion)) == []


@pytest.mark.parametrize("base", BASES)
def test_no_key_that_has_a_default_is_unknown(base):
    launch = [f"{key}=null" for key in DEFAULTS] + words(base)
    assert [note.key for note in convert(launch).notes if "not known" in note.text] == []


def test_sizes_can_be_overridden_afterwards():
    launch = GRPO + ASYNC + OVERLONG + "+O.len=200 A.clip_ratio_high=0.28 A.clip_ratio_c=10 rollout.nnodes=4"
    small = load(convert(words(launch)), "rollout.max_response_tokens=8", "train.groups_per_step=1", "train.steps=2")
    assert training_conflicts(small) == []
    assert (small.algorithm.name, small.algorithm.filter_groups, small.rollout.workers) == ("dapo", False, 1)


def test_the_yaml_of_a_clusters_launch_runs_on_one_device(tmp_path):
    launch = NODES + VLLM + "R.tensor_model_parallel_size=4 R.enforce_eager=True trainer.device=npu"
    launch += " A.fsdp_config.optimizer_offload=True"
    (file := tmp_path / "run.yaml").write_text(convert(words(launch)).yaml())
    assert load_settings(file) == load(convert(words("")))
    assert "device=npu devices=16 launcher=ray" in file.read_text().splitlines()[-1]


def test_the_pages_example_prints_yaml_and_notes_apart(from_verl):
    example = re.search(r"tailrace from-verl (python3 [^`]*?) > run.yaml", PAGE)[1]
    result = from_verl(*shlex.split(example.replace("\\\n", "")), "actor_rollout_ref.actor.optim.lr=2e-6")
    assert result.exit_code == 0, result.output
    assert load_settings(YAML(typ="safe").load(result.stdout)).train.mini_batches == 4
    assert "  lr: 2.0e-06\n" in result.stdout
    assert "mapped     actor_rollout_ref.rollout.n=8 -> rollout.group_size=8\n" in result.stderr


def test_all_refusals_come_at_once_with_no_yaml(from_verl):
    result = from_verl(*words("algorithm.adv_estimator=grpo R.top_p=2 algorithm.use_pf_ppo=True \x1b[2J data.x=\x07"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert sum(line.startswith("refused") for line in result.stderr.splitlines()) == 5
    assert "\\x1b[2J" in result.stderr
    assert not {"\x1b", "\x07"} & set(result.stderr)


def test_the_page_names_real_settings():
    table = PAGE[PAGE.index("## Settings") : PAGE.index("### Steps")]
    named = re.findall(r"`(\w+\.[\w.]+)`", " ".join(row.split("|")[2] for row in table.splitlines() if "|" in row))
    assert set(named) - set(dict(describe())) == set()
