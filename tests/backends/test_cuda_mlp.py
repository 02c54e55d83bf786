"""The kernel that differentiates an MLP's gate inside a matmul: its results, when it runs, and that it compiles."""

import copy
from types import SimpleNamespace

import pytest
import torch

from tests.support import simulated_gpu
from tests.support.simulated_gpu import GPUS, device, kernels, on_gpu, with_shapes
from torchtune_neuron.backends import backend_for
from torchtune_neuron.modules.formats.table import FORMATS
from torchtune_neuron.modules.layer_specs import MLPSpec
from torchtune_neuron.modules.lora import LoRA, LoRASpec
from torchtune_neuron.modules.mlp import GatedMLP

simulated = pytest.mark.skipif(not simulated_gpu.is_possible(), reason=simulated_gpu.NEEDS)
pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() or simulated_gpu.is_possible()), reason=simulated_gpu.NEEDS
)


def fused_mlp(hidden, width, activation="silu", dtype=torch.bfloat16, **options):
    mlp = GatedMLP(
        SimpleNamespace(hidden_size=hidden, init_std=1, activation=activation), MLPSpec(width=width, **options)
    )
    mlp.fuse()
    return mlp.to_empty(device="cuda").to(dtype)


def tuned(mlp):
    backend, mlp = backend_for("cuda"), copy.deepcopy(mlp)
    backend.tune(mlp, backend.tuned_classes(is_compiled=True))
    return mlp


def output_and_gradients(mlp, x, grad):
    y = mlp(x := x.detach().requires_grad_())
    return [each.detach().cpu().double() for each in (y, *torch.autograd.grad(y, [x, *mlp.parameters()], grad))]


def errors_against_fp64(cases):
    """Returns the tuned and the plain MLP's errors, in the output and in each gradient."""
    errors = []
    for rows, hidden, width, activation, dtype in cases:
        torch.manual_seed(0)
        plain = fused_mlp(hidden, width, activation, dtype)
        for weight in plain.parameters():
            weight.data.copy_(2 * torch.randn(weight.shape) / weight.shape[1] ** 0.5)
        x, grad = (torch.randn(1, rows, hidden).to(dtype) for _ in range(2))
        exact = output_and_gradients(copy.deepcopy(plain).cpu().double(), x.double(), grad.double())
        both = [output_and_gradients(mlp, x.cuda(), grad.cuda()) for mlp in (tuned(plain), plain)]
        assert not torch.equal(both[0][1], both[1][1]), "the kernel did not run"
        errors += [
            [(each - expected).norm().item() for each in pair] for expected, *pair in zip(exact, *both, strict=True)
        ]
    return errors


def test_the_gradients_are_as_close_to_fp64_as_the_plain_ones():
    cases = [
        (128, 64, 128, "silu", torch.bfloat16),
        (131, 72, 200, "gelu_tanh", torch.bfloat16),
        (77, 130, 50, "silu", torch.float16),
        (17 * 128, 16, 136, "gelu_tanh", torch.float16),  # more tiles than are reordered together
    ]
    ratios = [ours / plain for ours, plain in on_gpu("h100", errors_against_fp64, cases)]
    assert max(ratios) < 1.05, ratios


def runs_the_kernel(mlp):
    layer = mlp.gate_up_proj
    x = torch.empty(1, 256, layer.inputs, dtype=layer.weight.dtype, device="cuda", requires_grad=True)
    with device.recording() as calls:
        mlp(x).sum().backward()
    return any("then_gate" in call.name for call in calls)


def mlps_that_run_the_kernel():
    mlps = {name: tuned(fused_mlp(64, 128)) for name in ("plain", "frozen", "hooked", "adapted", "nf4", "subclassed")}
    mlps["frozen"].requires_grad_(False)
    mlps["hooked"].down_proj.register_forward_hook(lambda *arguments: None)
    mlps["adapted"].down_proj.adapters["down_proj"] = LoRA(128, 64, LoRASpec(rank=8, alpha=8, targets=())).cuda()
    mlps["nf4"].down_proj.set_format(FORMATS["nf4"])
    mlps["subclassed"].down_proj.__class__ = type("Own", (type(mlps["plain"].down_proj),), {})
    mlps["wide"], mlps["gelu"] = tuned(fused_mlp(4096, 128)), tuned(fused_mlp(64, 128, "gelu"))
    mlps["fp32"], mlps["biased"] = tuned(fused_mlp(64, 128, dtype=torch.float32)), tuned(fused_mlp(64, 128, bias=True))
    return {name for name, mlp in mlps.items() if runs_the_kernel(mlp)}


@simulated
def test_a_layer_that_does_more_than_a_matmul_is_not_bypassed():
    assert with_shapes("h100", mlps_that_run_the_kernel) == {"plain", "frozen"}


def shared_memory_needs():
    assert runs_the_kernel(tuned(fused_mlp(1536, 8960))) and runs_the_kernel(tuned(fused_mlp(1152, 6912, "gelu_tanh")))
    return [program.metadata.shared for program in kernels.compiled_written_kernels()]


@pytest.mark.long
@simulated
@pytest.mark.parametrize("name", ["a100", "l4", "h100", "rtx5090"])
def test_the_kernel_compiles_and_fits_shared_memory(name):
    first, second = with_shapes(name, shared_memory_needs)
    assert max(first, second) <= GPUS[name].shared_memory
