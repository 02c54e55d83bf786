"""Backends that make their device's choices, but compute on the CPU."""

from types import SimpleNamespace

import torch

from torchtune_neuron.backends import CUDA, XLA, Backend, Neuron
from torchtune_neuron.modules.attention.dense import CausalAttention


class _OnCPU:
    process_group = "gloo"
    compiles_by_default = False

    def local_devices(self):
        return 1

    def memory(self):
        return None

    def peak_memory(self):
        return 0

    def configure_environment(self, processes): ...

    def start(self, *, with_process_group, **rendezvous):
        self.device = torch.device("cpu")
        if with_process_group:
            torch.distributed.init_process_group("gloo")


class NeuronOnCPU(_OnCPU, Neuron):
    fallbacks = Backend.fallbacks


class XLAOnCPU(_OnCPU, XLA):
    fallbacks, compilations, recompute = Backend.fallbacks, Backend.compilations, Backend.recompute
    seed, flush = Backend.seed, Backend.flush


class CUDAOnCPU(_OnCPU, CUDA):
    """For memory tests only. It ignores the trees, but its flash kernel keeps as much as FlexAttention does."""

    def attention(self, forest, dtype, *models):
        causal = CausalAttention(forest.positions)
        if not self._takes_flex(dtype, *models, width=forest.tokens.shape[1], is_tree=not forest.is_causal):
            return causal

        def with_grouped_heads(q, k, v, layer):
            read = {name: getattr(layer, name) for name in ("window", "cap", "scale", "sinks", "sees_ahead")}
            return causal(q, k, v, SimpleNamespace(**read, repeats_kv_heads=False))

        return with_grouped_heads
