"""Models what a list of calls would cost on an H100. The speeds are assumed, so no time here is a measurement."""

import math
from typing import NamedTuple

MATMUL_RATE, MEMORY_RATE = 700e12, 2.7e12  # FLOP/s and bytes/s
ATTENTION_RATE, ATTENTION_BACKWARD_RATE = 400e12, 300e12
LAUNCH_SECONDS = 2e-6
_TILE, _THIN = 128, 64
_NO_KERNEL = (
    "empty",
    "view",
    "as_strided",
    "_reshape_alias",
    "set_",
    "resize_",
    "unfold",
    "record_stream",
    "_local_sc",
)
_ONLY_WRITES = ("copy_", "fill_", "zero_", "scatter_")


class Cost(NamedTuple):
    launches: int = 0
    bytes: int = 0
    flops: float = 0
    seconds: float = 0

    def __add__(self, other):
        return Cost(*map(sum, zip(self, other, strict=True)))


def is_wait(call):
    """Whether the call blocks the host until the GPU has caught up."""
    crosses = call.name == "aten::copy_" and call.inputs[0].is_on_gpu != call.inputs[1].is_on_gpu
    return "_local_scalar" in call.name or (crosses and not call.is_async)


def cost_of(call, keys):
    """Returns a call's kind of work and its cost. A tile of queries attends to `keys` keys on average."""
    operator = call.name.removeprefix("aten::").partition(".")[0]
    if operator.startswith(_NO_KERNEL):
        return None, Cost()
    size = sum(operand.bytes for operand in call.inputs + call.outputs)
    if operator.endswith("_") and operator not in _ONLY_WRITES:
        size += call.inputs[0].bytes  # read, and written again
    if operator in ("mm", "bmm", "addmm", "addmm_", "triton_matmul_then_gate"):
        kind, size, flops, seconds = _matmul(call, operator, size)
    elif operator.startswith("triton_tem"):
        is_backward = "backward" in operator
        kind, flops = "attention", (10 if is_backward else 4) * math.prod(call.inputs[0].shape) * keys
        seconds = flops / (ATTENTION_BACKWARD_RATE if is_backward else ATTENTION_RATE)
    elif operator == "triton_attend_to_cache":
        kind, size, flops, seconds = _step_attention(call, keys)
    else:
        size = _indexed_bytes(call, operator) or size
        kind, flops, seconds = "compiled" if operator.startswith("triton") else "eager", 0, size / MEMORY_RATE
    return kind, Cost(1, size, flops, seconds + LAUNCH_SECONDS)


def _matmul(call, operator, size):
    adds = operator.startswith("add")
    left, right = (operand.shape for operand in call.inputs[adds : adds + 2])
    flops = 2 * math.prod(left) * right[-1]
    in_whole_tiles = flops * math.prod(-(-n // _TILE) * _TILE / n for n in (left[-2], right[-1]) if n > _THIN)
    copied = 2 * call.inputs[0].bytes * (operator == "addmm" and len(call.inputs[0].shape) == 2)  # the addend, first
    seconds = max(in_whole_tiles / MATMUL_RATE, size / MEMORY_RATE) + copied / MEMORY_RATE
    return "thin matmuls" if min(*left[-2:], right[-1]) <= _THIN else "matmuls", size + copied, flops, seconds


def _step_attention(call, keys):
    """Each row reads `keys` keys and values, even those that it shares with other rows, and stores its new ones."""
    q, k, v, out = call.inputs[:4]
    size = q.bytes + out.bytes + (keys + 1) * (k.bytes + v.bytes)
    flops = 4 * math.prod(k.shape) * max(16, q.shape[1] // k.shape[1]) * keys  # the query heads are padded to a tile
    return "attention", size, flops, max(flops / ATTENTION_RATE, size / MEMORY_RATE)


def _indexed_bytes(call, operator):
    """Returns the bytes moved by an indexing operator, which touches only the elements that it indexes."""
    if operator in ("gather", "scatter", "scatter_"):
        return 3 * min(operand.bytes for operand in call.inputs + call.outputs if operand.shape)
    if operator in ("index_select", "index"):
        return 2 * sum(each.bytes for each in (call.inputs[-1], *call.outputs))
    return None
