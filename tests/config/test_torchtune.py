"""torchtune's own configs and recipes. TORCHTUNE_PYTHON is the Python of an environment that has torchtune 0.6.1."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

from tests.support import real, tiny
from tests.support.running import column, metrics, their_model, tune
from torchtune_neuron import UserError
from torchtune_neuron.cli import main
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.config.loading import built_in_schema
from torchtune_neuron.config.typed import unstructure

PYTHON = os.environ.get("TORCHTUNE_PYTHON")
with_torchtune = pytest.mark.skipif(not PYTHON, reason="TORCHTUNE_PYTHON is not set")
THEIRS = """
output_dir: /out
model:
  _component_: torchtune.models.llama3_2.qlora_llama3_2_1b
  lora_attn_modules: [q_proj, output_proj]
  lora_rank: 4
tokenizer: {_component_: torchtune.models.llama3.llama3_tokenizer, path: /m/original/tokenizer.model, max_seq_len: 64}
checkpointer: {_component_: torchtune.training.FullModelHFCheckpointer, checkpoint_dir: /m, output_dir: "${output_dir}"}
dataset: {_component_: torchtune.datasets.alpaca_cleaned_dataset, packed: False}
optimizer: {_component_: torch.optim.AdamW, lr: 2e-5, fused: True}
batch_size: 2
gradient_accumulation_steps: 8
seed: null
profiler: {_component_: torchtune.training.setup_torch_profiler, enabled: False}
"""


def shipped():
    root = next(Path(PYTHON).parents[1].glob("lib/*/site-packages/recipes/configs"))
    return {
        f"{file.parent.name}/{file.stem}": file
        for file in sorted(root.glob("*/*.yaml"))
        if re.match("(code_)?llama|mistral|gemma|qwen", file.parent.name)
    }


def loaded(file, *overrides):
    return load_config(built_in_schema(str(file), overrides), str(file), overrides)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "theirs.yaml").write_text(THEIRS)
    return tmp_path / "theirs.yaml"


@with_torchtune
def test_every_shipped_config_validates_by_file_and_by_name_or_is_refused_by_feature():
    features = {
        "qat": "QAT",
        "ppo": "PPO",
        "vision": "vision|tune (eval|generate)",
        "evaluation": "tune eval",
        "generation": "tune generate",
    }
    valid = 0
    for name, file in shipped().items():
        if feature := next((words for word, words in features.items() if word in name), None):
            for given in (file, name):
                with pytest.raises(UserError, match=f"does not support .*({feature})"):
                    loaded(given)
            continue
        by_file, by_name = loaded(file), loaded(name)
        assert type(by_file) is type(by_name), name
        assert bool(by_file.lora) == bool(by_name.lora) == ("ora" in name), name
        assert not by_file.lora or (by_file.lora.dora, by_file.lora.quantize_base) == (
            by_name.lora.dora,
            by_name.lora.quantize_base,
        )
        valid += 1
    assert valid == 111


@with_torchtune
@pytest.mark.parametrize("method", ["full", "lora"])
def test_our_losses_follow_torchtunes_own(tmp_path, method):
    """Both run the shipped config for Llama 3.2 1B, with the same overrides."""
    sizes = {"vocab_size": 128_256, "rope_theta": 500_000.0, "rms_norm_eps": 1e-5, "max_position_embeddings": 1024}
    scaling = {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    base = tmp_path / "base"
    tiny.hf_model("llama3", **sizes, rope_scaling=scaling).save_pretrained(base)
    (base / "original").mkdir()
    shutil.copyfile(real.LLAMA3, base / "original/tokenizer.model")
    rows = [
        {"instruction": row["prompt"], "input": "dog" * (n % 2), "output": row["chosen"]}
        for n, row in enumerate(tiny.pair_rows(18))
    ]
    overrides = [
        f"model=torchtune.models.llama3_2.{'lora_llama3_2' if method == 'lora' else 'llama3_2'}",
        "model.vocab_size=128256",
        "model.num_layers=2",
        "model.num_heads=4",
        "model.num_kv_heads=2",
        "model.embed_dim=32",
        "model.intermediate_dim=48",
        "model.max_seq_len=1024",
        f"tokenizer.path={base}/original/tokenizer.model",
        f"checkpointer.checkpoint_dir={base}",
        "dataset.source=json",
        f"dataset.data_files={tiny.write_rows(tmp_path / 'rows.json', rows)}",
        "device=cpu",
        "dtype=fp32",
        "shuffle=False",
        "batch_size=2",
        "gradient_accumulation_steps=2",
        "optimizer=torch.optim.AdamW",
        "optimizer.lr=1e-2",
        "optimizer_in_bwd=False",
        *(["lr_scheduler.num_warmup_steps=2"] if method == "lora" else []),
    ]
    arguments = [
        "run",
        f"{method}_finetune_single_device",
        "--config",
        str(shipped()[f"llama3_2/1B_{method}_single_device"]),
        *overrides,
    ]
    done = subprocess.run(
        [Path(PYTHON).with_name("tune"), *arguments, f"output_dir={tmp_path}/theirs"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    log = next((tmp_path / "theirs/logs").glob("*.txt")).read_text()
    expected = [float(loss) for loss in re.findall(r"loss:(\S+)", log)]
    main([*arguments, f"output_dir={tmp_path}/ours"])
    found = column(metrics(tmp_path / "ours"))
    assert len(found) == len(expected) == 4
    # LoRA's first update has a learning rate of zero. From the second on, the adapters' random starts matter.
    count = 4 if method == "full" else 2
    assert found[:count] == pytest.approx(expected[:count], rel=2e-5)
    if method == "full":
        their_model(tmp_path / "ours/epoch_0")
    assert (tmp_path / "ours/epoch_0/adapter_model.safetensors").is_file() == (method == "lora")


def test_translation_keeps_the_meaning_of_each_key(file, monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "4")
    config = loaded(file)
    assert (config.model, config.tokenizer, config.chat_template, config.max_seq_len) == ("/m", None, "llama3", 64)
    assert (config.global_batch_size, config.lr_scheduler.name, config.clip_grad_norm) == (64, "constant", None)
    assert (config.optimizer.lr, config.optimizer.weight_decay) == (2e-5, 0.01)
    assert (config.lora.rank, config.lora.alpha, config.lora.targets, config.lora.quantize_base) == (
        4,
        16,
        ["q_proj", "o_proj"],
        True,
    )
    assert (config.dataset.source, config.dataset.train_on, config.dataset.prompt_style) == (
        "yahma/alpaca-cleaned",
        "all",
        "alpaca",
    )
    assert "Translated torchtune's config" in caplog.text
    assert "not needed here, and are ignored: profiler, optimizer.fused" in caplog.text
    assert loaded(file, "dataset.packed=True", "tensor_parallel_dim=2").global_batch_tokens == 2 * 8 * 2 * 64


def test_their_overrides_apply_before_translation_and_ours_after(file):
    config = loaded(
        file,
        "lora.rank=2",
        "model.lora_rank=32",
        "model.lora_alpha=3",
        "batch_size=1",
        "~optimizer.fused",
        "optimizer=torch.optim.SGD",
        "dataset=rows.jsonl",
    )
    assert (config.lora.rank, config.lora.alpha, config.global_batch_size, config.dataset.source) == (
        2,
        3,
        8,
        "rows.jsonl",
    )
    assert unstructure(config.optimizer) == {"_component_": "torch.optim.SGD", "lr": 2e-5}
    by_name = loaded(
        "gemma/2B_qlora_single_device",
        "batch_size=4",
        "model.lora_rank=2",
        "checkpointer.checkpoint_dir=/m",
        "dataset.train_on_input=True",
        "epochs=2",
    )
    assert (
        by_name.model,
        by_name.global_batch_size,
        by_name.lora.rank,
        by_name.lora.quantize_base,
        by_name.epochs,
    ) == ("/m", 4, 2, True, 2)
    assert (by_name.dataset.source, by_name.dataset.train_on) == ("yahma/alpaca-cleaned", "all")
    assert loaded("gemma/2B_full") == load_config(DistributedConfig, "gemma_2b")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch_sise=2", "Unknown key 'batch_sise'"),
        ("model.lora_rnak=2", "Did you mean 'lora_rank'"),
        ("model=torchtune.models.phi3.phi3_mini", "does not support the model"),
        ("dataset.filter_fn=f", "filter_fn"),
        ("enable_fp8_training=True", "fp8"),
    ],
)
def test_nothing_is_silently_ignored(file, override, message):
    with pytest.raises(UserError, match=message):
        loaded(file, override)


def test_migrate_prints_a_native_config_for_the_same_job(file, tmp_path, capsys):
    main(["migrate", str(file)])
    (tmp_path / "ours.yaml").write_text(text := capsys.readouterr().out)
    assert "torchtune." not in text
    assert loaded(tmp_path / "ours.yaml") == loaded(file)


class OwnDataset(torch.utils.data.Dataset):
    def __init__(self, tokenizer, is_shifted):
        self.tokens, self.is_shifted = tokenizer.encode("cat dog bird runs", add_bos=True, add_eos=True), is_shifted

    def __len__(self):
        return 16

    def __getitem__(self, index):
        labels = [-100] * (len(self.tokens) - 2) + self.tokens[-2:]
        return {"tokens": self.tokens, "labels": torch.tensor([*labels[1:], -100] if self.is_shifted else labels)}


@pytest.mark.parametrize("is_shifted", [False, True], ids=["0.6", "0.7"])
def test_a_users_own_dataset_gives_its_tokens_and_labels(file, model_of, capsys, is_shifted):
    values = yaml.safe_load(THEIRS) | {
        "dataset": {"_component_": "tests.config.test_torchtune.OwnDataset", "is_shifted": is_shifted}
    }
    file.write_text(yaml.safe_dump(values).replace("/m", str(model_of())).replace(f"{model_of()}odels", "/models"))
    main(["data", "--json", "--config", str(file)])
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(records) == 16
    assert (records[0]["input_ids"][0], records[0]["input_ids"][-1], records[0]["trained"][-3:]) == (0, 1, [0, 1, 1])


def test_an_installed_torchtune_gets_a_warning(tmp_path):
    (tmp_path / "torchtune.py").touch()
    assert "torchtune is also installed" in tune("ls", PYTHONPATH=str(tmp_path)).stderr
