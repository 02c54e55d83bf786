"""The default learning rate and batch size, and plans that need no files."""

import json
import shutil
from dataclasses import replace

import pytest
import yaml
from safetensors.torch import load_file, save_file

from tests.support.ready import ready_architectures
from tests.support.running import assert_same_run, column, train
from torchtune_neuron.cli import main
from torchtune_neuron.config import Config, DPOConfig
from torchtune_neuron.job.defaults import default_batch_size, default_lr
from torchtune_neuron.modules.lora import LoRASpec
from torchtune_neuron.utils.catalog import CONFIGS
from torchtune_neuron.utils.errors import HubError

ADAPTER = LoRASpec(rank=16, alpha=32, targets=())


def learning_rates(model, schema=Config, adapter=ADAPTER):
    method = schema(model="m", dataset=["d"]).training_method()
    return default_lr(method, "full", model, None), default_lr(method, "lora", model, adapter)


def test_large_models_get_the_usual_learning_rates_and_small_models_higher_ones():
    models = ready_architectures()
    assert learning_rates(models["llama3_1_8b"]) == learning_rates(models["qwen3_30b_a3b"]) == (2e-5, 2e-4)
    assert learning_rates(models["llama3_1_405b"]) == (2e-5, 2e-4)
    small = replace(models["qwen2_0_5b"], hidden_size=576)
    assert learning_rates(small) == (3e-4, 2e-3)
    assert learning_rates(small, adapter=replace(ADAPTER, alpha=128))[1] == 5e-4
    assert learning_rates(small, DPOConfig) == (1e-6, 1e-5)


@pytest.mark.parametrize(
    ("size", "settings", "expected"),
    [
        (0.04, {}, 4.7e-5),
        (0.04, {"lora": True}, 4.7e-4),
        (0.015, {"lora": True}, 2e-4),  # Granite 3.1
        (0.185, {}, 3e-4),  # SmolLM2-135M
        (0.015, {}, 2e-5),
        (0.5, {}, 3e-4),
        (0.02, {"optimizer.lr": 1e-3}, 1e-3),
    ],
)
def test_small_weights_lower_the_default_learning_rate(size, settings, expected, model_of, chats, tmp_path):
    file = shutil.copytree(model_of(), tmp_path / "model") / "model.safetensors"
    weights = {name: each.sign() * size if "proj" in name else each for name, each in load_file(file).items()}
    save_file(weights, file)
    job = {"model": file.parent, "dataset": chats, "max_steps": 2, "optimizer.lr": ...} | settings
    assert max(column(train(tmp_path / "run", **job), "lr")) == expected
    assert yaml.safe_load((tmp_path / "run/resolved.yaml").read_text())["optimizer"]["lr"] == expected


def test_the_batch_grows_with_the_data():
    rows = (3, 1599, 1600, 3200, 6400, 10**9)
    assert [default_batch_size(each, with_lora=False) for each in rows] == [8, 8, 16, 32, 64, 64]
    assert [default_batch_size(each, with_lora=True) for each in rows] == [8, 8, 8, 16, 32, 64]


def test_a_run_resumes_with_the_defaults_that_it_recorded(model_of, chats, tmp_path, caplog):
    job = {"model": model_of(), "dataset": chats, "epochs": 3, "save_every_n_steps": 2}
    unset = {"global_batch_size": ..., "optimizer.lr": ...}
    train(tmp_path / "old", **job, global_batch_size=32, optimizer__lr=2e-5)
    train(tmp_path / "resumed", **job, **unset, resume_from_checkpoint=tmp_path / "old/step_2")
    assert_same_run(tmp_path / "resumed", tmp_path / "old", 0)
    assert "will not repeat" not in caplog.text
    new = train(tmp_path / "new", **job, **unset)
    assert (max(column(new, "lr")), new[0]["samples"]) == (2.4e-4, 8)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[] if name.startswith(("llama3_2", "qwen2_5_0", "gpt_oss_20b")) else [pytest.mark.long]
        )
        for name in CONFIGS.built_in()
    ],
)
def test_a_ready_config_is_planned_offline(name, monkeypatch, capsys):
    def unreachable(*arguments, **options):
        raise HubError("The Hub cannot be reached.")

    monkeypatch.setattr("torchtune_neuron.utils.hub._fetch", unreachable)
    has_hardware = "hardware" in CONFIGS.find(name).read_text()
    hardware = [] if has_hardware else ["hardware=h100", "hardware.devices=256"]
    main(["plan", "--config", name, "--json", *hardware])
    printed = capsys.readouterr()
    plan = json.loads(printed.out)
    assert "sizes alone" in printed.err
    assert 0 < plan["peak_memory"] <= plan["memory_available"]
    if name in ready_architectures():
        assert plan["trained_parameters"] == ready_architectures()[name].parameters
