# For sft on 4 nodes of 8 H100s. Checked with `tune plan`, but not run on that hardware.
model: meta-llama/Llama-3.3-70B-Instruct
dataset: yahma/alpaca-cleaned
max_seq_len: 4096
global_batch_tokens: 524288
hardware:
  profile: h100
  devices: 8
  nodes: 4
parallel:
  pipeline: 4  # a stage on each node, so that only activations cross the network
  shard: 8
