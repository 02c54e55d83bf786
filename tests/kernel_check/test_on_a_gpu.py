"""The comparison of tuned and plain kernels on a simulated GPU, or on a real one."""

from unittest import mock

import pytest
import torch

from tests.support import simulated_gpu
from tests.support.fake_cluster import token_rows, weightless_model
from tests.support.running import DISTRIBUTED, assert_same_run, train
from tests.support.simulated_gpu.counting import count_run
from torchtune_neuron.backends import CUDA
from torchtune_neuron.kernel_check import comparison
from torchtune_neuron.modules.formats import nf4
from torchtune_neuron.utils.console import log

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() or simulated_gpu.is_possible()), reason=simulated_gpu.NEEDS
)
WIDE = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


@simulated_gpu.checks_kernels
def train_without_triton(output, **settings):
    """Trains where Inductor can build no kernel. Returns the warnings, and the devices that quantized weights."""
    refusal = RuntimeError("Failed to find C compiler.")
    with (
        torch._inductor.config.patch(force_disable_caches=True),
        mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=refusal),
        mock.patch.object(nf4, "codes_of", wraps=nf4.codes_of) as codes_of,
        mock.patch.object(log, "warning", wraps=log.warning) as warning,
    ):
        torch._dynamo.reset()
        train(output, **settings)
    devices = {call.args[0].device.type for call in codes_of.call_args_list}
    return "\n".join(call.args[0] for call in warning.call_args_list), devices


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.long)])
def test_qlora_without_a_compiler_quantizes_on_the_gpu_and_equals_the_cpus(model_of, chats, tmp_path, compile):
    job = {"model": model_of("gemma2", **WIDE), "dataset": chats, "max_steps": 2, "lora.quantize_base": True}
    train(tmp_path / "cpu", **job)
    warnings, devices = simulated_gpu.on_gpu(
        "l4", train_without_triton, tmp_path / "cuda", **job, device="cuda", compile=compile
    )
    assert "Continuing with the plain kernels" in warnings
    assert devices == {"cuda"}
    assert_same_run(tmp_path / "cuda", tmp_path / "cpu", 2e-3)


@simulated_gpu.checks_kernels
def count_after_a_check(arguments):
    """Returns a run's counts, and the check's peak memory. There is no data, so the results count as equal."""
    peaks, forget = [], CUDA.forget_memory

    def note_peak(backend):
        peaks.append(torch.cuda.max_memory_allocated())
        forget(backend)

    with (
        mock.patch.object(comparison, "_disagreement", return_value=comparison._Verdict()),
        mock.patch.object(comparison, "_warn", side_effect=lambda backend, message: pytest.fail(message)),
        mock.patch.object(CUDA, "forget_memory", note_peak),
    ):
        return count_run(arguments), *peaks


@pytest.mark.long
@pytest.mark.skipif(not simulated_gpu.is_possible(), reason=simulated_gpu.NEEDS)
@pytest.mark.parametrize(
    ("gpu", "builder", "settings", "new_programs"),
    [
        ("h100", "qwen2_5.qwen2_5_1_5b_instruct", [], 1),
        ("l4", "llama3.llama3_8b", ["lora.quantize_base=true"], 0),
        ("l4", "gpt_oss.gpt_oss_20b", ["lora.quantize_base=true"], 3),  # its probe has fewer tokens and experts
    ],
)
def test_at_full_size_the_check_fits_and_compiles_the_runs_programs(tmp_path, gpu, builder, settings, new_programs):
    model = weightless_model(tmp_path / "model", builder, num_hidden_layers=4)
    job = [DISTRIBUTED, *settings, f"model={model}", f"dataset={token_rows(tmp_path / 'rows.jsonl', 8, 2048)}"]
    job += ["global_batch_size=4", f"output_dir={tmp_path}/run"]
    counts, peak = simulated_gpu.with_shapes(gpu, count_after_a_check, job)
    print(f"{peak / 2**30:.1f} GiB for the check; programs in each step: {[step.graphs for step in counts.steps]}")
    assert peak < counts.plan["memory_available"]
    assert counts.steps[0].graphs <= new_programs
    assert counts.steps[1].graphs == 0
    assert max(step.peak for step in counts.steps) == pytest.approx(counts.plan["peak_memory"], rel=0.1)
