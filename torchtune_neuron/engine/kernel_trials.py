"""What a job compares before its first step: a pass over each of its models' probes, and an optimizer update."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from torchtune_neuron.backends import Backend
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config.schema import OptimizerSection
from torchtune_neuron.config.typed import with_values
from torchtune_neuron.engine.assembly import assemble, compile_and_recompute
from torchtune_neuron.engine.objectives import token_loss
from torchtune_neuron.forest import Forest
from torchtune_neuron.job.job import Job
from torchtune_neuron.job.precision import PRECISIONS
from torchtune_neuron.kernel_check.comparison import Trial, condensed
from torchtune_neuron.kernel_check.probe import fill_probe, probe_architecture, probe_samples, with_probe_span
from torchtune_neuron.modules import Architecture, TargetLogits, TransformerDecoder
from torchtune_neuron.optim.adamw import AdamW
from torchtune_neuron.parallel.forests import forest_on_device
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.parallel.placement import Placement
from torchtune_neuron.planning.plan import Plan

_ASSUMED_MEMORY = 8 << 30  # of a device that cannot be asked
_NO_DROPS = 1e-12  # dropout's code runs, but drops nothing, since a compiled program draws other random numbers
_MOST_UPDATED = 1 << 24


def trials_of(job: Job, plan: Plan) -> Iterator[Trial]:
    precision = PRECISIONS[job.config.dtype]
    for source, is_frozen in ((job.base, False), *((frozen, True) for frozen in job.frozen_models.values())):
        probe = source.resembling(probe_architecture(source.architecture, plan.budget or _ASSUMED_MEMORY))
        yield Trial(partial(_pass, job, plan, probe, is_frozen), precision.computed)
    section = job.config.optimizer
    if plan.compile and isinstance(section, OptimizerSection) and not plan.memory_inputs.cpu_offload:
        dtype = torch.float32 if job.lora_spec else precision.trained
        yield Trial(partial(_update, section, job.base.architecture, dtype), dtype)


def _pass(
    job: Job, plan: Plan, probe: ModelSource, is_frozen: bool, backend: Backend, in_fp32: bool
) -> dict[str, Tensor]:
    """Returns the loss and the gradients of one pass."""
    model = _model(job, plan, probe, is_frozen, backend, in_fp32)
    forest, results = _forest(plan, model, backend), {}

    def keep(name: str, parameter: nn.Parameter) -> None:
        assert parameter.grad is not None
        results[f"the gradient of {name}"], parameter.grad = condensed(parameter.grad), None

    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(partial(keep, name))
    with torch.set_grad_enabled(not is_frozen):
        if model.architecture.head.writes_text:
            loss = token_loss(model, forest)
        else:
            loss = (model(forest, TargetLogits.scores).square() * forest.targets.weight).sum()
    if not is_frozen:
        loss.backward()
    return {"the loss": condensed(loss)} | results


def _model(
    job: Job, plan: Plan, probe: ModelSource, is_frozen: bool, backend: Backend, in_fp32: bool
) -> TransformerDecoder:
    """Builds a probe in the way that the real model is built, but whole, and without the user's own modules."""
    plan = replace(plan, mesh=MeshShape(), compile=plan.compile and not backend.is_plain)
    config = with_values(plan.render(job.config), {"modules": {}})
    lora_spec = None if is_frozen else job.lora_spec
    if lora_spec:
        lora_spec = replace(lora_spec, dropout=min(lora_spec.dropout, _NO_DROPS), tokens=())
    model = assemble(probe, config, plan, lora_spec, frozen=is_frozen).train(not is_frozen)
    backend.allocate(model)
    model.tie_weights()
    fill_probe(model)
    if in_fp32:
        model.float().compute_dtype = None
    compile_and_recompute(model, config, plan, backend, fp8=job.fp8 and not in_fp32)
    return model


def _forest(plan: Plan, model: TransformerDecoder, backend: Backend) -> Forest:
    """Builds the probe's forest.

    For the tuned kernels it is padded to the size of a real pass, because the compiler tunes its programs for the
    first size that it sees.
    """
    packer, shape = replace(plan.packer, data_ranks=1), plan.packer.shape
    longest = min(packer.max_seq_len, shape.slots, shape.targets + 1) if shape else packer.max_seq_len
    samples = probe_samples(model.architecture, longest)
    if shape:
        samples = packer.pack(samples).passes[0]
    if backend.is_plain:
        packer = replace(packer, shape=None, most_runs=None)
    else:
        mesh = plan.mesh
        usual = plan.tokens_computed // max(1, plan.steps * plan.passes * mesh.data_ranks * mesh.tensor * mesh.context)
        usual = min(usual, packer.tokens_per_pass, backend.largest_useful_pass)
        packer = replace(packer, fewest_slots=max(packer.fewest_slots, usual))
    placement = Placement(backend, MeshShape())
    forest = with_probe_span(packer.forest(samples))
    return forest_on_device([forest], placement, [model.architecture], model.layer_dtype, packer.most_runs)


def _update(
    section: OptimizerSection, model: Architecture, dtype: torch.dtype, backend: Backend, in_fp32: bool
) -> dict[str, Tensor]:
    """Returns a matrix after two steps of AdamW from zero, so that its values are the update itself."""
    rows, columns = max(model.projections.values())
    shape, dtype = (min(rows, _MOST_UPDATED // columns), columns), torch.float32 if in_fp32 else dtype
    weight = nn.Parameter(torch.zeros(shape, dtype=dtype, device=backend.device))
    section = replace(section, lr=1.0, state_bits=None if in_fp32 else section.state_bits)
    optimizer = AdamW({"weight": weight}, {}, section, Placement(backend, MeshShape()), 0, not backend.is_plain)
    for step, frequency in enumerate((0.7, 1.3), 1):
        gradient = torch.arange(weight.numel(), device=backend.device).remainder(1009).mul(frequency).cos()
        weight.grad = gradient.bfloat16().to(dtype).view(shape)
        optimizer.begin(step, 1.0, None)
        optimizer.update(["weight"])
    return {"AdamW's update": condensed(weight)}
