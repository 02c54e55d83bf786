"""The small commands, and an installed wheel."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.support.manual import example
from tests.support.running import ROOT, SINGLE, column, environment, overrides, train
from torchtune_neuron.cli import main


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


def test_help_imports_nothing_slow_or_optional():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "torchtune_neuron", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "doctor" in done.stdout
    assert "torchtune_neuron.cli" in imported
    assert not imported & {"torch", "numpy", "omegaconf", "huggingface_hub", "datasets", "ray"}


def test_ls_cat_cp_and_validate(printed, tmp_path):
    assert all(name in printed("ls") for name in (SINGLE, "gemma_2b", "trn2.48xlarge"))
    assert "google/gemma-2b" in printed("cat", "gemma_2b")
    printed("cp", "gemma_2b", tmp_path / "a/mine", "--make-parents")
    assert "is valid" in printed("validate", tmp_path / "a/mine.yaml")
    (tmp_path / "a/mine.yaml").write_text("edited")
    printed("cp", "-n", "gemma_2b", tmp_path / "a/mine.yaml")
    assert (tmp_path / "a/mine.yaml").read_text() == "edited"


@pytest.mark.parametrize(("name", "file"), [("dpo", "dpo.py"), ("gemma_2b", "gemma_2b.yaml")])
def test_cp_overwrites_an_edited_copy_only_when_forced(printed, capsys, tmp_path, name, file):
    printed("cp", name, tmp_path)
    printed("cp", name, tmp_path)  # an unedited copy has nothing to lose
    original = (tmp_path / file).read_text()
    (tmp_path / file).write_text("edited")
    with pytest.raises(SystemExit, match="2"):
        printed("cp", name, tmp_path)
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / file).read_text() == "edited"
    printed("cp", name, tmp_path, "--force")
    assert (tmp_path / file).read_text() == original


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run full_finetune_single_devise", f"Did you mean '{SINGLE}'?"),
        (f"run {SINGLE} --config gemma_2b epoch=2", "Did you mean 'epochs'?"),
        (f"run --nproc_per_node 2 {SINGLE} --config gemma_2b", "Use the sft recipe."),
        (f"run {SINGLE} --model base --dataset a.jsonl", "Write a config key without dashes, as in model=VALUE."),
        (f"run {SINGLE} --max-steps=3", "as in max_steps=VALUE."),
        (f"run {SINGLE} --nproc_per_node 2", "torchrun's flags go before the recipe."),
        ("validate gemma_2b optimizer.lr=fast", "optimizer.lr must be"),
        ("cat gemma_3b", "Did you mean"),
        ("generate ./absent Hello", "There is no folder"),
        ("upload . me/model", "contains no model"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_data_and_plan_predict_the_runs_counts(printed, model_of, chats, tmp_path):
    job = {"model": model_of(), "dataset": chats}
    lines = train(tmp_path, **job)
    records = [json.loads(line) for line in printed("data", "--json", *overrides(job)).splitlines()]
    assert [record["row"] for record in records] == list(range(22))
    assert sum(sum(record["trained"]) for record in records) == sum(column(lines, "tokens_trained"))
    plan = json.loads(printed("plan", "--json", *overrides(job)))
    assert plan["steps"] == len(lines)
    assert all(plan[name] == sum(column(lines, name)) for name in ("tokens", "tokens_computed", "tokens_trained"))
    assert plan["peak_memory"] == sum(plan["memory"].values())
    assert "Layout: shard 4" in printed("plan", "hardware=trn2.3xlarge", *overrides(job | {"device": ...}))
    answer = json.loads(chats.read_text().splitlines()[0])["messages"][-1]["content"]
    shown = printed("data", *overrides(job | {"dataset_val": 0.1}))
    assert f"[[{answer}<|im_end|>]]" in shown
    assert "2 samples are for validation" in shown


def test_the_manuals_recipe_adds_its_loss_term_key_and_metric(printed, model_of, chats, tmp_path):
    job, recipe = {"model": model_of(), "dataset": chats, "max_steps": 1}, example("mine.py", tmp_path)
    (plain,), (edited,) = train(tmp_path / "plain", **job), train(tmp_path / "edited", recipe, **job, z_weight=0.5)
    assert edited["loss"] == pytest.approx(plain["loss"] + 0.5 * edited["z_loss"], rel=1e-5)
    assert edited["grad_norm"] != pytest.approx(plain["grad_norm"], rel=0.01)
    assert "is valid" in printed("validate", "gemma_2b", "z_weight=0.1", "--recipe", recipe)


def test_the_doctor_passes_and_hides_secrets(printed, monkeypatch):
    monkeypatch.setenv("NEURON_API_TOKEN", "very-secret")
    report = printed("doctor", "--device=cpu")
    assert report.count("  ok ") == 7
    assert "very-secret" not in report


def test_a_wheel_finds_its_recipes_and_configs(model_of, chats, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    job = overrides({"model": model_of(), "dataset": chats, "max_steps": 1, "max_seq_len": 512, "hardware": "cpu"})
    code = "from torchtune_neuron import cli, utils; cli.main(); print(utils.catalog.RECIPES.find('dpo'))"
    command = [sys.executable, "-c", code, "run", SINGLE, "--config", "gemma_2b", *job]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(PYTHONPATH=str(tmp_path / "site")), capture_output=True, text=True
    )
    assert done.stdout.strip() == str(tmp_path / "site/torchtune_neuron/recipes/dpo.py"), done.stderr


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_a_command_with_raw_arguments_prints_its_help_if_it_has_none(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name])
    assert f"usage: tune {name}" in capsys.readouterr().out
