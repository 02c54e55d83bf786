"""The experts' grouped matmul on a GPU: its results, its waits, and whether it compiles for each GPU."""

import copy
import random
from itertools import pairwise, product
from unittest import mock

import pytest
import torch

from tests.support import simulated_gpu
from tests.support.fake_cluster import token_rows, weightless_model
from tests.support.running import SINGLE
from tests.support.simulated_gpu import GPUS, device, kernels, on_gpu, with_shapes
from tests.support.simulated_gpu.counting import count_run
from tests.support.simulated_gpu.time_model import is_wait
from torchtune_neuron.backends import backend_for
from torchtune_neuron.config.component import Component
from torchtune_neuron.modules.experts import grouped
from torchtune_neuron.modules.experts.grouped import grouped_mm, grouped_mm_of_codes, reads_codes
from torchtune_neuron.modules.experts.stacked import StackedLinear, StackedLoRA
from torchtune_neuron.modules.formats.table import FORMATS
from torchtune_neuron.modules.layer_specs import Projection

long = pytest.mark.long
simulated = pytest.mark.skipif(not simulated_gpu.is_possible(), reason=simulated_gpu.NEEDS)
pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() or simulated_gpu.is_possible()), reason=simulated_gpu.NEEDS
)


def unwritten_as_nan():
    return mock.patch.object(torch.Tensor, "new_empty", lambda like, *shape: like.new_full(shape, torch.nan))


def adapted(layer, way):
    if "lora" in way:
        layer.set_format(FORMATS["nf4"] if way.startswith("q") else layer.format)
        layer.requires_grad_(False)
        layer.adapters["adapter"] = StackedLoRA(layer.projection, 4, 0.5)  # too narrow for torch's kernel in bf16


def compare_with_fp64(seeds):
    for seed in seeds:
        draw, dtype = random.Random(seed), (torch.bfloat16, torch.float32, torch.float16)[seed % 3]
        torch.manual_seed(seed)
        counts = [draw.choice([0, 0, 1, 5, 63, 64, 65, 130]) for _ in range(draw.choice([1, 3, 8]))]
        counts[draw.randrange(len(counts))] += 1
        counts = [0, 1100, 0, 3, 0] if seed == 0 else counts  # more tiles than are reordered together
        depth, columns = draw.choice([4, 64, 70, 130]), draw.choice([4, 24, 128, 150])
        x, grad = (torch.randn(sum(counts), width).to(dtype) for width in (depth, columns))
        weight = torch.randn(len(counts), depth, columns).to(dtype)
        ends = torch.tensor(counts).cumsum(0).int()
        spans = [slice(*span) for span in pairwise([0, *ends.tolist()])]
        products = torch.cat([x[span].double() @ matrix.double() for span, matrix in zip(spans, weight, strict=True)])
        gradients = torch.stack([x[span].double().T @ grad[span].double() for span in spans])
        x, grad, weight, ends = (tensor.cuda() for tensor in (x, grad, weight, ends))
        for a, b, expected in ((x, weight, products), (x, weight.mT.contiguous().mT, products), (x.T, grad, gradients)):
            with unwritten_as_nan():
                found = grouped_mm(a, b, ends, True)
            assert found.dtype == dtype
            # The sum is in fp32, and is rounded once.
            torch.testing.assert_close(found.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 60), marks=long)], ids=str)
def test_the_kernels_match_fp64_for_any_groups_and_widths(seeds):
    on_gpu("l4", compare_with_fp64, seeds)


def compare_codes_with_decoded_weights(seeds):
    nf4 = FORMATS["nf4"]
    for seed in seeds:
        draw, dtype = random.Random(seed), (torch.bfloat16, torch.float32, torch.float16)[seed % 3]
        torch.manual_seed(seed)
        counts = draw.sample([0, 0, 1, 5, 64, 70], draw.choice([3, 4]))
        rows, columns = draw.choice([8, 64, 70]), draw.choice([16, 96, 128])
        weight = torch.randn(len(counts) * rows, columns).to(dtype)
        empty = nf4.empty(weight)
        stored = [nf4.encode(name, weight, nf4.block_size(columns)).to(empty[name].dtype) for name in empty]
        matrices, ends = nf4.matrix(stored, dtype).double().split(rows), torch.tensor(counts).cumsum(0).int().cuda()
        for is_transposed in (False, True):
            x = torch.randn(sum(counts), rows if is_transposed else columns).to(dtype)
            pairs = zip(x.double().split(counts), matrices, strict=True)
            expected = torch.cat([part @ (matrix if is_transposed else matrix.T) for part, matrix in pairs])
            assert reads_codes(x.cuda(), ends, nf4, columns)
            with unwritten_as_nan():
                found = grouped_mm_of_codes(x.cuda(), [each.cuda() for each in stored], ends, is_transposed, nf4)
            torch.testing.assert_close(found.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=long)], ids=str)
def test_the_kernel_for_4_bit_weights_matches_fp64_on_the_decoded_ones(seeds):
    on_gpu("l4", compare_codes_with_decoded_weights, seeds)


