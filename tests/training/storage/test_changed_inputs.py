"""A resume refuses other data or another model, and continues if only paths, file times or tokens differ."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.running import column, train
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint.reading import StoredTensors
from torchtune_neuron.training import Run
from torchtune_neuron.training.storage import inputs

ROWS = tiny.chat_rows(22)
SHORT = {"max_steps": 3, "save_every_n_steps": 3, "val_answers": 0}


@pytest.fixture(scope="module")
def made(model_of, tmp_path_factory):
    """A finished run, whose config names its inputs by relative paths."""
    folder = tmp_path_factory.mktemp("made")
    shutil.copytree(model_of(), folder / "base")
    tiny.write_rows(folder / "rows.jsonl", ROWS)
    tiny.write_rows(folder / "val.jsonl", [{"prompt": "cat", "completion": "a cat!"}])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        resume()
    return folder


@pytest.fixture
def here(made, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(made, tmp_path / "here"))
    return folder


def resume(**changes):
    job = {"model": "./base", "dataset.source": "rows.jsonl", "dataset_val": "val.jsonl"} | SHORT
    return train("run", **job | changes, resume_from_checkpoint=True)


def finetune_again(folder, name="model.layers.1.mlp.up_proj.weight"):
    """Changes one value, in a tensor that `adapter_base.json` does not look at."""
    weights = load_file(folder / "model.safetensors")
    weights[name][-1, -1] += 1e-3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def as_released(folder, **changes):
    file = folder / "run/step_3/resume/state.json"
    state = json.loads(file.read_text())
    del state["inputs"]
    file.write_text(json.dumps(state | changes))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def assert_refused(here, monkeypatch, message, **changes):
    before = contents(here / "run")
    with monkeypatch.context() as patch, pytest.raises(UserError, match=message):
        patch.setattr(Run, "build_model", lambda run: pytest.fail("it was not refused before the weights"))
        resume(**changes)
    assert contents(here / "run") == before


@pytest.mark.parametrize("file", ["rows.jsonl", "val.jsonl"])
def test_an_edited_row_is_refused_without_resume_with_changed(here, monkeypatch, file):
    (here / file).write_text((here / file).read_text().replace("cat", "dog", 1))
    assert_refused(here, monkeypatch, "the data that dataset.* changed.*resume_with_changed=data")
    assert_refused(here, monkeypatch, "resume_with_changed=data", resume_with_changed="model")
    assert column(resume(resume_with_changed="data", max_steps=4), "step") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "change", [{"dataset.split": "train[:20]"}, {"dataset.system_prompt": "Be brief."}, {"dataset_val": 0.2}], ids=str
)
def test_other_rows_of_the_same_file_are_refused(here, monkeypatch, change):
    assert_refused(here, monkeypatch, "resume_with_changed=data", **change)


def test_another_seed_is_refused_only_if_it_would_validate_on_trained_rows(here, monkeypatch):
    assert column(resume(seed=1, max_steps=4), "step") == [1, 2, 3, 4]
    shutil.rmtree(here / "run")
    resume(dataset_val=0.2)
    assert_refused(here, monkeypatch, "the data that dataset_val names changed", dataset_val=0.2, seed=1, max_steps=4)


def test_a_base_that_was_finetuned_again_is_refused(here, monkeypatch):
    finetune_again(here / "base")
    assert_refused(here, monkeypatch, "the model that model names changed.*resume_with_changed=model")


def test_moved_files_new_tokens_and_more_steps_resume(here):
    for name in ("base", "rows.jsonl"):
        os.utime((here / name).rename(here / f"moved-{name}"))
    changes = {"model": "./moved-base", "dataset.source": "moved-rows.jsonl", "chat_template": "plain"}
    assert column(resume(**changes, max_steps=4), "step") == [1, 2, 3, 4]


def test_the_same_rows_saved_another_way_resume(here):
    (here / "rows.json").write_text(json.dumps(ROWS, indent=2))
    assert resume(**{"dataset.source": "rows.json"})


@pytest.mark.parametrize(("recipe", "key"), [("distill", "distill.teacher"), ("dpo", "dpo.reference")])
def test_a_changed_teacher_or_reference_is_refused(model_of, pairs, tmp_path, recipe, key):
    other = shutil.copytree(model_of(), tmp_path / "other")
    job = {"model": model_of(), "dataset": pairs, key: other, "max_steps": 1, "save_every_n_steps": 1, "lora": True}
    train(tmp_path / "run", recipe, **job)
    finetune_again(other)
    with pytest.raises(UserError, match=f"the model that {key} names"):
        train(tmp_path / "run", recipe, **job, resume_from_checkpoint=True)


def test_an_adapter_resumes_on_another_base_only_on_request(model_of, chats, tmp_path):
    job = {"dataset": chats, "max_steps": 1, "save_every_n_steps": 1, "lora": True, "resume_from_checkpoint": True}
    train(tmp_path, model=model_of(), **job)
    with pytest.raises(UserError, match="resume_with_changed=model"):
        train(tmp_path, model=model_of(seed=1), **job)
    assert len(train(tmp_path, model=model_of(seed=1), **job | {"max_steps": 2}, resume_with_changed="model")) == 2


def test_a_changed_label_is_refused_though_no_token_changed(model_of, tmp_path):
    rows = [{"prompt": word, "completion": "runs", "label": len(word) > 3} for word in tiny.WORDS]
    job = {"model": model_of(), "dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows), "max_steps": 1}
    train(tmp_path / "run", "kto", **job, save_every_n_steps=1)
    tiny.write_rows(tmp_path / "rows.jsonl", [rows[0] | {"label": True}, *rows[1:]])
    with pytest.raises(UserError, match="resume_with_changed=data"):
        train(tmp_path / "run", "kto", **job, resume_from_checkpoint=True)


def test_a_checkpoint_without_digests_resumes_on_copied_files_whose_tokens_differ(here):
    as_released(here, data="of another tokenizer")
    os.utime(here / "rows.jsonl")
    assert column(resume(max_steps=4), "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("rows", [ROWS[:-1], ROWS + tiny.chat_rows(1, 9), tiny.chat_rows(22, 2)], ids=len)
def test_a_checkpoint_without_digests_refuses_data_that_plainly_changed(here, monkeypatch, rows):
    as_released(here)
    tiny.write_rows(here / "rows.jsonl", rows)
    assert_refused(here, monkeypatch, "resume_with_changed=data")


def test_a_checkpoint_without_digests_refuses_another_file_or_folder(here, monkeypatch):
    as_released(here)
    (here / "other.jsonl").write_text((here / "rows.jsonl").read_text().replace("cat", "dog", 1))
    assert_refused(here, monkeypatch, "resume_with_changed=data", **{"dataset.source": "other.jsonl"})
    finetune_again(shutil.copytree(here / "base", here / "other"))
    assert_refused(here, monkeypatch, "resume_with_changed=model", model="./other")


def test_a_large_models_digest_reads_little_of_every_tensor(tmp_path, monkeypatch):
    weights = {f"model.layers.{index}.mlp.up_proj.weight": torch.zeros(500, 10) for index in range(4)}
    monkeypatch.setattr(inputs, "_VALUES_READ", 400)
    read, counts = StoredTensors.read, []
    monkeypatch.setattr(StoredTensors, "read", lambda *given: (counts.append((x := read(*given)).numel()), x)[1])
    digests = set()
    for tensor in weights.values():
        tensor[-1] += 1
        save_file(weights, tmp_path / "model.safetensors")
        digests.add(inputs.weights_digest(StoredTensors.find(tmp_path)))
    assert len(digests) == 4
    assert sum(counts) == 4 * 400
