"""Runs a recipe on a simulated GPU without data, and counts the work of each step."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.simulated_gpu import device, kernels
from tests.support.simulated_gpu.time_model import Cost, cost_of, is_wait
from torchtune_neuron.backends import backend_for
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.cli import main
from torchtune_neuron.config.component import Component
from torchtune_neuron.engine import trained_tokens
from torchtune_neuron.generation.decoding import Decoding
from torchtune_neuron.generation.request import Request, SamplingModel
from torchtune_neuron.generation.sampler import Sampler
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.attention.flex import TILE
from torchtune_neuron.training import Run, Step, Trainer


@dataclass
class StepCounts:
    """Counts from the start of a step to the start of the next, so they include logging and any validation."""

    graphs: int  # newly compiled
    slots: list[int]  # of each pass
    tokens: int
    peak: int
    calls: list[device.Call]

    @property
    def waits(self):
        return sum(map(is_wait, self.calls))

    def costs(self, row_length):
        """Returns the costs by phase and kind of work, for rows of one length that share no prefix."""
        costs, phase = defaultdict(Cost), None
        for call in self.calls:
            if call.name.startswith("phase "):
                phase = call.name.removeprefix("phase ")
            elif (priced := cost_of(call, (row_length + TILE) / 2))[0]:
                costs[phase, priced[0]] += priced[1]
        return dict(costs)


@dataclass
class RunCounts:
    plan: dict
    steps: list[StepCounts]
    graph_breaks: list[str]
    shared_memory: list[tuple[str, int]]


def count_run(arguments, ranks=1, compiles=None):
    """Counts `tune run` with these arguments, as rank 0 of `ranks`. Kernels that match `compiles` are compiled."""
    steps, plans = [], []
    passes, trainer_steps = Step.passes, Trainer.steps

    def counted_steps(trainer):
        plans.append(trainer._run.plan.to_json(trainer._run.config))
        remaining = trainer_steps(trainer)
        step = next(remaining)
        while step:
            steps.append(counts := StepCounts(-counters["stats"]["unique_graphs"], [], 0, 0, []))
            torch.cuda.reset_peak_memory_stats()
            with device.recording() as counts.calls:
                yield step
                counts.tokens, step = step.record["tokens_trained"] // ranks, next(remaining, None)
            counts.graphs += counters["stats"]["unique_graphs"]
            counts.peak = torch.cuda.max_memory_allocated()

    def noted_passes(step):
        device.log("phase rest")
        for forest in passes(step):
            steps[-1].slots.append(forest.tokens.numel())
            device.log("phase layers")
            yield forest
            device.log("phase rest")

    with ExitStack() as stack:
        if ranks > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        for owner, name, replacement in (
            (Trainer, "steps", counted_steps),
            (Step, "passes", noted_passes),
            (Step, "backward", _in_phase("layers", Step.backward)),
            (TransformerDecoder, "_target_logits", _in_phase("head", TransformerDecoder._target_logits)),
            # There are no weights to read or to write.
            (Run, "load_weights", mock.Mock()),
            (ModelSource, "stored", mock.Mock()),
            (ModelSource, "weight_size", lambda source: 0.02),
            (trained_tokens, "untrained_tokens", lambda *arguments: []),
            (Trainer, "finish", mock.Mock()),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.enter_context(mock.patch("torchtune_neuron.training.run.require_disk_space"))
        main(["run", *map(str, arguments)])
    needs = kernels.shared_memory(compiles) if compiles else []
    return RunCounts(plans[0], steps, list(counters["graph_break"]), needs)


def count_decoding(builder):
    """Returns the new graphs, waits and matmul shapes of each burst of tokens between two reads by the host."""
    backend, bursts, advance = backend_for("cuda"), [], Decoding.advance
    backend.start(with_process_group=False)
    with torch.device("meta"):
        model = Component(f"torchtune_neuron.models.{builder}", {"num_hidden_layers": 4})().bfloat16()
    model.to_empty(device=backend.device).requires_grad_(False)

    def counted(decoding):
        before = counters["stats"]["unique_graphs"]
        with device.recording() as calls:
            tokens = advance(decoding)
        matmuls = frozenset(str(call.inputs) for call in calls if call.name.startswith(("aten::mm", "aten::bmm")))
        assert matmuls
        bursts.append((counters["stats"]["unique_graphs"] - before, sum(map(is_wait, calls)), matmuls))
        return tokens

    sampling = Sampling(temperature=1.0, top_p=0.9)
    requests = [Request([7] * (50 + 9 * n) + [n], 20 + 10 * n, range(4), sampling) for n in range(6)]
    # A GPU without data samples no real tokens.
    with mock.patch.object(Decoding, "advance", counted), mock.patch.object(torch.Tensor, "tolist", _zeros_if_on_gpu):
        Sampler(SamplingModel(model, backend, frozenset(), 1000, str), 1 << 30).complete(requests)
    return bursts


def _zeros_if_on_gpu(tensor, tolist=torch.Tensor.tolist):
    return tolist(tensor.cpu().zero_() if tensor.is_cuda else tensor)


def _in_phase(name, function):
    def call(*arguments):
        device.log(f"phase {name}")
        return function(*arguments)

    return call
