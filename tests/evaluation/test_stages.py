"""`tune eval` on the stages of a chain, which were trained on other columns and may have changed since."""

import json
import shutil

import pytest

from tests.support import tiny
from tests.support.running import train
from torchtune_neuron import UserError, evaluate, export
from torchtune_neuron.cli import main
from torchtune_neuron.evaluation.comparison import record_scores

BARE = [{"prompt": word, "answer": "cat"} for word in tiny.WORDS[:4]]
QUICK = ("--no-generate", "--json")


def losses(scores):
    return {name: own["loss"] for name, own in scores.items()}


@pytest.fixture(scope="module")
def mapped_run(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mapped")
    (folder / "tickets.csv").write_text("Ticket,Team\nred,cat\nblue,dog\n")
    columns = {"dataset.columns.prompt": "Ticket", "dataset.columns.completion": "Team"}
    base = shutil.copytree(model_of(), folder / "base")
    train(folder / "run", model=base, dataset=folder / "tickets.csv", max_steps=1, lora=True, **columns)
    return folder / "run"


@pytest.mark.parametrize("column", ["context", "input"])
def test_a_grpo_run_is_scored_without_the_column_that_training_hid(
    model_of, mapped_run, tmp_path, scored, capsys, column
):
    bare = tiny.write_rows(tmp_path / "bare.jsonl", BARE)
    file = tiny.write_rows(tmp_path / "rows.jsonl", [row | {column: "bird sings"} for row in BARE])
    grpo = {"rewards": ["regex:a"], "group_size": 2, "max_new_tokens": 2}
    train(run := tmp_path / "run", "grpo", model=model_of(), dataset=file, max_steps=1, grpo=grpo)
    expected = losses(scored(run, bare, *QUICK))
    assert losses(scored(run, file, *QUICK)) == expected
    assert losses(scored(run, file, f"dataset.columns.context={column}", *QUICK)) != expected

    with pytest.raises(SystemExit, match="2"):
        scored(mapped_run, run, file, *QUICK)
    assert "dataset.columns.context=''" in capsys.readouterr().err
    hidden = scored(mapped_run, run, file, "dataset.columns.context=", *QUICK)
    assert losses(hidden) == losses(scored(mapped_run, run, bare, *QUICK))


def test_a_file_without_the_mapped_columns_is_read_by_its_own_names(mapped_run, tmp_path, scored):
    rows = [{"prompt": "red", "completion": "cat"}, {"prompt": "blue", "completion": "dog"}]
    file, tickets = tiny.write_rows(tmp_path / "rows.jsonl", rows), mapped_run.parent / "tickets.csv"
    scores = scored(mapped_run, tickets, file, "--json", "--answers", answers := tmp_path / "answers.jsonl")
    assert scores[str(file)] == scores[str(tickets)]
    assert {json.loads(line)["prompt"] for line in answers.read_text().splitlines()} == {"red", "blue"}
    with pytest.raises(UserError, match="Team"):  # one mapped column is there, so the other is missing by mistake
        evaluate(mapped_run, [{"Ticket": "red", "text": "blue"}], generate=False)


def test_a_first_stage_that_was_trained_further_is_not_shown_as_the_base(model_of, chats, tmp_path, scored):
    first = {"model": model_of(), "dataset": chats, "resume_from_checkpoint": True}
    train(tmp_path / "first", **first, max_steps=1)
    train(second := tmp_path / "second", model=tmp_path / "first/final", dataset=chats, max_steps=1)
    assert list(scored(second, chats, *QUICK)) == ["base", "finetuned"]
    train(tmp_path / "first", **first, max_steps=3)
    assert list(scored(second, chats, *QUICK)) == ["model"]


def test_answers_never_replace_a_gguf_file_or_an_adapters_base(mapped_run, tmp_path, capsys):
    export(mapped_run, file := tmp_path / "model.gguf", measure=False)
    rows = mapped_run.parent / "tickets.csv"
    for model, target in ((file, file), (mapped_run / "adapter", mapped_run.parent / "base/model.safetensors")):
        for words in (["eval", model, rows, "--no-base", "--answers"], ["generate", model, "--file", rows, "--output"]):
            with pytest.raises(SystemExit, match="2"):
                main(list(map(str, [*words, target])))
            assert "is a file that this command reads" in capsys.readouterr().err


def test_compare_takes_a_folder_of_many_runs_and_shows_their_main_scores(mapped_run, tmp_path, capsys):
    scores = {"samples": 2, "loss": 1.5, "exact_match": 0.5, "macro_f1": 0.25, "calibration_error": 0.1}
    for name in "abcde":
        run = shutil.copytree(mapped_run, tmp_path / name, ignore=shutil.ignore_patterns("scores.json"))
        record_scores(run, "held_out", [], scores)
    main(["compare", str(tmp_path), "--output", str(tmp_path / "all.png")])
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.split()[-3:] for row in rows] == [["50.0%", "1.5000", name] for name in "abcde"]
