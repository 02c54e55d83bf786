"""Trainium's profiles, allowed groups and environment variables, and Trn1's tensor parallelism over gloo."""

import json
import os
from types import SimpleNamespace

import pytest
import torch

from tests.support.fake_cluster import token_rows, weightless_model
from tests.support.ready import ready_architectures
from tests.support.running import DISTRIBUTED, assert_same_run, train, train_on_ranks, tune
from torchtune_neuron import UserError
from torchtune_neuron.backends import XLA, Neuron
from torchtune_neuron.cli import main
from torchtune_neuron.config import DistributedConfig, hardware, load_config
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.launcher.start import processes_to_start
from torchtune_neuron.parallel.mesh import MeshShape, groups_along, mesh_shapes, rank_table
from torchtune_neuron.utils.catalog import PROFILES

# From AWS's tables: chips, ranks per chip, and a chip's memory in GiB and dense bf16 TFLOP/s.
_TRN1, _TRN2 = (2, 32, 190), (4, 96, 667)
INSTANCES = {
    "trn1.2xlarge": (1, *_TRN1), "trn1.32xlarge": (16, *_TRN1), "trn1n.32xlarge": (16, *_TRN1),
    "trn2.3xlarge": (1, *_TRN2), "trn2.48xlarge": (16, *_TRN2), "trn2u.48xlarge": (16, *_TRN2),
}  # fmt: skip


def configured(*overrides):
    return with_profiles(load_config(DistributedConfig, None, ["model=m", "dataset=d", *overrides]))


@pytest.mark.parametrize("name", [name for name in PROFILES.built_in() if name.startswith("trn")])
def test_a_profile_agrees_with_awss_table(name):
    (chips, ranks, memory, tflops), found = INSTANCES[name], configured(f"hardware={name}").hardware
    assert (found.devices, found.memory_gib * ranks, found.peak_tflops * ranks) == (chips * ranks, memory, tflops)


def test_groups_of_8_on_trn2_pair_chips_that_form_a_ring():
    groups = groups_along(rank_table(MeshShape(shard=8, tensor=8), "trn2"), "tensor")
    assert groups[:3] == [[0, 1, 2, 3, 12, 13, 14, 15], list(range(4, 12)), [16, 17, 18, 19, 28, 29, 30, 31]]
    assert groups_along(rank_table(MeshShape(shard=4, tensor=8), "trn1"), "shard")[1] == [1, 9, 17, 25]


@pytest.mark.parametrize(
    ("profile", "devices", "tensor", "message"),
    [
        ("trainium2", 64, 32, "cannot be routed on 64 cores of trn2. These degrees work: 1, 2, 4, 8, 16"),
        ("trn2.48xlarge", 8, 8, "cannot be routed on 8 cores"),
        ("trainium1", 32, 4, "cannot be routed"),
        ("trainium1", 4, 2, "collectives need 2, 8, 16"),
    ],
)
def test_what_cannot_route_is_refused(profile, devices, tensor, message):
    config = configured(f"hardware={profile}", f"parallel.tensor={tensor}")
    with pytest.raises(UserError, match=message):
        mesh_shapes(config, [ready_architectures()["llama3_1_8b"]], devices)


def test_a_mesh_whose_ranks_are_out_of_order_gives_the_same_run(model_of, chats, tmp_path):
    job = {"model": model_of("gemma"), "dataset": chats, "dataset_val": 0.2}
    train_on_ranks(tmp_path, 4, {"ring": job | {"parallel.tensor": 2}}, "ring_worker")
    train(tmp_path / "alone", **job)
    assert_same_run(tmp_path / "ring", tmp_path / "alone", 2e-4)


@pytest.mark.parametrize(("variables", "cores"), [({}, 64), ({"NUM": "8"}, 8), ({"NUM": "8", "VISIBLE": "0-2,8"}, 4)])
def test_only_visible_cores_count(monkeypatch, tmp_path, variables, cores):
    (tmp_path / "product").write_text("trn2.48xlarge\n")
    monkeypatch.setattr(hardware, "_PRODUCT_NAME", tmp_path / "product")
    monkeypatch.setattr(torch, "neuron", SimpleNamespace(is_available=lambda: True, device_count=lambda: 64), False)
    for name, value in variables.items():
        monkeypatch.setenv(f"NEURON_RT_{name}_CORES", value)
    for config in (configured(), configured("hardware=trn2.48xlarge")):
        assert (config.device, processes_to_start(DISTRIBUTED, config, Neuron())) == ("neuron", cores)


