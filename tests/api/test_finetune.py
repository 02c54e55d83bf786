"""`finetune` and `load`, as a notebook would call them."""

import json
import logging
import signal
import subprocess
import sys

import datasets
import pandas
import pytest
import torch
import torch.distributed as dist

from tests.support import tiny
from tests.support.running import assert_same_run, column, environment, metrics, train
from torchtune_neuron import UserError, finetune, load
from torchtune_neuron.cli import main
from torchtune_neuron.training import Step

USUAL = {"device": "cpu", "dtype": "fp32", "global_batch_size": 6, "optimizer": {"lr": 1e-2, "eps": 1e-4}}
ROWS, HELD_OUT = tiny.chat_rows(22), tiny.chat_rows(4, seed=1)


@pytest.fixture(scope="module")
def by_command(model_of, chats, tmp_path_factory):
    held_out = tiny.write_rows(tmp_path_factory.mktemp("data") / "held_out.jsonl", HELD_OUT)
    train(
        folder := tmp_path_factory.mktemp("command"), model=model_of(), dataset=chats, dataset_val=held_out, lora=True
    )
    return folder


@pytest.mark.parametrize("held_as", [list, datasets.Dataset.from_list, pandas.DataFrame, lambda rows: {"source": rows}])
def test_rows_in_memory_train_the_same_as_tune_run(model_of, by_command, tmp_path, monkeypatch, held_as):
    monkeypatch.chdir(tmp_path)
    result = finetune(model=model_of(), dataset=held_as(ROWS), dataset_val=held_as(HELD_OUT), lora=True, **USUAL)
    assert_same_run(result.output_dir, by_command, 0)
    assert result.output_dir.parent == tmp_path / "runs"
    assert (result.final, result.adapter) == (result.output_dir / "final", result.output_dir / "adapter")
    assert result.metrics == metrics(result.output_dir)


def test_config_recipe_and_settings_combine_and_strings_are_not_reparsed(model_of, pairs, tmp_path):
    (tmp_path / "mine.yaml").write_text("optimizer: {lr: 0.5, eps: 0.25}\nmax_steps: 1\ndataset: {system_prompt: old}")
    dataset = {"source": pairs, "system_prompt": "${oc.env:HOME}"}
    given = {"model": model_of(), "dataset": dataset, "config": tmp_path / "mine.yaml", "optimizer": {"lr": 0.125}}
    by_name = finetune(**given, recipe="dpo", output_dir=tmp_path / "a")
    by_section = finetune(**given, dpo={"beta": 0.1}, output_dir=tmp_path / "b")
    assert by_name.adapter is None
    assert column(by_name.metrics, "margin") == column(by_section.metrics, "margin") == [0]
    settings = json.dumps((tmp_path / "a/resolved.yaml").read_text())
    assert all(text in settings for text in ("lr: 0.125", "eps: 0.25", "{oc.env:HOME}"))


def test_a_dataframes_empty_cells_and_numbers_are_read(model_of, tmp_path):
    frame = pandas.DataFrame({"Ask": ["red", "cat"], "Label": [7, 8], "system": pandas.array([None, "dog"], "string")})
    rows = [{"prompt": "red", "completion": "7"}, {"prompt": "cat", "completion": "8", "system": "dog"}]
    mapped = {"source": frame, "columns": {"prompt": "Ask", "completion": "Label"}}
    for name, dataset in (("frame", mapped), ("rows", rows)):
        finetune(model=model_of(), dataset=dataset, output_dir=tmp_path / name, **USUAL)
    assert_same_run(tmp_path / "frame", tmp_path / "rows", 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epoch": 2}, "Did you mean 'epochs'"),
        ({"optimizer": {"lr": "fast"}}, "optimizer.lr must be"),
        ({"lora": object()}, "lora must be text, a number"),
        ({"dataset": [{"frage": "a"}]}, "form no known shape"),
        ({"dataset": [{"text": b"a"}]}, "row 0: a value of type bytes"),
        ({"dataset": []}, "empty list"),
        ({"dataset": {"prompt": ["a"], "completion": ["b"]}}, "Unknown key 'dataset.prompt'"),
        ({"dataset": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}, "several splits"),
        ({"recipe": "dop"}, "Did you mean 'dpo'"),
        ({"config": "absent.yaml"}, "neither a file"),
        ({"model": "./absent"}, "There is no folder"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_invalid_input_raises_user_error_and_leaves_no_folder(model_of, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        finetune(**{"model": model_of(), "dataset": ROWS} | change)
    assert not list(tmp_path.glob("runs/*"))


def test_finetune_restores_process_state_even_after_ctrl_c(model_of, tmp_path, monkeypatch):
    def state():
        log, handlers = logging.getLogger("torchtune_neuron"), map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))
        return [*handlers, *log.handlers, log.level, dist.is_initialized(), torch.get_rng_state().tolist()]

    job, update = {"model": model_of(), "dataset": ROWS, "output_dir": tmp_path, **USUAL}, Step.update
    before = state()
    with monkeypatch.context() as patch:
        patch.setattr(
            Step, "update", lambda step: (update(step), step.number == 1 and signal.raise_signal(signal.SIGINT))
        )
        with pytest.raises(KeyboardInterrupt, match="after step 1"):
            finetune(**job)
    assert column(finetune(**job, resume_from_checkpoint=True).metrics, "step") == [1, 2, 3, 4]
    assert state() == before


def test_two_devices_give_the_same_run_and_the_same_exception(model_of, by_command, tmp_path):
    job = {
        "model": model_of(),
        "dataset": ROWS,
        "dataset_val": HELD_OUT,
        "lora": True,
        "hardware": {"devices": 2},
        **USUAL,
    }
    assert_same_run(finetune(**job, output_dir=tmp_path).output_dir, by_command, 2e-4)
    assert "shard: 2" in (tmp_path / "resolved.yaml").read_text()
    (other := tmp_path / "error: here").mkdir()
    with pytest.raises(UserError) as refusal:
        finetune(**job, output_dir=tmp_path / "new", resume_from_checkpoint=other)
    assert str(refusal.value).startswith(f"{other} is not a checkpoint")


def test_load_answers_as_the_command_does(by_command, capsys):
    expected = []
    for prompt in ("red cat", "dog"):
        main(["generate", str(by_command), prompt, "--max-new-tokens=6", "--dtype=fp32"])
        expected.append(capsys.readouterr().out.removesuffix("\n"))
    assert expected[0] != expected[1]
    for part in ("", "final", "adapter"):
        model = load(by_command / part, dtype="fp32")
        assert model.generate(["red cat", tiny.chat("dog")], max_new_tokens=6) == expected
    assert model.generate(tiny.chat("dog"), max_new_tokens=6) == model.generate("dog", max_new_tokens=6) == expected[1:]
    for prompts, options in (([7], {}), ([[{"role": "robot"}]], {}), (["cat " * 999], {}), (["a"], {"top_p": 2})):
        with pytest.raises(UserError):
            model.generate(prompts, **options)


def test_importing_the_package_does_not_import_torch():
    program = "import sys, torchtune_neuron; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], env=environment()).returncode == 0
