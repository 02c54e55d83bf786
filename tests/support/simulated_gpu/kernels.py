"""Logs Inductor's Triton kernels on a simulated GPU, and interprets them or compiles them to see what they need."""

import os
import re
from types import SimpleNamespace

import torch

from tests.support.simulated_gpu import device

_generated = []  # Inductor's autotuner for each kernel


def install(gpu, *, computes):
    # With the graph cache off, a graph that Inductor would leave uncompiled is an error.
    for option in ("FX_GRAPH_CACHE", "AUTOGRAD_CACHE", "USE_STATIC_CUDA_LAUNCHER"):
        os.environ[f"TORCHINDUCTOR_{option}"] = "0"
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TRITON_INTERPRET": str(int(computes))}
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    from torch._inductor.runtime import benchmarking, triton_helpers, triton_heuristics

    from tests.support.simulated_gpu import interpreter

    def launch(kernel, *arguments, stream=None, **named):
        tensors = zip(kernel.triton_meta["signature"], arguments, strict=False)
        operands = [
            device.Operand(True, tensor.nbytes * (1 + name.startswith("in_out")), list(tensor.shape))
            for name, tensor in tensors
            if isinstance(tensor, torch.Tensor)
        ]
        device.log(_name(kernel), operands)
        if computes:
            interpreter.run(kernel, arguments, named)

    triton_helpers.set_driver_to_gpu = lambda: None
    type(benchmarking.benchmarker).benchmark_gpu = lambda *arguments, **named: 1.0
    triton_heuristics.CachingAutotuner.precompile = lambda kernel, *arguments, **named: _generated.append(kernel)
    triton_heuristics.CachingAutotuner.run = launch
    if computes:
        interpreter.install()


def shared_memory(pattern=""):
    """Compiles the kernels generated so far whose names match, and returns each one's shared memory per block."""
    matching = [kernel for kernel in _generated if re.search(pattern, _name(kernel))]
    # Inductor drops a config that does not fit, so one that does is enough.
    return [(_name(kernel), kernel._precompile_config(kernel.configs[0]).kernel.metadata.shared) for kernel in matching]


def _name(kernel):
    return kernel.inductor_meta.get("kernel_name", kernel.fn.__name__)
