"""Tests of the Neuron backend that need no Trainium. tests/support/neuron_contract.py defines the contract."""

import json
import os
import tomllib
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement
from torch.utils.checkpoint import checkpoint

from tests.support.neuron_contract import Contract, watched
from tests.support.running import DISTRIBUTED, ROOT, assert_same_run, column, metrics, train, train_on_ranks
from torchtune_neuron.backends import Neuron

JOBS = {
    "tree": ("gemma2", {"packing": "tree"}),
    "none": ("llama3", {"packing": "none"}),
    "bf16": ("mistral", {"dtype": "bf16", "optimizer.state_bits": 8}),
    "mixed": ("gemma3", {"dtype": "mixed", "activation_checkpointing": True}),
    "lora": ("qwen3", {"lora": {"dora": True, "train_tokens": ["<|im_end|>"]}}),
    "qlora": ("llama", {"lora.quantize_base": True}),
    "dpo": ("gemma", {"recipe": "dpo"}),
    "distill": ("llama", {"recipe": "distill"}),
    "flash": ("gemma3", {"packing": "tree", "activation_checkpointing": True}),
}


@pytest.fixture
def settings_of(model_of, chats, pairs):
    def settings(job):
        family, own = JOBS[job]
        special = {"dpo": {"dataset": pairs}, "distill": {"distill": model_of("mistral")}}.get(job, {})
        return {"recipe": DISTRIBUTED, "model": model_of(family), "dataset": chats, "dataset_val": 0.2} | own | special

    return settings


def assert_keeps_the_contract(seen):
    assert seen["breaches"] == []
    first, *later = seen["new calls"]
    assert first
    assert later
    assert not any(later), later
    assert len(seen["attention"]) <= 2


@pytest.mark.parametrize("job", JOBS)
def test_every_step_is_one_static_program_with_the_cpus_result(settings_of, tmp_path, job):
    settings = settings_of(job) | {"global_batch_size": 5}  # the last step is short
    with watched() as seen:
        train(tmp_path / "neuron", **settings, device="neuron", hardware__flash_calls=2 if job == "flash" else None)
    assert job != "flash" or not seen["attention"]
    assert_keeps_the_contract(seen)
    expected = train(tmp_path / "cpu", **settings)
    if "dtype" in settings:
        assert column(metrics(tmp_path / "neuron")) == pytest.approx(column(expected), rel=0.03)
    else:
        assert_same_run(tmp_path / "neuron", tmp_path / "cpu", 3e-4)


def test_the_contract_holds_on_four_ranks(settings_of, tmp_path):
    layouts = {"tree": {}, "none": {"parallel.tensor": 2, "parallel.fuse": True}, "dpo": {"parallel.tensor": 4}}
    jobs = {job: settings_of(job) | layout | {"device": "neuron"} for job, layout in layouts.items()}
    train_on_ranks(tmp_path, 4, jobs, "neuron_contract")
    for job in jobs:
        for rank in range(4):
            assert_keeps_the_contract(json.loads((tmp_path / f"{job} {rank}.json").read_text()))
        train(tmp_path / f"cpu {job}", **settings_of(job))
        assert_same_run(tmp_path / job, tmp_path / f"cpu {job}", 3e-4)


def test_the_contract_detects_violations():
    with Contract() as contract:
        values = torch.ones(3)
        values[values > 0].double().sum().item()
    assert {"aten.index.Tensor", "aten._to_copy.default", "aten._local_scalar_dense.default"} <= contract.breaches


@pytest.mark.parametrize(
    ("job", "packing", "claim"), [("none", "none", "can"), ("tree", "tree", "cannot"), ("bf16", "none", "cannot")]
)
def test_the_flash_kernel_is_claimed_only_where_its_conditions_hold(settings_of, tmp_path, caplog, job, packing, claim):
    with watched() as seen:
        train(tmp_path, **settings_of(job) | {"packing": packing}, device="neuron", max_steps=1)
    assert f"its attention {claim} use" in caplog.text
    reaches = [
        not call["masked"] and call["k"] == call["v"] and length % 512 == 0 and width <= 128 and rows * heads <= 512
        for call in seen["attention"]
        for rows, heads, length, width in [call["q"]]
    ]
    assert (reaches == [True]) == (claim == "can")


def test_a_step_that_is_mostly_padding_gets_a_better_batch_size(settings_of, tmp_path, caplog):
    with watched():
        train(tmp_path, **settings_of("tree"), device="neuron", global_batch_size=1, max_steps=3)
    assert "mostly padding. global_batch_size=" in caplog.text


def test_the_process_group_comes_before_the_device(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.append)
    monkeypatch.setattr(torch, "neuron", SimpleNamespace(current_device=lambda: calls.append("device")), raising=False)
    monkeypatch.setattr(torch, "device", lambda *arguments: arguments)
    Neuron().start(with_process_group=True)
    assert calls == ["neuron", "device"]


def test_the_users_own_environment_variables_are_kept(monkeypatch):
    own = {"FI_PROVIDER": "tcp", "TORCH_NEURONX_HLO_CACHE_DIR": "mine", "WORLD_SIZE": "128", "LOCAL_WORLD_SIZE": "64"}
    monkeypatch.setattr(os, "environ", os.environ | own)
    Neuron().configure_environment(64)
    assert own.items() <= os.environ.items()
    assert os.environ["FI_EFA_FORK_SAFE"] == "1"
    assert os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"].startswith(os.environ["TORCHTUNE_NEURON_CACHE"])


def test_the_extra_cannot_resolve_to_the_placeholder():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["neuron"]
    (wanted,) = (
        requirement.specifier for requirement in map(Requirement, extra) if requirement.name == "torch-neuronx"
    )
    assert "1.0" not in wanted
    assert "2.14.3.0.1" in wanted


def test_dropout_is_replayed_though_torch_cannot_restore_the_generator(settings_of, tmp_path, monkeypatch):
    job = settings_of("qlora") | {"device": "neuron", "lora.dropout": 0.3, "activation_checkpointing": True}
    with watched():
        monkeypatch.setattr(Neuron, "recompute", lambda self, function, *arguments: function(*arguments))
        train(tmp_path / "kept", **job)
        forgetful = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        monkeypatch.setattr(Neuron, "recompute", staticmethod(forgetful))
        train(tmp_path / "recomputed", **job)
    assert_same_run(tmp_path / "recomputed", tmp_path / "kept", 1e-6)
