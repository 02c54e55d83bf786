"""CUDA graphs for the simulated GPU.

As on a real one, a recording has no effect, and a replay runs the same kernels on the same memory, with no Python of
the recorded function. So a number, a shape or a tensor that the function would now choose differently stays as it was.
"""

import ctypes
import warnings
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

_watchers = []  # the innermost is the last


def install(*, computes):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    for launcher in (CachingAutotuner, InterpretedFunction, JITFunction):
        launcher.run = _recordable(launcher.run)
    Graph.computes, torch.cuda.CUDAGraph = computes, Graph
    torch.cuda.get_sync_debug_mode = lambda: 0
    torch.cuda.set_sync_debug_mode = lambda mode: _Watcher(None).start() if mode else _watchers[-1].stop()


def _recordable(launch):
    """Makes a function that launches a kernel a node of any graph that is being recorded."""

    def call(*arguments, **named):
        if not (_watchers and _get_current_dispatch_mode()):  # one launcher may call another
            return launch(*arguments, **named)
        with _disable_current_modes():
            if graph := _watchers[-1].graph:
                graph.add(partial(launch, *arguments, **named), written=arguments)
            return launch(*arguments, **named)

    return call


class Graph:
    computes = True
    recorded = replayed = 0  # counts for all graphs

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._nodes, self._overwritten = [], []
        _Watcher(self).start()

    def add(self, node, written):
        self._nodes.append(node)
        for tensor in _tensors(written) if self.computes else ():
            storage = tensor.untyped_storage()  # its address is the host's
            self._overwritten.append((storage, ctypes.string_at(storage.data_ptr(), storage.nbytes())))

    def capture_end(self):
        _watchers[-1].stop()
        while self._overwritten:
            storage, content = self._overwritten.pop()
            ctypes.memmove(storage.data_ptr(), content, len(content))
        Graph.recorded += 1

    def replay(self):
        Graph.replayed += 1
        for node in self._nodes:
            node()

    def pool(self):
        return None


class _Watcher(TorchDispatchMode):
    """Records operators in a graph, or without one only warns of waits, as `set_sync_debug_mode` does."""

    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def start(self):
        _watchers.append(self.__enter__())

    def stop(self):
        _watchers.pop().__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        named = named or {}
        if operator.namespace == "torchtune_neuron":  # these are written in Python, which a replay does not run
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **named)
        schema, inputs = operator._schema, _tensors((arguments, named))
        given = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | named
        written = [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        if self.graph and written:
            self.graph.add(partial(operator, *arguments, **named), written)
        result = operator(*arguments, **named)
        if any(tensor.is_cuda for tensor in inputs + _tensors(result)):
            self._check_for_a_wait(operator, given, inputs + _tensors(result))
        # The operator's schema does not tell: `reshape` and `contiguous` count as views, even when they copy.
        is_view = any(torch._C._is_alias_of(output, source) for output in _tensors(result) for source in inputs)
        if self.graph and not (written or is_view or "empty" in operator.name()):
            self.graph.add(partial(_again, operator, arguments, named, _tensors(result)), ())
        return result

    def _check_for_a_wait(self, operator, given, tensors):
        crosses = any(tensor.is_cpu and (tensor.dim() or "copy" in operator.name()) for tensor in tensors)
        if crosses or operator is torch.ops.aten._local_scalar_dense.default:
            if self.graph:
                raise RuntimeError(f"{operator} is not permitted when a stream is capturing")
            if not given.get("non_blocking"):
                warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def _again(operator, arguments, named, outputs):
    results = _tensors(operator(*arguments, **named))
    for output, result in zip(outputs, results, strict=True) if Graph.computes else ():
        output.copy_(result)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
