"""`tune eval` without a file, on the tasks that an environment makes up."""

import json

import pytest

from torchtune_neuron.cli import main

CODE = """
import random

class Guess:
    def reset(self, **row):
        self.number = random.randrange(1000)
        return str(self.number)

    def get_reward(self):
        return self.number
"""


def test_an_environment_is_scored_on_as_many_tasks_as_the_limit(model_of, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torchtune_neuron.data.readers.sources._BLANK_ROWS", 4)
    (code := tmp_path / "guess.py").write_text(CODE)
    command = ["eval", str(model_of()), f"grpo.environment={code}:Guess", "grpo.max_new_tokens=4"]
    capsys.readouterr()
    main([*command, "--limit", "3", "--json", "--answers", str(answers := tmp_path / "answers.jsonl")])
    tasks = {int(json.loads(line)["messages"][0]["content"]) for line in answers.read_text().splitlines()}
    assert len(tasks) == 3
    assert json.loads(capsys.readouterr().out)["model"]["reward"] == pytest.approx(sum(tasks) / 3)
    with pytest.raises(SystemExit):
        main(command)
    assert "Say how many with --limit" in capsys.readouterr().err
