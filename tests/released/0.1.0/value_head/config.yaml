run_dir: value_head
seed: 0
device: cpu
devices:
launcher: local
placement_timeout_s: 300.0
max_staleness: 1
stall_timeout_s: 1800.0
silence_s: 60.0
max_restarts: 3
model:
  path: source
  dtype: float32
lora:
  rank: 0
  alpha: 32.0
  targets: []
data:
  train:
  - train.jsonl
  val: []
  prompt_key:
  - prompt
  answer_key: answer
  max_prompt_tokens: 1024
  max_val_prompts:
  shuffle: true
  system_prompt:
  template_options: {}
reward:
  function: reward.py:score
  kwargs: {}
  timeout_s: 600.0
  workers: 4
rollout:
  workers: 1
  engine: builtin
  tensor_parallel: 1
  vllm: {}
  group_size: 4
  max_response_tokens: 6
  temperature: 1.0
  top_k:
  top_p: 1.0
  max_running: 128
  kv_tokens:
  prefill_tokens: 1024
tools:
  functions: []
  environment:
  max_turns: 8
  timeout_s: 30.0
  max_concurrent: 64
  max_output_tokens: 512
eval:
  group_size: 1
  temperature: 0.0
  top_k:
  top_p: 1.0
algorithm:
  name: ppo
  advantage: gae
  loss: ppo
  aggregation: token-mean
  clip_low: 0.2
  clip_high: 0.2
  clip_dual: 3.0
  correction: token
  correction_cap: 2.0
  filter_groups: false
  overlong_penalty: 0.0
  overlong_buffer:
  kl_coef: 0.0
  kl_estimator: k3
  kl_reward_coef: 0.0
  entropy_coef: 0.0
  gamma: 1.0
  gae_lambda: 1.0
  value_coef: 0.5
  value_clip: 0.5
  value_lr_factor: 10.0
train:
  workers: 1
  shards: 1
  steps: 6
  epochs:
  groups_per_step: 2
  mini_batches: 1
  passes: 1
  lr: 0.01
  lr_schedule: constant
  min_lr_ratio: 0.0
  warmup_steps: 0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: 1536
  activation_checkpointing: false
  publish_every: 1
  slow_groups: wait
  checkpoint_every: 3
  keep_checkpoints: 3
  eval_every: 50
  log_groups: 1
distill:
  teacher:
  workers: 1
  loss: reverse_kl
  top_k: 32
  jsd_beta: 0.5
  max_loss:
  coef: 1.0
  task_coef: 1.0
  response_key:
log:
  tensorboard: false
  wandb:
  prometheus_port:
  prometheus_host: 127.0.0.1
