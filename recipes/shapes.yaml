# Which colour is in which corner, on a laptop CPU. shapes.py draws the pictures and supplies the reward.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  max_prompt_tokens: 128
  processor_options:
    do_image_splitting: false  # one tile of 64 tokens, where the default makes 17
rollout:
  group_size: 24
  max_response_tokens: 12
  temperature: 1.5  # or the model is soon sure of its mistakes, and its groups have no signal
train:
  steps: 60
  groups_per_step: 8
  lr: 1.0e-5
  lr_schedule: linear
  warmup_steps: 3
  betas: [0.9, 0.99]
  checkpoint_every: 0
  eval_every: 0
