format_version: 1
model: ../format_1/model
device: cpu
dtype: fp32
global_batch_size: 4
optimizer:
  lr: 0.01
  eps: 0.0001
dataset_val: 0.15
save_every_n_steps: 2
dataset: ../format_1/pairs.jsonl
lora:
  rank: 2
grpo:
  rewards:
  - regex:e
  group_size: 3
  max_new_tokens: 4
output_dir: outputs/grpo
