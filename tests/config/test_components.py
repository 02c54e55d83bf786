"""A config may name only code that fits the key, and a command that only reads a config runs none of that code."""

import os
import sys

import pytest
import yaml
from omegaconf import OmegaConf

from torchtune_neuron import UserError
from torchtune_neuron.cli import main
from torchtune_neuron.config import Config, GRPOConfig, load_config
from torchtune_neuron.config.component import Component, import_announced
from torchtune_neuron.config.torchtune.datasets import users_dataset
from torchtune_neuron.config.typed import structure
from torchtune_neuron.training.rl.rewards import Reward

OWN_CODE = """
import functools, os, pathlib, torch
from os import makedirs
from torch import save
from torchtune_neuron.models.gemma import gemma_2b
from torchtune_neuron.modules import GatedMLP

pathlib.Path(__file__).with_name("imported").touch()
touch = pathlib.Path("made").touch
wrapped = functools.partial(os.makedirs, exist_ok=True)

class Optimizer(torch.optim.SGD): ...
class MLP(GatedMLP): ...
class Logger:
    def log_dict(self, payload, step): ...
    def close(self): ...

def model(**sizes): return gemma_2b(**sizes)
def optimizer(parameters, lr=0.1) -> "Optimizer": ...
def logger() -> Logger: ...
def rows(tok): ...
def reward(completions, scale=1): ...
def tidy(path) -> None: ...
scaled = functools.partial(reward, scale=2)
"""
USERS = "torchtune_neuron.config.torchtune.datasets.users_dataset"
PLACES = {
    "model": lambda path: {"model": {"_component_": path}},
    "optimizer": lambda path: {"optimizer": {"_component_": path}},
    "checkpointer": lambda path: {"model": {"_component_": "own_code.model"}, "checkpointer": {"_component_": path}},
    "metric_logger": lambda path: {"metric_logger": ["tensorboard", {"_component_": path}]},
    "dataset": lambda path: {"dataset": {"_component_": path}},
    "dataset_val": lambda path: {"dataset_val": [{"source": {"_component_": path}}]},
}
LATER = {"modules": "modules", "grpo.rewards": "grpo.rewards", "builder": "dataset.builder"}
NEVER = [
    "os.makedirs", "os:makedirs", "open", "builtins.eval", "pathlib.Path", "subprocess.Popen", "torch.os.makedirs",
    "torch.optim.optimizer.warnings.warn", "torch.save", "torch.load", "torch.hub.load",
    "torchtune_neuron.utils.files.write_text", "torchtune_neuron.models.family.builder",
    "yaml.unsafe_load", "numpy.save",
    "own_code.os.makedirs", "own_code.makedirs", "own_code.save", "own_code.touch", "own_code.wrapped",
    "own_code.__builtins__.get", "pytest.__main__.main", "torch.optim.optimizer.torch.save",
]  # fmt: skip


