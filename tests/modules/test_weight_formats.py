"""A weight format that is defined outside the package trains, plans, shards, merges and samples."""

import json

import pytest
import torch

from tests.support.peft_checks import assert_all_agree, with_adapter
from tests.support.running import overrides, their_model, train
from torchtune_neuron import Engine, UserError
from torchtune_neuron.backends import backend_for
from torchtune_neuron.checkpoint.adapted_weights import AdaptedWeights
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.generation.answering import complete
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.job.job import prepare
from torchtune_neuron.modules.formats.table import FORMATS
from torchtune_neuron.modules.formats.weight_format import WeightFormat
from torchtune_neuron.modules.lora import LoRASpec, apply_lora
from torchtune_neuron.parallel.experts import is_sharded_by_expert
from torchtune_neuron.parallel.mesh import tensor_degrees
from torchtune_neuron.parallel.tensor import sharded_dims
from torchtune_neuron.planning.planner import plan_ahead
from torchtune_neuron.utils.hub import ModelFiles

BLOCK, LEVELS = 8, 7  # so coarse that no test could mistake the result for the plain weight


class Int8(WeightFormat):
    """A signed byte for each weight, and a step size for each block."""

    name = "int8"

    def empty(self, weight):
        rows, columns = weight.shape
        return {
            "integers": weight.new_empty(rows, columns, dtype=torch.int8),
            "steps": weight.new_empty(rows, columns // self.block_size(columns), dtype=torch.float32),
        }

    def block_size(self, columns):
        return BLOCK

    def encode(self, name, weight, block_size):
        blocks = weight.float().unflatten(1, (-1, block_size))
        steps = blocks.abs().amax(-1) / LEVELS
        return steps if name == "steps" else (blocks / steps[..., None]).round().to(torch.int8).flatten(1)

    def matrix(self, stored, dtype):
        integers, steps = stored
        return (integers.unflatten(1, (steps.shape[1], -1)) * steps[..., None]).flatten(1).to(dtype)


class Int8ByRow(Int8):
    name = "int8_by_row"

    def block_size(self, columns):
        return columns


@pytest.fixture(autouse=True)
def _toy_formats(monkeypatch):
    for kind in (Int8, Int8ByRow):
        monkeypatch.setitem(FORMATS, kind.name, kind())


def rounded(model):
    """Rounds the projections of a transformers model in the way that `Int8` should."""
    for name, weight in model.named_parameters():
        if name.removesuffix(".weight").endswith("_proj"):
            blocks = weight.data.reshape(-1, BLOCK)
            steps = blocks.abs().amax(1, keepdim=True) / LEVELS
            weight.data = ((blocks / steps).round() * steps).view(weight.shape)
    return model


def config_of(**settings):
    return load_config(DistributedConfig, None, overrides(settings))


@pytest.mark.parametrize(("family", "options"), [("llama", {"dora": True}), ("gpt_oss", {})])
def test_a_new_format_trains_merges_and_samples_as_peft_does(model_of, chats, tmp_path, family, options):
    lora = {"rank": 4, "quantize_base": "int8", **options}
    settings = {"model": model_of(family), "dataset": chats, "dataset_val": 0.2, "lora": lora}
    train(tmp_path, **settings)
    assert json.loads((tmp_path / "adapter/adapter_base.json").read_text())["quantize_base"] == "int8"
    assert_all_agree(rounded(their_model(model_of(family))), tmp_path, settings)

    loaded, prompt = SavedModel(str(tmp_path / "adapter")).load("cpu", "fp32"), [*range(5, 17)]
    theirs = with_adapter(rounded(their_model(model_of(family))), tmp_path / "adapter")
    (completion,) = complete(loaded, [prompt], [8])
    logits = theirs(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
    assert completion.tokens == logits[:, : loaded.chat_format.tokenizer.vocab_size].argmax(1).tolist()


def test_the_plan_counts_the_bytes_that_a_format_stores(model_of, chats):
    planned, held = {}, {}
    for name in ("plain", "int8"):
        lora = {"rank": 4, "quantize_base": name}
        prepared = prepare(config_of(model=model_of("llama"), dataset=chats, lora=lora))
        planned[name] = plan_ahead(prepared, backend_for("cpu"), 1).memory.weights
        with Engine.open(str(model_of("llama")), lora=lora, dtype="fp32", device="cpu") as engine:
            held[name] = sum(each.nbytes for each in engine.model.parameters())
    assert held["int8"] < held["plain"]
    assert planned["plain"] - planned["int8"] == pytest.approx(held["plain"] - held["int8"], rel=0.02)


def test_tensor_parallelism_cuts_a_formats_rows_only_between_blocks(model_of, chats):
    base = ModelSource(ModelFiles.find(str(model_of("llama"))))
    for name, degrees in (("int8", [1, 2]), ("int8_by_row", [1])):
        config = config_of(model=model_of("llama"), dataset=chats, lora={"quantize_base": name})
        assert tensor_degrees(config, base.architecture, 2) == degrees

    model, lora_spec = base.build(), LoRASpec(rank=2, alpha=2, targets=(), base_format=Int8())
    apply_lora(model, lora_spec)
    dims, read = sharded_dims(model, 2), AdaptedWeights(base, lora_spec, None).read
    for kind in ("integers", "steps"):
        assert dims[model.get_parameter(f"layers.0.mlp.up_proj.{kind}")] == 0
        assert dims[model.get_parameter(f"layers.0.mlp.down_proj.{kind}")] == 1
        whole = read(name := f"model.layers.0.mlp.down_proj.{kind}")
        region = slice(3, 9), slice(whole.shape[1] // 2, whole.shape[1])
        assert read(name, region).equal(whole[region])


def test_expert_parallelism_shards_a_formats_tensors_but_not_the_adapters(model_of):
    model = ModelSource(ModelFiles.find(str(model_of("gpt_oss")))).build()
    apply_lora(model, LoRASpec(rank=2, alpha=2, targets=("experts",), base_format=Int8()))
    dealt = {name.rpartition(".")[2] for name, _ in model.named_parameters() if is_sharded_by_expert(name)}
    assert dealt == {"integers", "steps", "bias"}


def test_an_unknown_format_is_refused_in_a_config_and_in_an_adapter(model_of, chats, tmp_path, monkeypatch):
    settings = {"model": model_of("llama"), "dataset": chats, "max_steps": 1}
    train(tmp_path / "run", **settings, lora={"quantize_base": "int8", "merge": False})
    monkeypatch.delitem(FORMATS, "int8")
    with pytest.raises(UserError, match=r"lora\.quantize_base is 'int8', which is not a known weight format.*nf4"):
        train(tmp_path / "other", **settings, lora={"quantize_base": "int8"})
    with pytest.raises(UserError, match=r"adapter_base\.json is 'int8', which is not a known weight format"):
        SavedModel(str(tmp_path / "run/adapter"))
