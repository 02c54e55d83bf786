"""Runs a recipe on a simulated GPU without data, and counts the work of each step."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from operator import sub
from statistics import fmean
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.simulated_gpu import device, kernels
from tests.support.simulated_gpu.graphs import Graph
from tests.support.simulated_gpu.time_model import MEMORY_RATE, Cost, cost_of, is_wait
from torchtune_neuron.backends import backend_for
from torchtune_neuron.checkpoint.building import build_model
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
from torchtune_neuron.modules.lora import apply_lora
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
        compiled = counters["stats"]["unique_graphs"]  # step 1 also counts the validation before it
        step = next(remaining)
        while step:
            steps.append(counts := StepCounts(0, [], 0, 0, []))
            torch.cuda.reset_peak_memory_stats()
            with device.recording() as counts.calls:
                yield step
                counts.tokens, step = step.record["tokens_trained"] // ranks, next(remaining, None)
            counts.graphs, compiled = counters["stats"]["unique_graphs"] - compiled, counters["stats"]["unique_graphs"]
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
            (Run, "require_weights", mock.Mock()),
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


@dataclass
class BurstCounts:
    """Counts for the decoding steps between two reads by the host."""

    steps: int
    keys: float  # that a row attends to, on average
    graphs: int  # newly compiled
    recordings: int
    replays: int
    calls: list[device.Call]

    @property
    def waits(self):
        return sum(map(is_wait, self.calls))

    def costs(self):
        """Returns the costs of all the steps, by kind of work."""
        costs = defaultdict(Cost)
        for kind, cost in (cost_of(call, self.keys) for call in self.calls):
            if kind:
                costs[kind] += cost
        return dict(costs)


@dataclass
class DecodingCounts:
    weight_bytes: int
    bytes_per_key: int  # in all layers
    bursts: list[BurstCounts]
    graph_breaks: list[str]

    def least_seconds(self, burst, rows):
        """Returns the time to read the weights and the live cache once for each step."""
        return burst.steps * (self.weight_bytes + rows * burst.keys * self.bytes_per_key) / MEMORY_RATE


def count_decoding(builder, requests, layers=None, lora=None):
    """Counts the decoding of these requests in bf16. Their prompts are not computed."""
    backend, bursts, advance = backend_for("cuda"), [], Decoding.advance
    backend.start(with_process_group=False)
    source = SimpleNamespace(
        build=Component(f"torchtune_neuron.models.{builder}", {"num_hidden_layers": layers} if layers else {})
    )
    with torch.device("meta"):
        model = build_model(source, torch.bfloat16, None, frozen=True)
    if lora:
        apply_lora(model, lora)
    backend.allocate(model.eval().requires_grad_(False))
    backend.tune(model, backend.tuned_classes(is_compiled=False))

    def totals():
        return counters["stats"]["unique_graphs"], Graph.recorded, Graph.replayed

    def counted(decoding):
        before, running = totals(), decoding._cache.sequences
        keys = fmean(len(sequence.group.prompt) + len(sequence.tokens) for sequence in running)
        with device.recording() as calls:
            tokens = advance(decoding)
        steps = max(Counter(token[:2] for token in tokens).values())
        bursts.append(BurstCounts(steps, keys + (steps - 1) / 2, *map(sub, totals(), before), calls))
        return tokens

    with (
        mock.patch.object(Decoding, "advance", counted),
        # A GPU without data samples no real tokens, and can compare no results.
        mock.patch.object(torch.Tensor, "tolist", _zeros_if_on_gpu),
        mock.patch("torchtune_neuron.backends.gpu.require_agreement"),
        mock.patch("torchtune_neuron.generation.replaying._matches", return_value=True),
        mock.patch("torchtune_neuron.generation.replaying._agrees", return_value=True),
        mock.patch.object(backend, "attention", return_value=lambda q, k, v, layer: q),
    ):
        Sampler(SamplingModel(model, backend, frozenset([1]), model.architecture.vocab_size, str), 1 << 35).complete(
            requests
        )
    architecture = model.architecture
    per_key = sum(spec.cache_bytes(architecture.hidden_size, 2).per_token for spec in architecture.attentions)
    return DecodingCounts(
        sum(weight.nbytes for weight in model.parameters()), per_key, bursts, list(counters["graph_break"])
    )


def distinct_requests(rows, keys):
    """Returns requests that share nothing, and whose second burst of steps attends to about `keys` keys a row."""
    return [Request([row] * (keys - 24), 33, [row], Sampling(temperature=1.0)) for row in range(rows)]


def _zeros_if_on_gpu(tensor, tolist=torch.Tensor.tolist):
    return tolist(tensor.cpu().zero_() if tensor.is_cuda else tensor)


def _in_phase(name, function):
    def call(*arguments):
        device.log(f"phase {name}")
        return function(*arguments)

    return call
