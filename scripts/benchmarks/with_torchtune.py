"""Times one run of torchtune 0.6.1's own recipe, packed and compiled. Run it in torchtune's environment."""

import itertools
import json
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torchtune
from common import given_job, read_rows, report
from omegaconf import OmegaConf
from torchtune.datasets import PackedDataset

job = given_job()
is_lora, rows = job["method"] == "lora", read_rows(job["tokens"])
# A pack contains only whole rows. This length needs little padding, and keeps the CPU's dense attention small.
length = max(1024, -(-2 * max(len(row["input_ids"]) for row in rows) // 64) * 64)
examples = [
    {
        "tokens": row["input_ids"],
        "labels": [t if trained else -100 for t, trained in zip(row["input_ids"], row["trained"], strict=True)],
    }
    for row in rows
]
packs = PackedDataset(examples, max_seq_len=length)
packs_per_step = max(1, round(len(packs) * job["batch"] / len(rows)))
times, norms = [], []


def tokenizer():
    return SimpleNamespace(pad_id=0, max_seq_len=length)


def dataset(tokenizer, packed):
    return packs


class Clock:
    def log_config(self, config): ...

    def close(self): ...

    def log_dict(self, payload, step):
        times.append(time.perf_counter())
        norms.append(float(payload["grad_norm"]))


sizes = json.loads(Path(job["folder"], "config.json").read_text())
model = {
    "_component_": f"torchtune.models.llama3_2.{'lora_' if is_lora else ''}llama3_2",
    "vocab_size": sizes["vocab_size"], "num_layers": sizes["num_hidden_layers"], "embed_dim": sizes["hidden_size"],
    "num_heads": sizes["num_attention_heads"], "num_kv_heads": sizes["num_key_value_heads"], "max_seq_len": length,
    "intermediate_dim": sizes["intermediate_size"], "rope_base": sizes["rope_theta"], "scale_factor": 1,
}  # fmt: skip
adapted = {
    "lora_attn_modules": ["q_proj", "k_proj", "v_proj", "output_proj"],
    "apply_lora_to_mlp": True,
    "lora_rank": 16,
    "lora_alpha": 32,
}
config = {
    "model": model | (adapted if is_lora else {}),
    "tokenizer": {"_component_": "__main__.tokenizer"},
    "dataset": {"_component_": "__main__.dataset", "packed": True},
    "metric_logger": {"_component_": "__main__.Clock"},
    "checkpointer": {
        "_component_": "torchtune.training.FullModelHFCheckpointer", "checkpoint_dir": job["folder"],
        "checkpoint_files": ["model.safetensors"], "output_dir": job["output"], "model_type": "LLAMA3_2",
    },
    "optimizer": {"_component_": "torch.optim.AdamW", "lr": 2e-5, "fused": True},
    "lr_scheduler": {"_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
                     "num_warmup_steps": 0},
    "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
    "device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": job["dtype"], "compile": True, "seed": 0,
    "batch_size": 1, "gradient_accumulation_steps": packs_per_step, "clip_grad_norm": 1.0, "shuffle": False,
    "epochs": 1, "max_steps_per_epoch": None, "output_dir": job["output"], "resume_from_checkpoint": False,
    "optimizer_in_bwd": False, "enable_activation_checkpointing": False,
}  # fmt: skip
name = "lora_finetune_single_device" if is_lora else "full_finetune_single_device"
defined = runpy.run_path(str(Path(torchtune.__file__).parents[1] / "recipes" / f"{name}.py"))
recipe = defined[f"{'LoRA' if is_lora else 'Full'}FinetuneRecipeSingleDevice"](OmegaConf.create(config))
recipe.setup(OmegaConf.create(config))
recipe.save_checkpoint = lambda epoch: None
times.append(time.perf_counter())
recipe.train()
report(
    seconds=[end - start for start, end in itertools.pairwise(times)],
    samples=[packs_per_step * len(rows) / len(packs)] * len(norms),
    grad_norms=norms,
    note=f"{packs_per_step} packs of {length} per step, compiled",
)
