# For sft on 8 H100s. Checked with `tune plan`, but not run on that hardware.
model: meta-llama/Llama-3.1-8B-Instruct
dataset: emozilla/pg19  # whole books
max_seq_len: 131072
global_batch_size: 8
hardware:
  profile: h100
  devices: 8
parallel:
  context: 8
