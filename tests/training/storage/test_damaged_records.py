"""A damaged log or state file gives a message or is skipped, and never causes a traceback."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.running import column, metrics, train
from torchtune_neuron import UserError
from torchtune_neuron.evaluation.comparison import RunRecord, comparison, record_scores
from torchtune_neuron.training.metrics import Metrics
from torchtune_neuron.training.storage.checkpoints import damage
from torchtune_neuron.training.storage.mirror import Mirror
from torchtune_neuron.training.storage.state import TrainerState

RELEASED = Path(__file__).parents[2] / "released/24f3eff"
NOT_RECORDS = ["", "\0" * 40, "[]", "null", '{"format_version": "one"}']


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RELEASED / "outputs/full_finetune_single_device", tmp_path / "run")


@pytest.mark.parametrize(
    "fault",
    [
        *NOT_RECORDS,
        "{}",
        *({"step": value} for value in ("2", -1, None, 2.5, True)),
        *({"settings": value} for value in ({}, [], {"model": "a", "dataset": 3, "optimizer": {}})),
        {"best_loss": "low"},
        {"stream": {"streams": 1}},
        {"inputs": []},
    ],
    ids=repr,
)
def test_a_malformed_state_file_counts_as_damage(run, fault):
    file = run / "step_2/resume/state.json"
    assert damage(run / "step_2") is None
    file.write_text(fault if isinstance(fault, str) else json.dumps(json.loads(file.read_text()) | fault))
    assert damage(run / "step_2")
    with pytest.raises(UserError, match="step_2"):
        TrainerState.read(run / "step_2")


@pytest.mark.parametrize(
    "text",
    [
        *NOT_RECORDS,
        '{"scores": []}',
        '{"scores": {"/a": 1}}',
        '{"scores": {"/a": {"loss": 1}}}',
        '{"scores": {"/a": {"loss": 1, "folder": "/", "intervals": {"loss": ["a", "b"]}}}}',
    ],
    ids=repr,
)
def test_damaged_scores_are_left_out_and_then_set_aside(run, caplog, text):
    (run / "scores.json").write_text(text)
    assert "val_loss" in comparison([RunRecord(run)])
    assert "scores.json is damaged" in caplog.text
    record_scores(run, "rows", [], {"loss": 1.25})
    assert "1.2500" in comparison([RunRecord(run)])
    assert [file.read_text() for file in run.glob("scores.json.damaged-*")] == [text]


@pytest.mark.parametrize("text", [*NOT_RECORDS, "{}", '{"files": ["a"]}', '{"files": {"README.md": []}}'], ids=repr)
def test_a_folder_with_a_damaged_manifest_is_skipped(tmp_path, text):
    remote = shutil.copytree(RELEASED / "remote", tmp_path / "remote")
    (remote / "adapter/manifest.json").write_text(text)
    mirror = Mirror(str(remote), tmp_path / "run")
    assert (mirror.has_folder("step_2"), mirror.has_folder("adapter")) == (True, False)


def test_a_run_resumes_and_compares_past_damaged_metrics_and_reference_values(model_of, pairs, tmp_path):
    job = {"model": model_of(), "dataset": pairs, "save_every_n_steps": 2, "max_steps": 3}
    losses = column(train(tmp_path, "dpo", **job))
    first, second, _ = (tmp_path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    odd = b'[1]\n{"step": "x"}\n\xff\n{"step": 1, "loss": "low", "val_loss": [], "seconds": null}\n'
    (tmp_path / "metrics.jsonl").write_bytes(odd + bytes(len(first)) + second + bytes(50))
    (tmp_path / "reference.safetensors").write_bytes(bytes(50))
    assert f"{losses[1]:.4f}" in comparison([RunRecord(tmp_path)])
    assert column(train(tmp_path, "dpo", **job, resume_from_checkpoint=True))[1:] == losses[1:]


def test_a_validation_joins_its_steps_line_and_rewrites_no_other(model_of, chats, tmp_path, monkeypatch):
    add, file = Metrics.add_validation, tmp_path / "metrics.jsonl"

    def checked(*arguments):
        with file.open("rb") as held:  # it would not see a file that took this one's place
            add(*arguments)
            assert b"val_loss" in held.read().splitlines()[-1]

    monkeypatch.setattr(Metrics, "add_validation", checked)
    train(tmp_path, model=model_of(), dataset=chats, dataset_val=0.1, val_answers=0, run_val_every_n_steps=1)
    assert [(line["step"], {"loss", "val_loss"} <= set(line)) for line in metrics(tmp_path)] == [
        (step, True) for step in (1, 2, 3, 4)
    ]
