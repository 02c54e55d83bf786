"""`tune eval --reward`, and which of a GRPO run's own rewards may run without being named."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.running import their_model, train
from torchtune_neuron import UserError, evaluate, finetune
from torchtune_neuron.cli import main
from torchtune_neuron.utils.files import cache_dir

ROWS = [{"prompt": word, "bonus": number} for number, word in enumerate(tiny.WORDS[:6])]
CODE = """
from pathlib import Path

def summed(completion_ids, bonus):
    Path(__file__).with_suffix(".ran").touch()
    return [sum(ids) + each for ids, each in zip(completion_ids, bonus)]
"""
SHORT = {"group_size": 2, "max_new_tokens": 3}


def greedy_ids(folder):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), their_model(folder)
    for row in ROWS:
        ids = tokenizer.apply_chat_template(tiny.chat(row["prompt"]), add_generation_prompt=True)["input_ids"]
        unused = list(range(len(tokenizer), model.config.vocab_size))
        generated = model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False, suppress_tokens=unused)
        yield generated[0, len(ids) :].tolist()


@pytest.fixture
def run(model_of, tmp_path, monkeypatch):
    """A run that names its reward by a relative path. The test then works in another folder."""
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(CODE)
    grpo = {"rewards": ["rewards.py:summed", "regex:^"], "reward_weights": [2, 10], **SHORT}
    train("run", "grpo", model=model_of(), dataset=tiny.write_rows("rows.jsonl", ROWS), max_steps=1, grpo=grpo)
    Path("rewards.ran").unlink()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    return tmp_path / "run"


def test_a_runs_own_rewards_judge_greedy_responses(run, model_of, chats, tmp_path, scored, capsys):
    file, answers = tmp_path / "rows.jsonl", tmp_path / "answers.jsonl"
    by_file = scored(run, file, chats, "--limit=6", "--json", "--answers", answers)
    lines = [json.loads(line) for line in answers.read_text().splitlines()]
    for name, folder in (("base", model_of()), ("finetuned", run / "final")):
        expected = [2 * (sum(ids) + row["bonus"]) + 10 for ids, row in zip(greedy_ids(folder), ROWS, strict=True)]
        own = [(x["prompt"], x["bonus"], x["reward"]) for x in lines if (x["model"], x["file"]) == (name, str(file))]
        assert own == [(*row.values(), reward) for row, reward in zip(ROWS, expected, strict=True)]
        assert by_file[str(file)][name]["reward"] == pytest.approx(sum(expected) / 6)
    assert {"loss", "reward"} & by_file[str(chats)]["finetuned"].keys() == {"loss"}  # its rows have no bonus
    assert evaluate(run, file, dtype="fp32") == by_file[str(file)]["finetuned"]
    main(["compare", str(run)])
    assert f"{by_file[str(file)]['finetuned']['reward']:.4f} (" in capsys.readouterr().out
    scored(run, file, "grpo.group_size=3", "--no-base", "--answers", answers)
    assert len({json.loads(line)["reward"] for line in answers.read_text().splitlines()}) > 6


@pytest.mark.parametrize("doubt", ["copied", "renamed", "edited", "shared cache"])
def test_code_that_is_not_known_to_be_the_users_runs_only_when_named(run, tmp_path, scored, capsys, monkeypatch, doubt):
    file = tiny.write_rows(tmp_path / "answered.jsonl", [row | {"completion": "cat"} for row in ROWS])
    monkeypatch.chdir(tmp_path)
    if doubt == "copied":
        run = shutil.copytree(run, tmp_path / "downloaded")
    elif doubt == "renamed":
        shutil.copy("rewards.py", "other.py")
        (run / "resolved.yaml").write_text((run / "resolved.yaml").read_text().replace("rewards.py", "other.py"))
    elif doubt == "edited":
        Path("rewards.py").write_text(CODE + "\n")
    else:
        shutil.copytree(cache_dir() / "runs", tmp_path / "cache/runs").chmod(0o777)
        monkeypatch.setenv("TORCHTUNE_NEURON_CACHE", str(tmp_path / "cache"))
    capsys.readouterr()
    main(["eval", str(run), str(file), "--no-base", "--json"])
    printed = capsys.readouterr()
    assert "reward" not in json.loads(printed.out)["model"]
    assert not list(tmp_path.glob("*.ran"))
    advice = printed.err.partition("If you trust that code, add: ")[2].splitlines()[0]
    assert scored(run, file, "--no-base", "--json", *shlex.split(advice))["model"]["reward"] > 10


def test_built_in_rewards_come_from_any_run_and_add_to_the_other_scores(model_of, tmp_path, scored):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"completion": "cat"} for row in ROWS])
    train(tmp_path / "run", "grpo", model=model_of(), dataset=file, max_steps=1, grpo={"rewards": "regex:^", **SHORT})
    copy = shutil.copytree(tmp_path / "run", tmp_path / "downloaded")
    scores = scored(copy, file, "--json", "--answers", tmp_path / "answers.jsonl")["finetuned"]
    assert (scores["reward"], scores["exact_match"]) == (1, 0)
    assert scores["intervals"]["reward"][0] < 0.7
    line = json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[0])
    assert (line["reward"], line["match"], line["bonus"]) == (1, False, 0)
    assert "reward" not in scored(copy, file, "--json", "--no-reward")["finetuned"]
    unjudged = scored(copy, file, "--json", "--reward", "last_number")["finetuned"]
    assert (unjudged["reward"], unjudged["not_rewarded"]) == (None, 6)
    with pytest.raises(UserError, match="needs 'missing'"):
        evaluate(copy, file, reward=lambda missing: missing)


def test_python_functions_are_rewards(model_of, tmp_path):
    grpo = {"rewards": lambda bonus: [each or None for each in bonus], **SHORT}
    result = finetune(model=model_of(), dataset=ROWS, grpo=grpo, max_steps=1, output_dir=tmp_path / "run", device="cpu")
    scores = evaluate(result, ROWS)
    assert (scores["reward"], scores["not_rewarded"]) == (3, 1)
    assert evaluate(result, ROWS, reward=lambda bonus: [-each for each in bonus])["reward"] == -2.5


def test_a_runs_module_is_used_only_while_its_name_finds_the_same_file(model_of, tmp_path, monkeypatch):
    for folder in (tmp_path / "own", tmp_path / "other"):
        (folder / "judges").mkdir(parents=True)
        (folder / "judges/__init__.py").touch()
        (folder / "judges/sums.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path / "own")
    file = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"completion": "cat"} for row in ROWS])
    grpo = {"rewards": "judges.sums:summed", **SHORT}
    train(tmp_path / "run", "grpo", model=model_of(), dataset=file, max_steps=1, grpo=grpo)
    del sys.modules["judges"], sys.modules["judges.sums"]
    with monkeypatch.context() as changed:
        changed.syspath_prepend(tmp_path / "other")
        assert "reward" not in evaluate(tmp_path / "run", file)
        assert "judges" not in sys.modules
    assert evaluate(tmp_path / "run", file)["reward"] > 0
