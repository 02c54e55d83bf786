"""What a run on images saves: `final/` for transformers, `adapter/` for PEFT, and checkpoints to resume from."""

import re

import pytest
import torch
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.peft_checks import with_adapter
from tests.support.running import assert_same_run, column, tensors, their_model, train
from tests.support.vision_models import (
    VISION_FAMILIES,
    hf_inputs,
    hf_processor,
    image_chat,
    picture,
    write_vision_model,
)
from torchtune_neuron import UserError
from torchtune_neuron.generation.loading import SavedModel

PROJECTOR = re.compile(r"connector|merger|multi_modal_projector|embedding_projection")
TOWER = re.compile(r"vision_(model|tower|embedder)|visual")
CONSTANT = re.compile(r"_(min|max)$|\.std_")


def families(*quick):
    return pytest.mark.parametrize(
        "family", [name if name in quick else pytest.param(name, marks=pytest.mark.long) for name in VISION_FAMILIES]
    )


@pytest.fixture
def settings(tmp_path, family):
    rows = []
    for index, word in enumerate(tiny.WORDS[:7]):
        picture(index // 2).save(tmp_path / f"{index // 2}.png")
        rows.append({"messages": image_chat(word, "cat runs"), "images": [f"{index // 2}.png"]})
    held_out, trained = (
        tiny.write_rows(tmp_path / "val.jsonl", rows[:3]),
        tiny.write_rows(tmp_path / "rows.jsonl", rows[3:]),
    )
    base = write_vision_model(tmp_path / "base", family)
    return {"model": base, "dataset": trained, "dataset_val": held_out, "global_batch_size": 2, "epochs": 1}


def described(folder):
    return {name: (each.shape, each.dtype) for name, each in tensors(folder).items()}


def changed_parts(folder, base):
    before = tensors(base)
    changed = [name for name, each in tensors(folder).items() if not each.equal(before[name])]
    assert not any(map(CONSTANT.search, changed))
    return {"projector" if PROJECTOR.search(name) else "tower" if TOWER.search(name) else "text" for name in changed}


@torch.no_grad()
def mean_loss(model, folder):
    """Returns transformers' loss on the held-out answers, with the processor that `folder` contains."""
    processor, losses = hf_processor(folder), []
    for index, word in enumerate(tiny.WORDS[:3]):
        images = [picture(index // 2)]
        start = hf_inputs(processor, image_chat(word), images, add_generation_prompt=True)["input_ids"].shape[1]
        inputs = hf_inputs(processor, image_chat(word, "cat runs"), images)
        logits, ids = model(**inputs).logits[0], inputs["input_ids"][0]  # the last is a newline, after the answer
        losses.append(torch.nn.functional.cross_entropy(logits[start - 1 : -2], ids[start:-1], reduction="none"))
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize("train_tower", [False, True])
@families("idefics3")
def test_a_full_finetune_loads_in_transformers_with_its_processor(settings, tmp_path, train_tower):
    lines = train(tmp_path / "run", **settings, vision__train_tower=train_tower)
    base, final = settings["model"], tmp_path / "run/final"
    assert described(final) == described(base)
    assert changed_parts(final, base) == ({"text", "projector", "tower"} if train_tower else {"text", "projector"})
    assert mean_loss(their_model(final), final) == pytest.approx(column(lines, "val_loss")[-1], rel=1e-5)


@pytest.mark.parametrize("train_tower", [False, True])
@families("idefics3", "gemma4_unified")
def test_an_adapter_loads_in_peft_and_merges(settings, tmp_path, train_tower):
    live = column(train(tmp_path / "run", **settings, lora=True, vision__train_tower=train_tower), "val_loss")[-1]
    base, adapter, final = settings["model"], tmp_path / "run/adapter", tmp_path / "run/final"
    assert described(final) == described(base)
    assert changed_parts(final, base) - {"projector"} == ({"text", "tower"} if train_tower else {"text"})
    adapted = with_adapter(their_model(base), adapter)
    assert len([name for name, _ in adapted.named_parameters() if ".lora_" in name]) == len(tensors(adapter))
    assert mean_loss(adapted, adapter) == pytest.approx(live, rel=1e-5)
    assert mean_loss(their_model(final), final) == pytest.approx(live, rel=1e-5)
    ours, merged = (SavedModel(str(folder)).with_vision().load("cpu", "fp32").model for folder in (adapter, final))
    torch.testing.assert_close(ours.state_dict(), merged.state_dict())


@pytest.mark.parametrize("lora", [False, True])
@families("gemma4")
def test_a_trained_tower_resumes_and_keeps_its_dtypes_and_infinite_clamps(settings, tmp_path, lora):
    base = settings["model"]
    weights = {name: each.bfloat16() for name, each in tensors(base).items()}
    weights |= {name: each * torch.inf for name, each in weights.items() if name.endswith("q_proj.input_max")}
    save_file(weights, base / "new", {"format": "pt"})
    (base / "new").replace(base / "model.safetensors")
    settings |= {"lora": lora, "vision.train_tower": True}
    train(tmp_path / "run", **settings, save_every_n_steps=1)
    assert described(tmp_path / "run/final") == described(base)
    assert "tower" in changed_parts(tmp_path / "run/final", base)
    train(tmp_path / "again", **settings, resume_from_checkpoint=tmp_path / "run/step_1")
    assert_same_run(tmp_path / "again", tmp_path / "run", 0)


@pytest.mark.parametrize("family", ["idefics3"])
def test_another_librarys_adapter_of_the_tower_is_refused_for_images(settings, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=True)
    adapted = peft.get_peft_model(their_model(settings["model"]), config)
    for name, parameter in adapted.named_parameters():
        if ".lora_B." in name:
            parameter.data.fill_(0.1)
    adapted.save_pretrained(tmp_path / "adapter")
    assert SavedModel(str(tmp_path / "adapter")).load("cpu", "fp32").model.vision is None
    with pytest.raises(UserError, match="also changes a vision tower"):
        SavedModel(str(tmp_path / "adapter")).with_vision().load("cpu", "fp32")
