"""Makes torch see one CUDA device, and logs the calls to it. This uses private parts of torch 2.13."""

import contextlib
import ctypes
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from filelock import FileLock


class Operand(NamedTuple):
    is_on_gpu: bool
    bytes: int  # not counting elements that a stride of zero repeats
    shape: list[int]


class Call(NamedTuple):
    name: str
    inputs: list[Operand]
    outputs: list[Operand]  # only newly allocated ones
    is_async: bool  # of a copy


@cache
def library():
    source, root = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    version = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    built = Path(tempfile.gettempdir(), f"simulated-gpu-{os.getuid()}-{version}.so")
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            flags = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
            subprocess.run(["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", built], check=True)
    loaded = ctypes.PyDLL(str(built))
    loaded.peak_bytes.restype, loaded.take_log.restype = ctypes.c_int64, ctypes.c_char_p
    return loaded


def install(name, gpu, *, computes):
    assert "torch._dynamo" not in sys.modules, "dynamo keeps references to what is replaced here"
    library().install(computes)
    _answer_queries(name, gpu)
    _replace_streams()
    _replace_allocation()
    _add_operators(computes, gpu.capability == (9, 0))


def log(name, inputs=()):
    library().log_line(json.dumps([name, inputs, [], False]).encode())


@contextlib.contextmanager
def recording():
    """Yields a list, which on exit contains a `Call` for each operator and kernel that ran on the GPU."""
    calls = []
    library().set_logging(True)
    try:
        yield calls
    finally:
        library().set_logging(False)
    for name, *operands, is_async in map(json.loads, library().take_log().splitlines()):
        calls.append(Call(name, *([Operand(*fields) for fields in listed] for listed in operands), is_async))


def _answer_queries(name, gpu):
    memory, (major, minor) = int(gpu.memory_gib * 2**30), gpu.capability
    properties = SimpleNamespace(
        name=name, gcnArchName=name, major=major, minor=minor, total_memory=memory, L2_cache_size=50 << 20,
        multi_processor_count=gpu.processors, max_threads_per_multi_processor=gpu.threads, warp_size=32,
        memory_clock_rate=2_619_000, memory_bus_width=5120,  # an H100's; only transformers reads them
        max_threads_per_block=1024, regs_per_multiprocessor=65536, shared_memory_per_block=49152,
        shared_memory_per_block_optin=gpu.shared_memory, shared_memory_per_multiprocessor=gpu.shared_memory + 1024,
    )  # fmt: skip
    answers = {
        "is_available": True, "is_initialized": True, "device_count": 1, "current_device": 0, "_exchange_device": 0,
        "_maybe_exchange_device": 0, "get_device_properties": properties, "get_device_name": name, "memory_stats": {},
        "get_device_capability": gpu.capability, "is_current_stream_capturing": False,
        "mem_get_info": (memory, memory),
    }  # fmt: skip
    ignored = ("set_device", "_lazy_init", "synchronize", "manual_seed", "manual_seed_all", "set_stream", "empty_cache")
    for query, answer in (answers | dict.fromkeys(ignored)).items():
        setattr(torch.cuda, query, lambda *arguments, _answer=answer, **named: _answer)
    torch.cuda._initialized, torch.version.cuda = True, torch.version.cuda or "13.0"
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or major >= 8
    torch.cuda.get_rng_state = lambda *device: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *device: torch.set_rng_state(state)


def _replace_streams():
    class Stream(torch.Stream):
        cuda_stream = 0

        def __new__(cls, *arguments, **named):
            return super().__new__(cls, device="cuda")

    class Event(torch.Event):
        def __new__(cls, *arguments, **named):
            return super().__new__(cls, device="cuda")

    torch.cuda.Stream, torch.cuda.Event = Stream, Event
    torch.cuda.current_stream = lambda *arguments, **named: Stream()
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch._C._cuda_getCurrentRawStream = lambda index: 0


def _replace_allocation():
    resize_on_host = torch.UntypedStorage.resize_

    def resize(storage, size):
        if not storage.is_cuda:
            return resize_on_host(storage, size)
        library().resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    def empty_strided(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    torch.UntypedStorage.resize_, torch._C._dynamo.guards._empty_strided_cuda = resize, empty_strided
    torch.cuda.max_memory_allocated = lambda *device: library().peak_bytes()
    torch.cuda.reset_peak_memory_stats = lambda *device: library().reset_peak()


@cache  # operators are unregistered when their library is freed
def _add_operators(computes, is_hopper):
    """Adds the operators that only CUDA has."""

    def softmax(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return torch.ops.aten._softmax.out(x, dim, False, out=x.new_empty(x.shape))

    def scaled_matmul(a, b, scale_a, scale_b, *options, out):
        assert (a.stride(1), b.stride(0), b.shape[0] % 16, b.shape[1] % 16) == (1, 1, 0, 0), "as cuBLAS demands"
        return out.copy_((a.float() @ b.float()) * scale_a * scale_b) if computes else out

    def grouped_matmul(a, b, offs=None, *options):
        """Hopper's kernel for bf16, which reads the offsets on the GPU."""
        assert all(max(operand.stride()[-2:]) * operand.itemsize % 16 == 0 for operand in (a, b)), "as CUTLASS demands"
        log("aten::_grouped_mm", [Operand(True, operand.nbytes, list(operand.shape)) for operand in (a, b)])
        if not computes:
            return a.new_empty(*([len(offs)] if b.dim() == 2 else []), len(a), b.shape[-1])
        return torch._grouped_mm(a.cpu(), b.cpu(), offs.cpu()).to(a.device)

    aten = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        aten.impl("_softmax", softmax, "CUDA")
        aten.impl("histc", lambda x, *limits: x.cpu().double().histc(*limits).to(x), "CUDA")  # takes integers too
        aten.impl("_scaled_mm.out", scaled_matmul, "CUDA")
        aten.impl("mm.dtype", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype), "CUDA")
        if is_hopper:
            aten.impl("_grouped_mm", grouped_matmul, "CUDA")
    return aten
