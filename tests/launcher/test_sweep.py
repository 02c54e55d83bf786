"""`tune sweep`, `tune compare`, and `tune eval` of several runs."""

import json
import random
import re
import shutil
import signal
import subprocess
import time
from collections import Counter

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from tests.support import tiny
from tests.support.running import SINGLE, assert_same_run, column, command, environment, metrics, overrides, train
from torchtune_neuron.cli import main
from torchtune_neuron.data.encoding.class_labels import are_labels
from torchtune_neuron.evaluation.intervals import bootstrap, wilson
from torchtune_neuron.evaluation.labels import Labels
from torchtune_neuron.launcher.sweep import _alternatives


def test_a_stopped_sweep_continues_and_names_the_best_run(model_of, chats, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCHTUNE_NEURON_CACHE", str(tmp_path / "cache"))
    job = {"model": model_of(), "dataset": chats, "dataset_val": 0.2, "max_steps": 60, "val_answers": 0}
    words = ["sweep", SINGLE, *overrides(job | {"output_dir": tmp_path / "all", "optimizer.lr": "1e-5,3e-3"})]
    first, second = (tmp_path / "all" / f"optimizer.lr-{rate}" for rate in ("1e-5", "3e-3"))
    with subprocess.Popen(command(*words), env=environment(), stderr=subprocess.PIPE, text=True) as sweep:
        while sweep.poll() is None and not any(file.stat().st_size for file in second.glob("metrics.jsonl")):
            time.sleep(0.005)
        sweep.terminate()
        assert "Run the same command to continue it" in sweep.communicate()[1]
    assert sweep.returncode == 128 + signal.SIGTERM
    written = (first / "metrics.jsonl").stat().st_mtime_ns

    main([*words[:2], *words[:1:-1]])  # in another order
    shown = capsys.readouterr().out
    assert (first / "metrics.jsonl").stat().st_mtime_ns == written
    assert f"Best by val_loss ({column(metrics(second), 'val_loss')[-1]:.4f}): optimizer.lr=3e-3" in shown
    assert re.search(r"optimizer.lr +1e-05 +0.003\n", shown)
    assert "max_steps" not in shown
    assert len(list(tmp_path.glob("cache/data/*/"))) == 1
    train(tmp_path / "alone", **job, optimizer__lr=3e-3)
    assert_same_run(second, tmp_path / "alone")

    with pytest.raises(SystemExit):
        main([*words, "seed=1"])
    assert "was run with other settings" in capsys.readouterr().err

    main(["eval", str(first), str(second), str(chats), "--json", "--no-generate"])
    scores = json.loads(capsys.readouterr().out)
    assert list(scores) == ["base", first.name, second.name]
    assert scores["base"]["loss"] > scores[first.name]["loss"] > scores[second.name]["intervals"]["loss"][1]


def test_compare_shows_scores_by_dataset_and_only_for_the_final_model(model_of, chats, tmp_path, capsys):
    model = shutil.copytree(model_of(), tmp_path / "model")
    job, run = {"model": model, "dataset": chats, "save_every_n_steps": 1}, tmp_path / "run"
    train(run, **job, max_steps=1)
    model.rename(tmp_path / "moved")
    for words in ([], ["dataset.split=train[:3]"], ["--limit", "2"]):
        main(["eval", str(run), str(chats), *words, "--no-generate"])
    assert "The base model is left out" in capsys.readouterr().err
    main(compare := ["compare", str(run), "--output", str(tmp_path / "new/picture")])
    counts = re.findall(rf"samples on {chats.name}(.*?) +(\d+)\n", capsys.readouterr().out)
    assert counts[1:] == [(" dataset.split=train[:3]", "3"), (" --limit 2", "2")]
    assert (tmp_path / "new/picture.png").is_file()
    (tmp_path / "moved").rename(model)
    train(run, **job, max_steps=2, resume_from_checkpoint=True)
    main(compare)
    assert chats.name not in capsys.readouterr().out


def test_a_perfect_f1_still_has_an_interval():
    assert bootstrap(Labels(["a", "b"] * 30, ["a", "b"] * 30).macro_f1, 60, highest=1.0) == wilson(60, 60)


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("lora.targets=[q_proj,v_proj],[o_proj]", ["[q_proj,v_proj]", "[o_proj]"]),
        ("optimizer.betas=[0.9,0.95]", ["[0.9,0.95]"]),
        ("model=a/b,'c,d'", ["a/b", "'c,d'"]),
        ("dataset.system_prompt=Be brief, and kind", ["Be brief, and kind"]),
    ],
)
def test_only_commas_between_values_make_a_grid(override, values):
    assert _alternatives(override) == values


@pytest.mark.parametrize("seed", range(5))
def test_macro_f1_and_the_interval_equal_scikit_learns_and_scipys(seed):
    draw = random.Random(seed)
    expected = draw.choices(tiny.WORDS, range(1, 13), k=80)
    generated = [each if draw.random() < 0.6 else draw.choice([*tiny.WORDS, "no label"]) for each in expected]
    labels, classes = Labels(expected, generated), sorted(set(expected))
    by_class = f1_score(expected, generated, labels=classes, average=None)
    assert labels.macro_f1(np.arange(80)) == pytest.approx(by_class.mean())
    assert [each["f1"] for each in labels.worst_classes()] == pytest.approx(sorted(by_class)[:5])
    top = labels.confusions()[0]
    assert list(zip(expected, generated, strict=True)).count((top["expected"], top["generated"])) == top["rows"]
    right = np.array(expected) == np.array(generated)
    assert wilson(right.sum(), 80) == pytest.approx(binomtest(right.sum(), 80).proportion_ci(method="wilson"), abs=1e-6)
    assert bootstrap(lambda rows: right[rows].mean(), 80) == pytest.approx(wilson(right.sum(), 80), abs=0.025)
    assert are_labels(Counter(expected))
    assert not are_labels(Counter(map(str, range(80))))


def test_validation_answers_are_those_of_the_model_and_survive_a_resume(model_of, chats, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "val.jsonl", [{"prompt": word, "completion": "cat runs"} for word in tiny.WORDS])
    job = {"model": model_of(), "dataset": chats, "dataset_val": rows, "run_val_every_n_steps": 2, "max_steps": 4}
    train(tmp_path / "run", **job, save_every_n_steps=3)
    written = (tmp_path / "run/val_answers.jsonl").read_text()
    lines = [json.loads(line) for line in written.split("\n")[:-1]]
    assert [(line["step"], line["row"]) for line in lines] == [(step, row) for step in (2, 4) for row in (0, 5, 11)]
    main(["eval", str(tmp_path / "run"), str(rows), "--no-base", "--dtype=fp32", "--answers", str(tmp_path / "a")])
    answers = [json.loads(line)["generated"] for line in (tmp_path / "a").read_text().split("\n")[:-1]]
    assert [line["generated"].strip() for line in lines[3:]] == [answers[row] for row in (0, 5, 11)]
    train(tmp_path / "run", **job, resume_from_checkpoint=True)
    assert (tmp_path / "run/val_answers.jsonl").read_text() == written
