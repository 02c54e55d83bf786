format_version: 1
model: ../format_1/model
device: cpu
dtype: fp32
global_batch_size: 4
optimizer:
  eps: 0.0001
  lr: 0.01
dataset_val: 0.15
dataset: ../format_1/chats.jsonl
lora:
  rank: 2
  merge: false
max_steps: 2
val_answers: 0
output_dir: sweep/optimizer.lr-1e-2
resume_from_checkpoint: true
