"""Logs Triton's kernels on a simulated GPU, and interprets them or compiles them to see what they need."""

import os
import re
from functools import partial
from types import SimpleNamespace

import torch

from tests.support.simulated_gpu import device

_generated = []  # Inductor's autotuner for each kernel
_written = {}  # for each launch of one of the package's own kernels that differs from the others, what compiles it


def install(gpu, *, computes):
    # With the graph cache off, a graph that Inductor would leave uncompiled is an error.
    for option in ("FX_GRAPH_CACHE", "AUTOGRAD_CACHE", "USE_STATIC_CUDA_LAUNCHER"):
        os.environ[f"TORCHINDUCTOR_{option}"] = "0"
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TRITON_INTERPRET": str(int(computes))}
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
        )
    )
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
    _intercept_written_kernels(computes)


def _intercept_written_kernels(computes):
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction, MockTensor

    from tests.support.simulated_gpu import interpreter

    kind = InterpretedFunction if computes else JITFunction
    run = kind.run

    def launch(kernel, *arguments, **named):
        if not kernel.fn.__module__.startswith("torchtune_neuron."):
            return run(kernel, *arguments, **named)
        name, tensors = f"triton{kernel.fn.__name__}", [each for each in arguments if isinstance(each, torch.Tensor)]
        assert all(tensor.is_cuda for tensor in tensors)
        device.log(name, [device.Operand(True, tensor.nbytes, list(tensor.shape)) for tensor in tensors])
        if computes:
            return interpreter.run_written(partial(run, kernel, *arguments, **named))
        signature = [MockTensor(each.dtype) if isinstance(each, torch.Tensor) else each for each in arguments]
        variant = tuple(getattr(each, "dtype", each) for each in signature)
        _written[name, variant] = partial(run, kernel, *signature, **named | {"warmup": True})

    kind.run = launch


def compiled_written_kernels():
    """Compiles the package's own kernels that have been launched so far, for this GPU. It needs `with_shapes`."""
    return [compile_it() for compile_it in _written.values()]


def shared_memory(pattern=""):
    """Compiles the kernels generated so far whose names match, and returns each one's shared memory per block."""
    matching = [kernel for kernel in _generated if re.search(pattern, _name(kernel))]
    # Inductor drops a config that does not fit, so one that does is enough.
    return [(_name(kernel), kernel._precompile_config(kernel.configs[0]).kernel.metadata.shared) for kernel in matching]


def _name(kernel):
    return kernel.inductor_meta.get("kernel_name", kernel.fn.__name__)
