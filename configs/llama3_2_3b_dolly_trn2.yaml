# tune run sft --config llama3_2_3b_dolly_trn2
# This has not run on Trainium. Each tensor-parallel group of 8 spans two chips; AWS's own recipes use groups of 4.
model: meta-llama/Llama-3.2-3B-Instruct
dataset: databricks/databricks-dolly-15k
max_seq_len: 2048
global_batch_tokens: 131072  # 64 x 2,048
epochs: 3
optimizer:
  lr: 5e-4
lr_scheduler:
  name: cosine
  warmup_ratio: 0.3
hardware:
  profile: trn2.48xlarge
  devices: 32
parallel:
  shard: 4
  tensor: 8
