# For sft on 8 nodes of 8 H100s. Checked with `tune plan`, but not run on that hardware.
model: Qwen/Qwen3.5-122B-A10B
dataset: yahma/alpaca-cleaned
max_seq_len: 4096
global_batch_tokens: 1048576
hardware:
  profile: h100
  devices: 8
  nodes: 8
parallel:
  pipeline: 2
  expert: 8  # tokens travel to their experts within a node
