"""Hardware profiles. To accept a change to one, run these tests with UPDATE_GOLDEN=1 and review the diff."""

import os
from pathlib import Path

import pytest

from tests.support.ready import ready_architectures
from tests.support.running import assert_same_run, column, train
from torchtune_neuron import UserError
from torchtune_neuron.config import Config, DistributedConfig, load_config
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.config.typed import unstructure
from torchtune_neuron.modules import GatedMLP, Renamed
from torchtune_neuron.parallel.mesh import mesh_shapes
from torchtune_neuron.utils.catalog import PROFILES

GOLDEN = Path(__file__).parent / "golden"


def flat(values, prefix=""):
    return {
        k: v
        for key, value in values.items()
        for k, v in (flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}).items()
    }


@pytest.mark.parametrize("profile", PROFILES.built_in())
def test_each_model_resolves_as_the_golden_file_says(profile):
    names_by_result = {}
    for name, architecture in ready_architectures().items():
        asked = load_config(DistributedConfig, name, [f"hardware={profile}"])
        config = with_profiles(asked, architecture.parameters)
        before, after = flat(unstructure(asked)), flat(unstructure(config))
        layout = mesh_shapes(config, [architecture], config.hardware.devices or 1)[0]
        result = "".join(f"  {key}: {value}\n" for key, value in after.items() if before.get(key) != value)
        names_by_result.setdefault(f"{result}  layout: {layout}\n", []).append(name)
    text = "".join(f"{' '.join(names)}\n{result}" for result, names in names_by_result.items())
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / f"{profile}.txt").write_text(text)
    assert text == (GOLDEN / f"{profile}.txt").read_text()


def test_profiles_combine_and_the_users_keys_override_them(tmp_path):
    (tmp_path / "mine.yaml").write_text("set: {hardware.memory_gib: 10, seed: 5, optimizer.lr: 0.5}")
    overrides = [
        "model=m",
        "dataset=d",
        f"hardware=[trn2.48xlarge,{tmp_path}/mine.yaml]",
        "seed=0",
        "parallel.fuse=false",
    ]
    config = with_profiles(load_config(DistributedConfig, None, overrides), 8 * 10**9)
    assert (config.device, config.hardware.memory_gib, config.parallel.preferred_tensor, config.optimizer.lr) == (
        "neuron",
        10,
        4,
        0.5,
    )
    assert (config.seed, config.parallel.fuse) == (0, False)
    assert with_profiles(load_config(Config, None, overrides[:3])).device == "neuron"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("set: {parallel.fuze: true}", "Did you mean 'fuse'"),
        ("extends: p.yaml", "extends itself"),
        ("sets: {}", "Did you mean 'set'"),
    ],
)
def test_a_mistake_in_a_profile_is_named(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        with_profiles(load_config(DistributedConfig, None, ["model=m", "dataset=d", f"hardware={tmp_path}/p.yaml"]))


class Doubled(GatedMLP):
    def forward(self, x):
        return 2 * super().forward(x)


class OwnDownProjection(GatedMLP):
    """Keeps the weight under a different name, and declares how it is stored."""

    def after_swap(self):
        self.matrix = self.down_proj.weight
        del self.down_proj

    def weight_specs(self):
        return {"matrix": Renamed(".down_proj.weight")}

    def forward(self, x):
        return (self.activation(self.gate_proj(x)) * self.up_proj(x)) @ self.matrix.T


def test_a_profile_can_swap_a_modules_class(model_of, chats, tmp_path):
    job = {"model": model_of(), "dataset": chats}
    for name in ("Doubled", "OwnDownProjection"):
        (tmp_path / f"{name}.yaml").write_text(f"set:\n  modules.layers.*.mlp: tests.config.test_hardware.{name}")
        train(tmp_path / name, **job, hardware=tmp_path / f"{name}.yaml")
    plain = train(tmp_path / "plain", **job)
    assert_same_run(tmp_path / "OwnDownProjection", tmp_path / "plain")
    assert column(
        train(tmp_path / "by key", **job, modules={"layers.*.mlp": "tests.config.test_hardware.Doubled"})
    ) != column(plain)
    assert_same_run(tmp_path / "Doubled", tmp_path / "by key", 0)
