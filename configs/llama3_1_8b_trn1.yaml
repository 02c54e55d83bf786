# tune run full_finetune_xla --config llama3_1_8b_trn1
# This has not run on Trainium.
model: meta-llama/Llama-3.1-8B-Instruct
dataset: yahma/alpaca-cleaned
max_seq_len: 2048
hardware: trn1.32xlarge
parallel:
  tensor: 8
