"""`tune merge`, and how commands find an adapter's base model."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.running import tensors, their_model, train
from torchtune_neuron import UserError, load
from torchtune_neuron.cli import main


def refusal(capsys, *words):
    with pytest.raises(SystemExit, match="2"):
        main(list(map(str, words)))
    return capsys.readouterr().err


@pytest.mark.parametrize("settings", [{"dataset.system_prompt": "red cat"}, {"lora.quantize_base": True}], ids=str)
def test_merging_on_a_base_that_has_moved_gives_the_runs_own_final_model(model_of, chats, tmp_path, capsys, settings):
    base, run, merged = shutil.copytree(model_of(), tmp_path / "base"), tmp_path / "run", tmp_path / "merged"
    train(run, model=base, dataset=chats, max_steps=2, **{"lora.rank": 4} | settings)
    moved = base.rename(tmp_path / "moved")
    assert "--base-model" in refusal(capsys, "merge", run, "--output", merged)
    assert "does not fit" in refusal(capsys, "merge", run, "--base", model_of(seed=1), "--output", merged)
    assert "nothing to merge" in refusal(capsys, "merge", run / "final", "--output", merged)
    assert "not an empty folder" in refusal(capsys, "merge", run, "--base", moved, "--output", moved)

    main(["merge", str(run / "adapter"), "--base", str(moved), "--output", str(merged)])
    files = [{file.name: file.read_bytes() for file in folder.iterdir()} for folder in (merged, run / "final")]
    assert files[0] | {"README.md": b""} == files[1] | {"README.md": b""}

    expected = load(merged).generate("blue", max_new_tokens=4)
    assert load(run / "adapter", base_model=moved).generate("blue", max_new_tokens=4) == expected
    main(["generate", str(run / "adapter"), "blue", "--max-new-tokens=4", f"--base-model={moved}"])
    assert capsys.readouterr().out.strip() == expected[0].strip()
    main(["eval", str(run), str(chats), "--no-generate", "--json", f"--base-model={moved}"])
    assert set(json.loads(capsys.readouterr().out)) == {"base", "finetuned"}


def test_a_peft_adapter_with_a_relative_base_merges_from_any_folder(model_of, tmp_path, monkeypatch):
    shutil.copytree(model_of(), tmp_path / "project/models/base")
    monkeypatch.chdir(tmp_path / "project")
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    (model := get_peft_model(their_model("./models/base"), config)).save_pretrained("runs/a")
    monkeypatch.chdir(tmp_path)
    main(["merge", "project/runs/a", "--output", "merged"])
    expected = model.merge_and_unload().state_dict()
    found = tensors("merged")
    assert found
    torch.testing.assert_close(found, {name: expected[name] for name in found})

    shutil.rmtree("project/models")
    with pytest.raises(UserError, match="Cannot find the base model"):
        load("project/runs/a")
