"""Advice for users who give a key of TRL, axolotl or PEFT's `LoraConfig` as a config key.

A key is listed only if ours cannot be guessed from its spelling.
"""

_THEIR_NAMES = {
    "model": ("model_name_or_path", "base_model"),
    "model_revision": ("revision_of_model",),
    "tokenizer": ("tokenizer_config", "processing_class"),
    "added_tokens": ("tokens", "special_tokens"),
    "chat_template": ("chat_template_path", "chat_template_jinja"),
    "dataset": ("dataset_name", "train_dataset", "datasets"),
    "dataset.name": ("dataset_config",),
    "dataset.split": ("dataset_train_split",),
    "dataset.columns": ("dataset_text_field",),
    "dataset.format": ("formatting_func",),
    "dataset.streaming": ("dataset_streaming",),
    "dataset_val": ("eval_dataset", "val_set_size", "test_datasets"),
    "max_seq_len": ("max_length", "max_seq_length", "sequence_len"),
    "epochs": ("num_train_epochs", "num_epochs"),
    "shuffle": ("shuffle_dataset", "shuffle_merged_datasets"),
    "drop_last": ("dataloader_drop_last",),
    "optimizer": ("optim",),
    "optimizer.lr": ("learning_rate",),
    "optimizer.betas": ("adam_beta1", "adam_beta2"),
    "optimizer.eps": ("adam_epsilon",),
    "lr_scheduler": ("lr_scheduler_type",),
    "lr_scheduler.min_lr_ratio": ("cosine_min_lr_ratio",),
    "clip_grad_norm": ("max_grad_norm",),
    "lora": ("use_peft", "peft_config", "adapter"),
    "lora.rank": ("lora_r",),
    "lora.alpha": ("lora_alpha",),
    "lora.dropout": ("lora_dropout",),
    "lora.targets": ("lora_target_modules", "target_modules"),
    "lora.dora": ("use_dora", "peft_use_dora"),
    "lora.init_from": ("lora_model_dir",),
    "lora.quantize_base": ("load_in_4bit", "load_in_8bit", "quantization_config"),
    "freeze": ("unfrozen_parameters",),
    "dtype": ("torch_dtype",),
    "compile": ("torch_compile",),
    "activation_checkpointing": ("gradient_checkpointing",),
    "save_every_n_steps": ("save_steps",),
    "save_every_n_epochs": ("save_strategy", "saves_per_epoch"),
    "keep_last_n": ("save_total_limit",),
    "resume_from_checkpoint": ("auto_resume_from_checkpoints",),
    "run_val_every_n_steps": ("eval_steps", "eval_strategy", "evals_per_epoch"),
    "log_every_n_steps": ("logging_steps",),
    "metric_logger": ("report_to", "use_wandb", "use_tensorboard", "use_mlflow"),
    "metric_logger.project": ("wandb_project",),
    "metric_logger.run_name": ("wandb_name",),
}
_ADVICE = {
    "Set 'global_batch_size', which counts the samples of one step on all devices.": (
        "per_device_train_batch_size", "micro_batch_size",
    ),
    "Accumulation is derived from 'global_batch_size' and 'tokens_per_pass'.": ("gradient_accumulation_steps",),
    "Set dtype=mixed to compute in bf16 with fp32 weights, or dtype=bf16 to store the weights in bf16 too.": ("bf16",),
    "Set dtype=fp16.": ("fp16",),
    "Only the assistant's turns are trained, unless you set dataset.train_on=all.": (
        "assistant_only_loss", "completion_only_loss", "train_on_inputs",
    ),
    "Samples are always packed, and cannot see each other. Remove it.": (
        "sample_packing", "eval_sample_packing", "pad_to_sequence_len", "padding_free", "group_by_length",
    ),
    "The kernels are chosen for the device. Remove it.": (
        "flash_attention", "attn_implementation", "use_liger_kernel", "tf32",
    ),
    "Every linear layer is adapted, unless you set 'lora.targets'.": ("lora_target_linear",),
    "A job is sharded over all devices by itself. To choose how, see 'parallel'.": ("deepspeed", "fsdp", "fsdp_config"),
    "Tokenized data is cached by itself. Remove it.": ("dataset_prepared_path",),
    "After training, run `tune upload`.": ("push_to_hub", "hub_model_id"),
    "Name the recipe instead, as in `tune run dpo`.": ("rl",),
}  # fmt: skip
TRAINER_ARGUMENTS = {
    **{name: f"Did you mean '{key}'?" for key, names in _THEIR_NAMES.items() for name in names},
    **{name: advice for advice, names in _ADVICE.items() for name in names},
}
PEFT_ARGUMENTS = {
    "r": "Did you mean 'rank'?",
    "target_modules": "Did you mean 'targets'?",
    "use_dora": "Did you mean 'dora'?",
}
