"""An output head defined outside the package, and the copies of a `ModelSource` that change its head or vocabulary."""

import json
from dataclasses import dataclass, replace

import pytest

from tests.support.curves import blank_curves
from tests.support.running import overrides, tensors
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config import RewardModelConfig, load_config
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.models.heads import HEADS
from torchtune_neuron.models.names import EMBEDDING, HEAD, PEFT_PREFIX
from torchtune_neuron.modules.head import Head
from torchtune_neuron.training.recipe import find_recipe, load_recipe
from torchtune_neuron.utils.hub import ModelFiles


class RatingHead(Head):
    name, description, writes_text = "rating", "a rating model", False
    peft_task, pipeline_tag, layer = "TOKEN_CLS", "token-classification", "ratings"

    def outputs(self, vocab_size):
        return 3

    def config_keys(self, model_type):
        return {"architectures": ["LlamaForRating"]}

    @classmethod
    def of_config(cls, config):
        return cls() if config.get("architectures") == ["LlamaForRating"] else None


@dataclass(kw_only=True)
class RatingConfig(RewardModelConfig):
    def training_method(self):
        return replace(super().training_method(), head="rating")


@pytest.mark.parametrize("lora", [False, True])
def test_a_registered_head_trains_saves_and_loads(model_of, pairs, tmp_path, monkeypatch, lora):
    monkeypatch.setitem(HEADS, "rating", RatingHead)
    settings = {"model": model_of(), "dataset": pairs, "output_dir": tmp_path, "max_steps": 2, "lora": lora}
    with blank_curves():
        load_recipe(find_recipe("reward_model"))(load_config(RatingConfig, None, overrides(settings)))

    folder = tmp_path / ("adapter" if lora else "final")
    stored = tensors(folder)[PEFT_PREFIX + "ratings.weight" if lora else "ratings.weight"]
    start = ModelSource(ModelFiles.find(str(model_of()))).with_head("rating").read("ratings.weight")
    assert stored.shape == start.shape == (3, 32)
    assert (stored[0] - start[0]).abs().max() > 1e-3  # the recipe's loss reads the first output
    assert "pipeline_tag: token-classification" in (folder / "README.md").read_text()
    if lora:
        config = json.loads((folder / "adapter_config.json").read_text())
        assert (config["task_type"], config["modules_to_save"]) == ("TOKEN_CLS", ["ratings"])
    saved = SavedModel(str(folder))
    assert saved.base.architecture.head == RatingHead()
    assert saved.load("cpu", "fp32", scores=True).model.score.weight.equal(stored)
    with pytest.raises(UserError, match="writes no text"):
        saved.load("cpu", "fp32")


def test_a_changed_source_is_a_copy_that_shares_the_opened_weights(model_of):
    base = ModelSource(ModelFiles.find(str(model_of("qwen3"))))
    shapes = dict(base.shapes)
    larger, scoring = base.with_vocabulary(340).untied(), base.with_head("score")
    assert larger.shapes == shapes | {EMBEDDING: (340, 32), HEAD: (340, 32)}
    assert scoring.shapes == shapes | {"score.weight": (1, 32)}
    assert base.shapes == shapes
    assert (base.architecture.vocab_size, base.architecture.head.name) == (331, "tokens")
    assert larger.stored is scoring.stored is base.stored
    assert larger.read(HEAD)[:331].equal(base.read(EMBEDDING))
    with pytest.raises(UserError, match="no kind of head called 'scores'"):
        base.with_head("scores")
    with pytest.raises(UserError, match="is a reward model, and cannot generate text"):
        scoring.with_head("tokens")
