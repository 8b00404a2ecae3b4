# Distil SmolLM2-360M-Instruct into SmolLM2-135M-Instruct on the student's own responses to GSM8K's questions (OpenAI,
# MIT licence), on a laptop. val/kl is the divergence on held-out questions.
#
#     tailrace train recipes/distill.yaml
run_dir: runs/distill
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
reward:
  function: none
data:
  train: hf://openai/gsm8k/main/train
  val: hf://openai/gsm8k/main/test
  prompt_key: [prompt, question]  # verl's column, or the hub's
  max_prompt_tokens: 256
  max_val_prompts: 64
rollout:
  group_size: 2
  max_response_tokens: 48
eval:
  temperature: 1.0  # the divergence is a mean over the student's own samples
train:
  steps: 30
  groups_per_step: 6
  lr: 1.0e-4
  lr_schedule: linear
  warmup_steps: 2
  betas: [0.9, 0.99]
  eval_every: 0
