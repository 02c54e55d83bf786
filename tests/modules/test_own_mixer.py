"""A kind of mixer that the package does not know, in a model with layers of one half and no attention."""

import json
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from tests.support import tiny
from tests.support.running import assert_same_run, column, our_model, overrides, train
from tests.support.sequences import gradients, random_samples, summed_loss
from torchtune_neuron import UserError
from torchtune_neuron.backends import backend_for
from torchtune_neuron.checkpoint.weight_map import Shard, WeightMap
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.forest.forest import build_forest
from torchtune_neuron.generation.answering import complete
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.job.job import prepare
from torchtune_neuron.models.families import FAMILIES, read_architecture
from torchtune_neuron.models.family import Family
from torchtune_neuron.models.hf_config import shared_architecture, with_layers
from torchtune_neuron.modules import TransformerDecoder, local
from torchtune_neuron.modules.block import MIXERS
from torchtune_neuron.modules.cache_size import group_bytes
from torchtune_neuron.modules.linear import add_projections
from torchtune_neuron.modules.mixer import CacheBytes, Mixer, MixerSpec, Projection
from torchtune_neuron.planning.planner import found_dtype, plan_ahead
from torchtune_neuron.training import token_loss

WIDTH = 6
CONFIG = {
    "model_type": "toy", "vocab_size": 331, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1,
    "num_attention_heads": 4, "max_position_embeddings": 512, "initializer_range": 0.2,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class SumSpec(MixerSpec):
    name = "sum"
    width: int

    def projections(self, hidden):
        return {"in_proj": Projection(self.width, hidden), "out_proj": Projection(hidden, self.width)}

    def other_parameters(self, hidden):
        return self.width

    def flops(self, hidden, keys):
        return 2 * self.width

    def kept_bytes(self, hidden, training):
        return 2 * self.width * training.itemsize

    def backward_bytes(self, hidden, training):
        return self.width * training.itemsize

    def cache_bytes(self, hidden, itemsize):
        return CacheBytes(per_token=0, per_sequence=self.width * itemsize)

    def heads(self, hidden):
        return self.width

    def exchanged_numbers(self, hidden, ranks):
        return 2 * self.width


class SumRule:
    """The state is the sum of a token's input and those of all tokens before it."""

    def __call__(self, chunks, x, exits=None):
        places, sizes = torch.arange(chunks.slots.shape[1]), [len(each) for each in chunks.entries]
        is_ancestor = (places <= places[:, None]) & (places[:, None] < chunks.ends[:, None])
        levels = []
        for entries, sums in zip(chunks.entries, (is_ancestor.float() @ x[chunks.slots]).split(sizes), strict=True):
            levels.append((sums + levels[-1][entries, None] if levels else sums).flatten(0, 1))
        states = torch.cat(levels)[chunks.place_of]
        return states, None if exits is None else states[exits]

    def step(self, state, x):
        return state.add_(x).clone()


class RunningSum(Mixer):
    def __init__(self, architecture, spec, index):
        super().__init__()
        add_projections(self, spec.projections(architecture.hidden_size), architecture.init_std)
        self.gain, self.initial = nn.Parameter(torch.full((spec.width,), 0.2)), {"gain": 0.2}

    def forward(self, x, rotation, paths):
        sums = paths.scan(SumRule(), self, self.in_proj(x).flatten(0, 1))
        return self.out_proj((sums * local(self.gain)).sin()).view(x.shape)


def read_toy(config):
    plain = shared_architecture(config)
    whole = replace(plain.layers[0], mixer=SumSpec(width=WIDTH))
    attention = [replace(plain.layers[0], mlp=None)] if config["attends"] else []
    return with_layers(plain, [replace(whole, mlp=None), *attention, replace(whole, mixer=None), whole])


@pytest.fixture(params=[True, False], ids=["with attention", "alone"])
def toy(request, tmp_path, monkeypatch):
    """A model folder. These two table lines are all that the package is told."""
    monkeypatch.setitem(MIXERS, SumSpec, RunningSum)
    monkeypatch.setitem(FAMILIES, "toy", Family("toy", "ToyForCausalLM", read_toy))
    config, folder = CONFIG | {"attends": request.param}, tmp_path / "toy"
    folder.mkdir()
    torch.manual_seed(0)
    model = TransformerDecoder(read_architecture(config))
    shards = {name: Shard.whole(parameter) for name, parameter in model.named_parameters()}
    WeightMap(model).save(folder / "model.safetensors", shards, None, is_main=True)
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    return folder


def test_a_forest_gives_the_gradients_of_each_sequence_alone(toy, monkeypatch):
    model, samples = our_model(toy), random_samples(1, longest=150)  # longer than a chunk
    assert model.architecture.parameters == sum(each.numel() for each in model.parameters())
    found = gradients(model, token_loss(model, build_forest(samples)))
    assert found.keys() == dict(model.named_parameters()).keys()  # so a missing half leaves no unused norm
    monkeypatch.setattr(SumRule, "__call__", lambda self, chunks, x: (x.cumsum(0), None))
    torch.testing.assert_close(found, gradients(model, summed_loss(model, samples)), atol=1e-3, rtol=1e-3)


def test_a_run_that_shares_prefixes_equals_one_that_does_not(toy, chats, tmp_path):
    job = {"model": toy, "dataset": chats, "max_steps": 3}
    lines = train(tmp_path / "tree", **job, packing="tree", activation_checkpointing="selective")
    train(tmp_path / "none", **job, packing="none")
    assert column(lines)[-1] < column(lines)[0]
    assert_same_run(tmp_path / "tree", tmp_path / "none", tolerance=1e-3)


def test_the_plan_counts_its_flops_and_memory(toy, chats, monkeypatch):
    def plan():
        settings = {"model": toy, "dataset": chats, "activation_checkpointing": False, "tokens_per_pass": 512}
        config, backend = load_config(DistributedConfig, None, overrides(settings)), backend_for("cpu")
        return plan_ahead(prepare(config, found_dtype(config, backend)), backend, 1)

    plans, extra = [], 10**7
    for times in (1, 2):
        monkeypatch.setattr(SumSpec, "flops", lambda *_, times=times: times * extra)
        monkeypatch.setattr(SumSpec, "kept_bytes", lambda *_, times=times: times * extra)
        plans.append(plan())
    less, more = plans
    # Two layers have the mixer, and backward takes twice the FLOPs of forward.
    assert more.flops - less.flops == pytest.approx(2 * 3 * extra * less.tokens_computed, rel=0.01)
    assert more.memory.peak - less.memory.peak == pytest.approx(2 * extra * less.memory_inputs.tokens, rel=0.01)

    architecture = less.memory_inputs.architecture
    with_state = group_bytes(architecture, 4, 5, 0, 10, 10)
    monkeypatch.setattr(SumSpec, "cache_bytes", lambda *_: CacheBytes(0, 0))
    assert with_state - group_bytes(architecture, 4, 5, 0, 10, 10) == 2 * 5 * WIDTH * 4


def test_sampling_equals_a_forward_pass_without_a_cache(toy):
    loaded, model = SavedModel(str(toy)).load("cpu", "fp32"), our_model(toy)
    prompts, known = [[*range(5, 17), 40], [*range(5, 17), 41, 42], [99]], loaded.chat_format.tokenizer.vocab_size
    for prompt, completion in zip(prompts, complete(loaded, prompts, [12, 5, 9]), strict=True):
        logits = model(torch.tensor([prompt + completion.tokens]))[0, len(prompt) - 1 : -1, :known]
        assert len(completion.tokens) > 3
        assert completion.tokens == logits.argmax(1).tolist()


def test_a_kind_that_is_not_in_the_table_is_refused():
    with pytest.raises(UserError, match="Layer 0 has an unknown kind of mixer, SumSpec"):
        TransformerDecoder(read_toy(CONFIG | {"attends": False}))


def test_a_kind_must_state_every_cost():
    methods = {name: value for name, value in vars(SumSpec).items() if name in MixerSpec.__abstractmethods__}
    del methods["flops"]
    with pytest.raises(TypeError, match="flops"):
        type("Free", (MixerSpec,), methods)()
