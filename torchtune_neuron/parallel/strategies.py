"""The placement for each strategy. Only the one in use is imported."""

from torchtune_neuron.backends.backend import Backend, Strategy
from torchtune_neuron.config.schema import Config, parallel_of
from torchtune_neuron.parallel.mesh import MeshShape, rank_table
from torchtune_neuron.parallel.placement import Placement


def placement_for(strategy: Strategy, backend: Backend, mesh: MeshShape, config: Config) -> Placement:
    ranks = rank_table(mesh, config.hardware.topology)
    if parallel_of(config).cpu_offload and backend.offloads_well and mesh.devices == 1:
        from torchtune_neuron.parallel.offload.placement import OffloadPlacement

        return OffloadPlacement(backend, mesh)
    if strategy == "fsdp":
        from torchtune_neuron.parallel.fsdp import FSDPPlacement
        from torchtune_neuron.parallel.pipeline import PipelinePlacement

        return (PipelinePlacement if mesh.pipeline > 1 else FSDPPlacement)(backend, mesh, ranks, parallel_of(config))
    if strategy == "spmd":
        from torchtune_neuron.parallel.spmd import SPMDPlacement

        return SPMDPlacement(backend, mesh)
    if strategy == "zero1":
        from torchtune_neuron.parallel.zero1 import Zero1Placement

        return Zero1Placement(backend, mesh, ranks)
    return Placement(backend, mesh)
