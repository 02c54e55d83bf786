"""Extends Triton's interpreter with what Inductor's kernels need: libdevice, bf16 and fp8."""

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, ReduceOps, TensorHandle

from torchtune_neuron.modules.attention import tiles

_NARROW = {tl.bfloat16: (torch.bfloat16, np.uint16), tl.float8e4nv: (torch.float8_e4m3fn, np.uint8)}
_IN_NUMPY = "tanh exp exp2 log log2 log1p expm1 sqrt floor trunc isnan isinf signbit cos sin".split()  # noqa: SIM905
_LIBDEVICE = {name: getattr(np, name) for name in _IN_NUMPY} | {"rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power}
_patched_modules, _patch_and_call = set(), InterpretedFunction.__call__


def install():
    # The GPU's addresses are the host's, so nothing has to be copied.
    GridExecutor._init_args_hst = lambda self, arguments, named: (arguments, named)
    GridExecutor._restore_args_dev = lambda *arguments: None
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, _on_tensors(function))
    _teach_narrow_floats()
    ReduceOps.generic_reduce, InterpretedFunction.__call__ = _reduce_by_halves, _call_helper
    tiles._ON_PLAIN_CORES[:] = [tiles._Tiles(128, 128, 1)]  # the real tile sizes would take minutes
    tiles._SHARED_KIB, tiles._DEFAULT_SHARED_KIB = {}, 1024


def run(kernel, arguments, named):
    config = kernel.configs[0]
    if "XBLOCK" in config.kwargs and not config.kwargs.keys() & {"YBLOCK", "RSPLIT_SIZE"}:
        # Time grows with the number of programs. Inductor omits the mask when 4,096 divides the size.
        config.kwargs["XBLOCK"] = 4096 if kernel.size_hints.keys() == {"x"} else min(256, kernel.size_hints["x"])
    arguments, grid = kernel._interpret_args_grid(arguments, config)
    _patched_modules.clear()
    kernel.fn[grid](*arguments, **named, **config.kwargs)


def run_written(launch):
    """Runs a kernel that Inductor did not generate."""
    _patched_modules.clear()
    launch()


def _call_helper(helper, *arguments, **named):
    """Patches Triton's language once per launch. The interpreter's own version does so at every call."""
    if helper.fn.__module__ in _patched_modules:
        return helper.rewrite()(*arguments, **named)
    _patched_modules.add(helper.fn.__module__)
    return _patch_and_call(helper, *arguments, **named)


def _reduce_by_halves(reduction, tensors):
    """Reduces by halves, as every length is a power of two. The interpreter's own version goes element by element."""
    rank = tensors[0].handle.data.ndim
    tensors, axis = reduction.unravel(tensors, reduction.axis)
    while tensors[0].handle.data.shape[axis] > 1:
        halves = [[reduction.to_tensor(half, x.dtype) for half in np.split(x.handle.data, 2, axis)] for x in tensors]
        combined = reduction.combine_fn(*(pair[side] for side in (0, 1) for pair in halves))
        tensors = combined if isinstance(combined, tuple) else (combined,)
    kept = [x.handle.data if reduction.axis is not None else x.handle.data.reshape([1] * rank) for x in tensors]
    results = kept if reduction.keep_dims else [data.squeeze(reduction.axis) for data in kept]
    return [reduction.to_tensor(data, x.dtype) for data, x in zip(results, tensors, strict=True)]


def _on_tensors(function):
    def call(*arguments):
        like = next(arg for arg in arguments if isinstance(arg, tl.tensor))
        data = np.asarray(function(*(arg.handle.data if isinstance(arg, tl.tensor) else arg for arg in arguments)))
        dtype, data = (tl.int1, data) if data.dtype == bool else (like.dtype, data.astype(like.handle.data.dtype))
        kind = tl.block_type(dtype, list(data.shape)) if like.type.is_block() else dtype
        return tl.tensor(TensorHandle(data, dtype), kind)

    return call


def _teach_narrow_floats():
    """The interpreter stores bf16 and fp8 as integers, so it would multiply bit patterns, and not round to even."""
    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened(x):
        if x.dtype not in _NARROW:
            return x
        return TensorHandle(torch.from_numpy(x.data.copy()).view(_NARROW[x.dtype][0]).float().numpy(), tl.float32)

    def cast_to_nearest(builder, x, to, rounding=None):
        if to.scalar not in _NARROW:
            return cast(builder, widened(x), to)
        dtype, bits = _NARROW[to.scalar]
        rounded = torch.from_numpy(widened(x).data.astype(np.float32, order="C")).to(dtype)
        return TensorHandle(rounded.view(torch.uint8).numpy().view(bits), to.scalar)

    def atomic(builder, operation, pointers, values, mask, *order):
        if values.dtype not in _NARROW:
            return atomic_on_others(builder, operation, pointers, values, mask, *order)
        assert operation.name == "FADD"
        before = builder.create_masked_load(pointers, mask, None, None, None, False)
        addresses, places = np.unique(pointers.data[mask.data], return_inverse=True)
        own, every = TensorHandle(addresses, pointers.dtype), TensorHandle(np.ones(len(addresses), bool), tl.int1)
        sums = widened(builder.create_masked_load(own, every, None, None, None, False))
        np.add.at(sums.data, places, widened(values).data[mask.data])
        builder.create_masked_store(own, cast_to_nearest(builder, sums, values.dtype), every, None, None)
        return before

    atomic_on_others, InterpreterBuilder.create_atomic_rmw = InterpreterBuilder.create_atomic_rmw, atomic
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, widened(a), widened(b), *rest)
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast_to_nearest