def test_trn1s_compiler_flags_are_added_to_the_users(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"NEURON_CC_FLAGS": "--model-type generic --cache_dir=/mine"})
    monkeypatch.setattr("torchtune_neuron.backends.xla._trainium_chips", lambda: 16)
    for _ in ("the launcher", "a worker"):
        XLA().configure_environment(32)
    added = "--distribution-strategy=llm-training --enable-saturate-infinity"
    assert os.environ["NEURON_CC_FLAGS"] == f"--model-type generic --cache_dir=/mine {added}"
    assert XLA().program_cache() == "/mine"


def test_tensor_parallelism_on_trn1_equals_one_process(model_of, chats, pairs, tmp_path):
    saving = {"epochs": 2, "save_every_n_steps": 4}
    # Name -> the settings that decide the result, and the layout. Gemma has one key/value head, and the others two.
    cases = {
        "full": ({"model": model_of("gemma")} | saving, {"parallel.tensor": 2}),
        "biases": ({"model": model_of("llama_biased")}, {"parallel.tensor": 2, "parallel.fuse": True}),
        "lora": (
            {"model": model_of("qwen3"), "lora": {"rank": 3, "dora": True, "train_tokens": ["red"]}},
            {"parallel.tensor": 4, "activation_checkpointing": True},
        ),
        "dpo": ({"model": model_of("mistral"), "recipe": "dpo", "dataset": pairs}, {"parallel.tensor": 2}),
        "no tensor": ({"model": model_of(), "lora": True}, {}),
    }
    jobs = {name: {"dataset": chats, "dataset_val": 0.2} | job for name, (job, _) in cases.items()}
    placed = {name: jobs[name] | layout | {"device": "xla"} for name, (_, layout) in cases.items()}
    resumed = {"resume_from_checkpoint": tmp_path / "full/step_4"}
    placed["resumed"] = placed["full"] | resumed | {"parallel.tensor": 4}
    train_on_ranks(tmp_path, 4, placed, "trn1_worker")
    for name, job in jobs.items():
        train(tmp_path / f"alone {name}", **job)
        assert_same_run(tmp_path / name, tmp_path / f"alone {name}", 3e-4)
    train(tmp_path / "resumed alone", **jobs["full"] | resumed)
    for name in ("resumed", "resumed alone"):
        assert_same_run(tmp_path / name, tmp_path / "alone full", 3e-4)


@pytest.mark.parametrize("method", [[], ["lora=true"]], ids=["full", "lora"])
def test_llama_8b_fits_a_trn1_32xlarge(tmp_path, capsys, method):
    model, rows = weightless_model(tmp_path / "m", "llama3_1.llama3_1_8b"), token_rows(tmp_path / "r.jsonl", 64, 2047)
    main(["plan", f"model={model}", f"dataset={rows}", "hardware=trn1.32xlarge", "--json", *method])
    plan = json.loads(capsys.readouterr().out)
    assert (plan["layout"]["shard"], plan["layout"]["tensor"]) == (4, 8)
    assert plan["peak_memory"] < 14 * 2**30


def test_the_doctor_shards_and_writes_its_report(tmp_path):
    done = tune("doctor", "--device=cpu", "--processes=2", "--output", tmp_path / "report.md")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "report.md").read_text().count("(shard 2): losses differ by") == 3


@pytest.mark.long
def test_the_doctor_reports_a_crash(monkeypatch, tmp_path):
    from tests.support.neuron_contract import watched

    def refuse(*arguments):
        raise RuntimeError("the kernel's own words")

    monkeypatch.setattr(Neuron, "flash_attention", refuse)
    with watched(), pytest.raises(SystemExit, match="1"):
        main(["doctor", "--device=neuron", "--output", str(tmp_path / "report.md")])
    report = (tmp_path / "report.md").read_text()
    assert report.count("one shape): losses differ") == 3
    assert "hardware.flash_calls=2: it did not finish" in report
    assert "the kernel's own words" in report
