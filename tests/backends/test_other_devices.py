"""Apple's, Intel's and AMD's devices: runs each backend's code on the CPU, and checks its vendor's limits."""

import os
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchgen
import yaml
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.neuron_contract import Contract
from tests.support.running import DISTRIBUTED, assert_same_run, train
from tests.support.stand_ins import _OnCPU
from torchtune_neuron import UserError
from torchtune_neuron.backends import BACKENDS, CUDA, HPU, MPS, XPU, backend_for, backend_of_ray
from torchtune_neuron.modules.attention.dense import DenseAttention
from torchtune_neuron.training import Trainer
from torchtune_neuron.utils import transfers


class MPSOnCPU(_OnCPU, MPS):
    pass


class HPUOnCPU(_OnCPU, HPU):
    pass


class XPUOnCPU(_OnCPU, XPU):
    def attention(self, forest, dtype, *models):
        """FlexAttention has no backward on a CPU."""
        return DenseAttention(forest.positions, forest.subtree_end)


class ROCmOnCPU(XPUOnCPU, CUDA):
    name = "cuda"


@cache
def without_mps_kernel():
    """Returns the operators for which torch's native_functions.yaml lists a CPU kernel, but none for MPS."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def lacks(entry):
        keys = " ".join(
            [*entry.get("dispatch", ()), *entries.get(entry.get("structured_delegate"), {}).get("dispatch", ())]
        )
        return "CPU" in keys and not {"MPS", "CompositeExplicitAutograd"} & set(keys.replace(",", " ").split())

    # Attention picks its kernel by the device.
    return {f"aten.{name}" for name, entry in entries.items() if lacks(entry) and "_for_cpu" not in name}


@pytest.mark.parametrize("method", [{}, {"lora": True}, {"dtype": "bf16"}], ids=str)
@pytest.mark.parametrize("kind", [MPSOnCPU, HPUOnCPU, XPUOnCPU, ROCmOnCPU], ids=["mps", "hpu", "xpu", "rocm"])
def test_a_step_keeps_the_devices_limits_and_equals_the_cpus(model_of, chats, tmp_path, monkeypatch, kind, method):
    job, contract, new_calls, steps = (
        {"model": model_of("gemma3"), "dataset": chats} | method,
        Contract(),
        [],
        Trainer.steps,
    )

    def watched_steps(self):
        for step in steps(self):
            before = len(contract.calls)
            with contract:
                yield step
            new_calls.append(len(contract.calls) - before)

    with mock.patch.dict(BACKENDS, {kind.name: kind}), mock.patch.object(Trainer, "steps", watched_steps):
        train(tmp_path / "device", **job, device=kind.name)
    operators = {name.removesuffix(".default") for name, _, _ in contract.calls}
    assert not any(dtype == torch.float64 for _, tensors, _ in contract.calls for _, dtype in tensors)
    assert ("aten._fused_adamw_" in operators) == (kind in (XPUOnCPU, ROCmOnCPU))
    if kind is MPSOnCPU:
        assert len(without_mps_kernel()) > 50
        assert not operators & without_mps_kernel()
    if kind is HPUOnCPU:
        assert not contract.breaches
        assert new_calls[0] and not any(new_calls[1:])
        assert {x[0][1] for name, x, _ in contract.calls if "expm1" in name} == {torch.float32}
    train(tmp_path / "cpu", **job)
    assert_same_run(tmp_path / "device", tmp_path / "cpu", 0.1 if "dtype" in method else 3e-4)


@pytest.mark.parametrize(("kind", "averages"), [(HPUOnCPU, False), (XPUOnCPU, True)], ids=["hpu", "xpu"])
def test_gaudis_collectives_only_sum(model_of, chats, tmp_path, kind, averages):
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

    reductions = []

    def reduce_scatter(self, output_tensor, input_tensor, group, op, async_op=False):
        reductions.append(op)
        output_tensor.zero_()

    with (
        mock.patch.dict(BACKENDS, {kind.name: kind}),
        mock.patch.object(DefaultReduceScatter, "__call__", reduce_scatter),
    ):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        try:
            with mock.patch.object(Trainer, "finish"), mock.patch("torchtune_neuron.training.metrics.Metrics.flush"):
                train(tmp_path, DISTRIBUTED, model=model_of(), dataset=chats, device=kind.name, max_steps=1)
        finally:
            dist.destroy_process_group()
    assert reductions
    assert any(reduction == dist.ReduceOp.AVG for reduction in reductions) == averages


def test_copies_to_apples_gpu_are_blocking(monkeypatch):
    monkeypatch.setattr(transfers, "waited_for", set())
    (backend := MPS()).start(with_process_group=False)
    tensor = mock.Mock()
    for device in (backend.device, torch.device("cuda")):
        transfers.to_device(tensor, device)
    assert [call.kwargs["non_blocking"] for call in tensor.to.call_args_list] == [False, True]
    package = Path(transfers.__file__).parents[1]
    copying = {file.name for file in package.rglob("*.py") if "non_blocking" in file.read_text()}
    assert copying == {"transfers.py", "copy_stream.py"} and not backend.offloads_well  # only offloading has a stream


def test_rocm_gets_none_of_nvidias_settings(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(CUDA, "capability", 9.4)
    CUDA().configure_environment(1)
    assert (os.environ, CUDA().tile_capability, CUDA().has_fp8()) == ({}, None, False)


@pytest.mark.parametrize(("release", "expands"), [("6.8.0-aws", True), ("6.6.87.2-microsoft-standard-WSL2", False)])
def test_expandable_segments_are_left_off_under_wsl(monkeypatch, release, expands):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("platform.release", lambda: release)
    CUDA().configure_environment(1)
    assert ("expandable_segments:True" in os.environ.values()) == expands


def test_gaudis_bridge_is_imported_in_eager_mode_before_its_group_is_made(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    events = []
    monkeypatch.setattr(
        "torchtune_neuron.backends.hpu.import_module", lambda name: events.append((name, dict(os.environ)))
    )
    monkeypatch.setattr(dist, "init_process_group", events.append)
    HPU().start(with_process_group=True)
    assert events[0] == ("habana_frameworks.torch.core", {"PT_HPU_LAZY_MODE": "0", "PT_ENABLE_INT64_SUPPORT": "1"})
    assert (events[-2][0], events[-1]) == ("habana_frameworks.torch.distributed.hccl", "hccl")


@pytest.mark.parametrize("kind", [MPS, XPU, HPU])
def test_auto_finds_a_device(monkeypatch, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(kind, "local_devices", lambda self: 1)
    assert type(backend_for("auto")) is kind
    assert backend_of_ray({kind.ray_resource: 1}, kind()).name == ("cpu" if kind is MPS else kind.name)


@pytest.mark.parametrize(
    ("device", "remedy"),
    [
        ("neuron", "pip install '.[neuron]'"),
        ("xla", "pip install '.[xla]'"),
        ("cuda", "ROCm build"),
        ("xpu", "whl/xpu"),
        ("hpu", "habana-torch-plugin"),
        ("mps", "Apple silicon"),
    ],
)
def test_an_absent_device_says_what_to_install(model_of, chats, tmp_path, device, remedy):
    if backend_for(device).local_devices():
        pytest.skip("it is here")
    with pytest.raises(UserError) as refusal:
        train(tmp_path, model=model_of(), dataset=chats, device=device)
    assert remedy in str(refusal.value)
