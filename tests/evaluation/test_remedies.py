"""The override that an error about the data suggests works with the command that printed it."""

import json
import math

import pytest

from tests.support import tiny
from tests.support.running import train
from torchtune_neuron import UserError, evaluate
from torchtune_neuron.cli import main

TEXT_ONLY = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}" + (
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
WITH_A_SWITCH = TEXT_ONLY.replace(
    "{{ m.content }}",
    "{% if enable_thinking and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}",
)
WITH_TOOLS = {"messages": tiny.chat("red", "Fig"), "tools": [{"type": "function", "function": {"name": "find"}}]}
WITH_REASONING = {"messages": [*tiny.chat("red"), {"role": "assistant", "content": "Fig", "reasoning_content": "cat"}]}


@pytest.fixture(scope="module")
def run(chats, tmp_path_factory):
    """A LoRA run whose template writes only text, and whose vocabulary lacks ChatML's tokens."""
    folder = tmp_path_factory.mktemp("remedies")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "SPECIAL", ["<bos>", "<eos>"])
        model = tiny.write_model(folder / "model", "llama", template=TEXT_ONLY, max_position_embeddings=1024)
    train(folder / "run", model=model, dataset=chats, max_steps=1, lora=True)
    return folder / "run"


@pytest.mark.parametrize("name", ["final", "adapter"])
@pytest.mark.parametrize("row", [WITH_TOOLS, WITH_REASONING], ids=["tools", "reasoning"])
def test_eval_takes_the_chat_template_that_it_suggests(run, name, row, tmp_path, capsys):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    command = ["eval", str(run / name), str(file), "--json", "--dtype=fp32", "--thought-tokens=4"]
    with pytest.raises(SystemExit):
        main(command)
    assert "chat_template=chatml" in capsys.readouterr().err
    main([*command, "chat_template=chatml"])
    scores = json.loads(capsys.readouterr().out)
    assert [(entry["samples"], math.isfinite(entry["loss"])) for entry in scores.values()] == [(1, True)] * 2


def test_generate_takes_the_chat_template_that_it_suggests(run, tmp_path, capsys):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [WITH_TOOLS])
    command = ["generate", str(run), "--dtype=fp32", "--max-new-tokens=2", "--file", str(file)]
    with pytest.raises(SystemExit):
        main(command)
    assert "chat_template=chatml" in capsys.readouterr().err
    main([*command, "chat_template=chatml"])
    assert json.loads(capsys.readouterr().out)["answer"] is not None


def test_evaluate_takes_the_template_variable_that_it_suggests(model_of, chats, tmp_path):
    job = {"model": model_of(template=WITH_A_SWITCH), "dataset": chats, "max_steps": 1}
    train(tmp_path, **job, chat_template_kwargs={"enable_thinking": False})
    options = {"dtype": "fp32", "thought_tokens": 4}
    with pytest.raises(UserError, match="chat_template_kwargs"):
        evaluate(tmp_path, [WITH_REASONING], **options)
    scores = evaluate(tmp_path, [WITH_REASONING], **options, chat_template_kwargs={"enable_thinking": True})
    assert scores["samples"] == 1
