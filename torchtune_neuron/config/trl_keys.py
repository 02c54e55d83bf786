"""Advice for users who give an argument of TRL's trainers, or of PEFT's `LoraConfig`, as a config key.

An argument is listed only if its key here cannot be guessed from the spelling.
"""

_RENAMED = {
    "model_name_or_path": "model",
    "dataset_name": "dataset",
    "train_dataset": "dataset",
    "eval_dataset": "dataset_val",
    "learning_rate": "optimizer.lr",
    "num_train_epochs": "epochs",
    "max_grad_norm": "clip_grad_norm",
    "save_steps": "save_every_n_steps",
    "save_total_limit": "keep_last_n",
    "eval_steps": "run_val_every_n_steps",
    "report_to": "metric_logger",
    "torch_compile": "compile",
    "use_peft": "lora",
    "peft_config": "lora",
    "lora_r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "load_in_4bit": "lora.quantize_base",
}
TRAINER_ARGUMENTS = {name: f"Did you mean '{key}'?" for name, key in _RENAMED.items()} | {
    "per_device_train_batch_size": "Set 'global_batch_size', which counts the samples of one step on all devices.",
    "gradient_accumulation_steps": "Accumulation is derived from 'global_batch_size' and 'tokens_per_pass'.",
    "bf16": "Set dtype=mixed to compute in bf16 with fp32 weights, or dtype=bf16 to store the weights in bf16 too.",
    "fp16": "Set dtype=fp16.",
    "assistant_only_loss": "Only the assistant's turns are trained, unless you set dataset.train_on=all.",
}
PEFT_ARGUMENTS = {"r": "Did you mean 'rank'?"}
