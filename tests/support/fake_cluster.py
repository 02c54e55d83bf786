"""Runs one rank of a job of any size, in a process group without peers, optionally on tensors without data."""

import json
import random
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support import tiny
from tests.support.running import overrides
from tests.support.stand_ins import CUDAOnCPU, NeuronOnCPU
from torchtune_neuron.backends import BACKENDS
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.config.component import Component
from torchtune_neuron.engine import Engine
from torchtune_neuron.engine.assembly import assemble
from torchtune_neuron.parallel import experts
from torchtune_neuron.parallel.processes import forget_meshes
from torchtune_neuron.training import Run, token_loss
from torchtune_neuron.utils.host_group import HostGroup

_NO_TRANSFERS = {"isend": lambda *arguments: SimpleNamespace(wait=lambda: None), "recv": lambda *arguments: None}


def weightless_model(folder, builder, **changes):
    """Writes a model folder with a builder's config.json and a tokenizer, but no weights."""
    with torch.device("meta"):
        config = Component(f"torchtune_neuron.models.{builder}", changes)().architecture.hf_config
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    assert tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size() <= config["vocab_size"]
    return folder


def token_rows(path, count, slots):
    """Writes rows that share no prefix and train on every token."""
    draw = random.Random(0)
    rows = [{"input_ids": [index % 300, *draw.choices(range(300), k=slots)]} for index in range(count)]
    return tiny.write_rows(path, rows)


class Tracker(MemTracker):
    """torch's memory tracker without its per-module statistics, which fail on frozen weights or a second pass."""

    def _skip(self, *arguments): ...

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = _skip


class Rank:
    """One rank's model and engine. Its weights are never loaded, so only sizes, shapes and calls are meaningful."""

    def __init__(self, run, mode):
        self.run, self._mode = run, mode
        self._batch, runtime = run.training_batch(run.batches.batch(1).samples), run.runtime
        forests = list(runtime.forests(self._batch))
        runtime.forests = lambda batch: iter(forests)
        self.model = self._placed(assemble(run.job.base, run.config, run.plan, run.job.lora_spec, run.job.selection))
        frozen = (assemble(source, run.config, run.plan, frozen=True) for source in run.job.frozen_models.values())
        self.frozen_models, self.objective = [self._placed(model.eval()) for model in frozen], token_loss
        with mode:
            self._engine = Engine(runtime, self.model)
            self.optimizer = self._engine.optimizer

    def _placed(self, model):
        with mock.patch.object(model, "_apply"):
            self.run.place(model)
        with self._mode:
            model.to_empty(device="cpu")
            model.tie_weights()
        return model

    def step(self, watching=None):
        with self._mode, watching or nullcontext():
            step = self._engine.step(self._batch, number=1)
            for forest in step.passes():
                step.backward(self.objective(self.model, forest))
            step.update()
        return step

    def peak_memory(self):
        """Returns the peak memory of a step, according to torch's tracker."""
        if self.run.plan.mesh.tensor > 1:
            self.step()  # DTensor first runs each new operator on unsharded fake tensors, which would count
        tracker = Tracker()
        state = [tensor for kind in self.optimizer.state.values() for tensor in kind.values()]
        frozen = [weight for model in self.frozen_models for weight in model.parameters()]
        with self._mode:
            tracker.track_external(*self.model.parameters(), *frozen, *state)
        self.step(tracker)
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def _even_shares(choices, ends, group):
    shares = [choices.numel() // group.size] * group.size
    return shares, shares, choices.flatten().clone()


@contextmanager
def first_run(output, ranks=1, *, rank=0, file=None, schema=DistributedConfig, transfers=_NO_TRANSFERS, **settings):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(BACKENDS, cuda=CUDAOnCPU, neuron=NeuronOnCPU))
        stack.enter_context(mock.patch("torchtune_neuron.training.run.require_disk_space"))
        if ranks > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
            stack.callback(dist.destroy_process_group)
            stack.callback(forget_meshes)
            # No peer sends anything, so every process plans for itself, and tokens are split evenly among experts.
            stack.enter_context(mock.patch.object(HostGroup, "is_main", True))
            stack.enter_context(mock.patch.multiple(dist, **transfers))
            stack.enter_context(mock.patch.object(experts, "_row_counts", _even_shares))
        config = load_config(schema, file, overrides({"output_dir": output, **settings}))
        run = stack.enter_context(Run(config))
        if run.config.packing == "tree" and run.backend.is_static:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # under a mask, Neuron builds every score
        yield run


@contextmanager
def first_rank(output, ranks=1, *, fake=True, **settings):
    with first_run(output, ranks, **settings) as run:
        yield Rank(run, FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext())