@pytest.fixture(autouse=True)
def own_code(tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(OWN_CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_code", None)


def written(**values):
    with open("config.yaml", "w") as file:
        yaml.safe_dump({"model": "m", "dataset": "d", **values}, file)
    return "config.yaml"


@pytest.mark.parametrize("key", [*PLACES, *LATER, "a recipe's own"])
def test_no_key_takes_the_standard_library_or_an_arbitrary_function(key):
    for path in NEVER:
        with pytest.raises(UserError, match="cannot use"):
            if key in PLACES:
                load_config(Config, written(**PLACES[key](path)))
            elif key in LATER:
                import_announced(path, LATER[key])
            else:
                structure({"_component_": path}, Component, "critic")


@pytest.mark.parametrize(
    ("key", "path"),
    [
        ("model", "torch.nn.Linear"),
        ("model", "own_code.Logger"),
        ("optimizer", "torch.optim.lr_scheduler.StepLR"),
        ("optimizer", "own_code.tidy"),
        ("metric_logger", "own_code.rows"),
        ("metric_logger", "own_code.Optimizer"),
        ("checkpointer", "own_code.Logger"),
        ("dataset", "own_code.tidy"),
        ("dataset", "own_code.Logger"),
    ],
)
def test_code_of_another_role_is_refused(key, path):
    with pytest.raises(UserError, match=f"{key}.*cannot use '{path}'. It must be"):
        load_config(Config, written(**PLACES[key](path)))


@pytest.mark.parametrize(
    ("key", "path"),
    [
        ("model", "torchtune_neuron.models.gemma.gemma_2b"),
        ("model", "own_code.model"),
        ("optimizer", "torch.optim.SGD"),
        ("optimizer", "own_code.Optimizer"),
        ("optimizer", "own_code:optimizer"),
        ("checkpointer", "torchtune_neuron.training.FullModelHFCheckpointer"),
        ("metric_logger", "own_code.Logger"),
        ("metric_logger", "own_code.logger"),
        ("dataset_val", "own_code.rows"),
    ],
)
def test_code_that_fits_is_accepted_and_outside_code_gets_a_warning(key, path, caplog):
    load_config(Config, written(**PLACES[key](path)))
    assert (f"runs {path}, which is code from outside" in caplog.text) == path.startswith("own_code")


def test_a_recipes_own_key_takes_parts_of_a_model():
    for path in ("torch.nn.MSELoss", "torch.nn.functional.gelu", "own_code.tidy"):
        assert structure({"_component_": path}, Component, "critic").path == path


def test_a_torchtune_datasets_builder_is_checked_before_it_is_called():
    with pytest.raises(UserError, match="standard library"):
        load_config(Config, written(dataset={"_component_": USERS, "builder": "os.makedirs", "arguments": {}}))
    with pytest.raises(UserError, match="standard library"):
        next(users_dataset(None, "own_code.makedirs", {}))


def test_rewards_come_from_the_user_or_take_completions():
    for name in ("own_code:reward", "own_code:scaled", "own_code.py:reward"):
        assert Reward.find(name, "cpu", "fp32").function(completions=[]) is None
    for name in ("os:system", f"{os.__file__}:system", "torch:save"):
        with pytest.raises(UserError, match="cannot use"):
            load_config(GRPOConfig, written(grpo={"rewards": [name]}))
    for name in ("own_code.py:makedirs", "own_code.py:save", f"{os.__file__}:makedirs"):
        with pytest.raises(UserError, match="It must be your own function"):
            Reward.find(name, "cpu", "fp32")


@pytest.mark.parametrize("command", ["validate", "migrate", "cat"])
def test_reading_a_config_imports_no_foreign_code(command, tmp_path, capsys):
    (tmp_path / "profile.yaml").write_text("set: {metric_logger: {_component_: own_code.Logger}}")
    ours = {
        "model": {"_component_": "own_code.model"},
        "optimizer": {"_component_": "own_code.Optimizer"},
        "dataset": [{"_component_": "own_code.rows"}, {"_component_": USERS, "builder": "own_code.rows"}],
        "modules": {"layers.*.mlp": "own_code.MLP"},
        "grpo": {"rewards": ["own_code:reward", "own_code.py:reward"]},
        "hardware": "profile.yaml",
    }
    theirs = {
        "model": {"_component_": "torchtune.models.llama3_2.llama3_2_1b"},
        "checkpointer": {"checkpoint_dir": "/m"},
        "dataset": {"_component_": "own_code.rows"},
        "metric_logger": {"_component_": "own_code.Logger"},
    }
    for values in (ours, theirs):
        main([command, written(**values)])
        assert "own_code" in "".join(capsys.readouterr())
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    "values", [{"modules": {"*": "os.system"}}, PLACES["metric_logger"]("os.makedirs"), PLACES["model"]("absent.model")]
)
def test_validate_refuses_what_the_path_alone_rules_out(values, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["validate", written(**values)])
    assert "cannot use" in capsys.readouterr().err


@pytest.mark.skipif(not OmegaConf.has_resolver("oc.coerce"), reason="OmegaConf has it from 2.4")
@pytest.mark.parametrize("text", ["${oc.coerce:own_code.X,1}", "${oc.${model}:own_code.X,1}"])
def test_a_reference_imports_nothing(text, tmp_path):
    with pytest.raises(UserError, match="would be imported"):
        load_config(Config, written(model="coerce", output_dir=text))
    with pytest.raises(UserError, match="would be imported"):
        load_config(Config, written(model="coerce"), [f"seed={text}"])
    main(["cat", "--sort", written(model="coerce", output_dir=text)])
    assert not (tmp_path / "imported").exists()
    assert load_config(Config, written(seed="${oc.coerce:int,'3'}")).seed == 3