def compare_layer_with_the_plain_loop():
    backend = backend_for("cuda")
    for way, is_transposed in product(("full", "lora", "qlora"), (False, True)):
        torch.manual_seed(0)
        plain = StackedLinear("up", Projection(outputs=48, inputs=32, experts=4), is_transposed=is_transposed, std=1.0)
        adapted(plain, way)
        for name, parameter in plain.named_parameters():
            parameter.data = torch.randint_like(parameter, 256) if name == "codes" else torch.randn_like(parameter)
        tuned = copy.deepcopy(plain).cuda()
        backend.tune(tuned, backend.tuned_classes(is_compiled=False))
        x, grad, ends = torch.randn(75, 32), torch.randn(75, 48), torch.tensor([0, 70, 70, 75]).int()
        with mock.patch.object(grouped, "_in_torch", grouped._in_a_loop):
            expected = output_and_gradients(plain, x, ends, grad)
        with mock.patch.object(grouped, "_in_torch", side_effect=AssertionError("torch's loop ran")):
            found = output_and_gradients(tuned, x.cuda(), ends.cuda(), grad.cuda())
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-3)


def output_and_gradients(layer, x, ends, grad):
    leaves = [x.detach().requires_grad_(), *(each for each in layer.parameters() if each.requires_grad)]
    y = layer(leaves[0], ends)
    return [tensor.detach().cpu() for tensor in (y, *torch.autograd.grad(y, leaves, grad))]


def test_a_layers_gradients_equal_the_plain_loops_in_full_with_lora_and_with_qlora():
    on_gpu("a100", compare_layer_with_the_plain_loop)


def gradient_with_a_careless_kernel(is_tuned):
    def leaves_empty_groups_unwritten(a, b, ends):
        result = torch.full((len(ends), len(a), b.shape[1]), torch.nan, dtype=a.dtype, device=a.device)
        for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            if start < end:
                result[group] = a[:, start:end] @ b[start:end]
        return result

    x = torch.ones(5, 8, dtype=torch.bfloat16, device="cuda")
    with (
        mock.patch.object(torch, "_grouped_mm", leaves_empty_groups_unwritten),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(10, 0)),
    ):
        return [grouped_mm(x.T, x, torch.tensor([0, 2, 2, 5, 5]).int().cuda(), each).cpu() for each in is_tuned]


def test_an_expert_without_tokens_has_a_zero_gradient_on_a_b200_and_on_rocm():
    for gradient in on_gpu("h100", gradient_with_a_careless_kernel, [False, True]):
        assert torch.equal(gradient, torch.tensor([0, 2, 0, 3, 0]).bfloat16()[:, None, None].expand(5, 8, 8))


def count_a_layer(dtype, compiles):
    """Returns the calls of a layer of Qwen3.5 35B's experts in each way of running it, and what its kernels need."""
    backend, counted = backend_for("cuda"), {}
    backend.start(with_process_group=False)
    for way, slots in {"full": 4096, "lora": 4096, "qlora": 4096, "qlora, long pass": 16384, "decoding": 1}.items():
        with torch.device("meta"):
            model = Component("torchtune_neuron.models.qwen3_5.qwen3_5_35b_a3b", {"num_hidden_layers": 1})().to(dtype)
            routed = model.layers[0].routed.requires_grad_(way == "full")
            for layer in [each for each in routed.modules() if isinstance(each, StackedLinear)]:
                adapted(layer, way)
        backend.allocate(routed)
        backend.tune(routed, backend.tuned_classes(is_compiled=False))
        x = torch.empty(1, slots, 2048, dtype=dtype, device="cuda", requires_grad=way != "decoding")
        with device.recording() as calls:
            y, _ = routed(x, x, None)
            if y.requires_grad:
                y.sum().backward()
        counted[way] = sum("grouped" in call.name for call in calls), sum(map(is_wait, calls))
    programs = kernels.compiled_written_kernels() if compiles else []
    return counted, [(program.metadata.shared, "mma" in program.asm["ptx"]) for program in programs]


GROUPED_MATMULS_AND_WAITS = {
    "full": (6, 0),
    "lora": (16, 0),
    "qlora": (16, 0),
    "qlora, long pass": (16, 0),
    "decoding": (2, 0),
}


@simulated
@pytest.mark.parametrize("name", ["l4", "h100"])
def test_a_layer_of_experts_never_waits(name):
    assert with_shapes(name, count_a_layer, torch.bfloat16, False)[0] == GROUPED_MATMULS_AND_WAITS


@long
@simulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["a100", "l4", "h100", "rtx5090"])
def test_the_kernels_compile_and_fit_shared_memory(name, dtype):
    counted, programs = with_shapes(name, count_a_layer, dtype, True)
    assert counted == GROUPED_MATMULS_AND_WAITS
    assert max(shared for shared, _ in programs) <= GPUS[name].shared_memory
    assert {uses_tensor_cores for _, uses_tensor_cores in programs} == {dtype == torch.bfloat16}  # fp32 is not TF32


@long
@simulated
@pytest.mark.parametrize(
    ("name", "settings"),
    [("a100", []), ("l4", ["lora.targets=[q_proj,experts]", "lora.quantize_base=true"])],
    ids=str,
)
def test_a_compiled_step_waits_only_for_its_results(tmp_path, name, settings):
    model = weightless_model(tmp_path / "model", "granite.granite3_1_1b_a400m", num_hidden_layers=2)
    job = [f"model={model}", f"dataset={token_rows(tmp_path / 'rows.jsonl', 4, 2048)}", f"output_dir={tmp_path}/run"]
    counts = with_shapes(name, count_run, [SINGLE, *job, "global_batch_size=2", *settings])
    step = counts.steps[1]
    assert any(call.name.startswith("triton_grouped") for call in step.calls)
    assert (counts.graph_breaks, step.graphs, step.waits) == ([], 0, 1)
    assert step.peak <= 1.1 * counts.plan["peak_memory"]
