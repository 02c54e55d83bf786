"""What a run prints, how a recipe is chosen, and the shell's completion."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
import tqdm.std

from tests.support.running import metrics, overrides
from torchtune_neuron.cli import main
from torchtune_neuron.config import Config, load_config
from torchtune_neuron.launcher.start import split_command
from torchtune_neuron.utils.console import progress
from torchtune_neuron.utils.errors import UserError


@pytest.mark.parametrize(
    ("line", "flags", "recipe", "rest"),
    [
        ("model=a dataset=b", "", "sft", "model=a dataset=b"),
        ("--config gemma_2b kto.beta=1", "", "kto", "--config gemma_2b kto.beta=1"),
        (
            "--standalone --nproc_per_node 2 --config=gemma_2b",
            "--standalone --nproc_per_node 2",
            "sft",
            "--config=gemma_2b",
        ),
        ("--nnodes=1 dpo.beta=1 --config gemma_2b", "--nnodes=1", "dpo", "dpo.beta=1 --config gemma_2b"),
        ("--nnodes 1 grpo --config x.yaml a=b", "--nnodes 1", "grpo", "--config x.yaml a=b"),
    ],
)
def test_the_config_chooses_the_recipe_if_none_is_named(line, flags, recipe, rest):
    assert split_command(line.split()) == (flags.split(), recipe, rest.split())


def test_a_run_opens_with_six_lines_and_writes_no_progress_bar_to_a_log(model_of, pairs, tmp_path, capsys):
    job = {"model": model_of(), "dataset": pairs, "output_dir": tmp_path, "dpo.beta": 0.2, "optimizer.lr": ...}
    main(["run", *overrides(job | {"max_steps": 2})])
    printed = capsys.readouterr().err
    labels = [line.partition(":")[0] for line in printed.splitlines()]
    assert labels[:7] == ["Model", "Data", "Chat template", "Training", "Device", "Output", "Training"]
    assert "\r" not in printed
    assert printed.count("optimizer.lr") == 1
    assert "margin" in metrics(tmp_path)[0]


def test_a_days_progress_takes_few_lines_of_a_log(monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    with caplog.at_level(logging.INFO), progress(total=8640, desc="Training", unit=" steps") as bar:
        for _ in range(8640):
            now[0] += 10
            bar.update()
    assert 144 <= len(caplog.messages) < 170
    assert caplog.messages[0] == "Training: 2 of 8,640 steps in 00:20, 23:59:40 left"
    assert caplog.messages[-1] == "Training: 8,640 of 8,640 steps in 24:00:00"


def test_all_keys_of_another_tools_config_are_named_at_once(tmp_path):
    (file := tmp_path / "axolotl.yaml").write_text("base_model: a\nsequence_len: 9\nadapter: qlora\nload_in_4bit: true")
    with pytest.raises(UserError, match=r"(?s)'model'.*'max_seq_len'.*'lora'.*'lora.quantize_base'"):
        load_config(Config, str(file))


@pytest.mark.slow
def test_bash_completes_commands_recipes_keys_and_values():
    lines = {
        "tune mer": "merge",
        "tune run sf": "sft",
        "tune run sft lora.ra": "lora.rank=",
        "tune plan dtype=b": "bf16",
    }
    script = f'PATH={Path(sys.executable).parent}:$PATH; eval "$(tune completion bash)"; compopt() {{ :; }}\n'
    for line in lines:
        script += f"COMP_LINE='{line}' COMP_POINT={len(line)} COMP_TYPE=9; _python_argcomplete tune; echo $COMPREPLY\n"
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == list(lines.values()), done.stderr
