"""Compiles the C++ kernels, loads them, and passes tensors to them."""

import ctypes
import hashlib
import os
import platform
import shlex
import struct
import subprocess
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from torchtune_neuron.utils.compiling import PLAIN_KERNELS
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.files import atomic_file, cache_dir, make_private

_SOURCES = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fno-exceptions", "-fno-math-errno", "-ffp-contract=fast"]
# Not -march=native: machines with different CPUs may share a home folder, and so the cache.
_INSTRUCTION_FLAGS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
}
_ARRAY, _NUMBER = struct.Struct("P9q"), struct.Struct("d")  # `Array` in vectors.h, and a double
_NO_ARRAY = bytes(_ARRAY.size)


def is_available() -> bool:
    return os.environ.get(PLAIN_KERNELS) != "1" and _library() is not None


def accepts(*tensors: Tensor) -> bool:
    """Whether the kernels can read and write these tensors: plain ones on the CPU, in fp32 or bf16."""
    return all(
        type(tensor) in (Tensor, nn.Parameter, FakeTensor)
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.bfloat16)
        for tensor in tensors
    )


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def run(kernel: str, *arguments: Tensor | float | None) -> None:
    """Calls a kernel with the fields of its struct, in order. The caller allocates its outputs."""
    if any(type(argument) is FakeTensor for argument in arguments):
        return  # memory is being counted, and there are no values to compute
    getattr(_library(), kernel)(b"".join(map(_packed, arguments)))


def _packed(argument: Tensor | float | None) -> bytes:
    if argument is None:
        return _NO_ARRAY
    if not isinstance(argument, Tensor):
        return _NUMBER.pack(argument)
    sizes, strides, padding = argument.shape, argument.stride(), (0,) * (4 - argument.dim())
    if strides[-1] != 1 and sizes[-1] > 1:
        raise ValueError(f"A kernel needs a contiguous last dimension, and got the strides {strides}.")
    return _ARRAY.pack(argument.data_ptr(), argument.element_size(), *sizes, *padding, *strides, *padding)


@cache
def _library() -> ctypes.CDLL | None:
    # A symbol is also looked up in the libraries that this one depends on. torch 2.9 does not have it.
    parallel_for = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
    if parallel_for is None:
        return None
    try:
        library = ctypes.CDLL(str(_compiled()))
    except (OSError, subprocess.SubprocessError) as error:
        log.info(f"Running without the fused CPU kernels, which need a C++ compiler (g++ or clang++): {error}")
        return None
    library.use_threads(parallel_for)
    return library


def _compiled() -> Path:
    """Returns the shared library's file in the cache. Compiling it takes a few seconds."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = _FLAGS + _INSTRUCTION_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    digest = hashlib.sha256(repr((compiler, flags, platform.machine(), platform.libc_ver())).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    file = cache_dir() / "kernels" / f"{digest.hexdigest()[:32]}.so"
    make_private(file.parent)
    if not file.is_file():
        with atomic_file(file) as partial:
            command = [*compiler, *flags, str(_SOURCES / "kernels.cpp"), "-o", str(partial)]
            subprocess.run(command, capture_output=True, check=True, timeout=300)
    return file
