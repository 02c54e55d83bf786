"""`tune generate --file`: what its lines hold, what training on them trains, and the best of several answers."""

import json

import pytest

from tests.support import real, tiny
from tests.support.sequences import prepared
from torchtune_neuron.cli import main
from torchtune_neuron.generation.sampler import Completion

QUESTION = tiny.chat("red")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
REWARDS = """
import json, pathlib

def length(completions, answer, topic, **others):
    pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps([*zip(completions, answer, topic)]))
    return [None if kind == "unscored" else len(set(text)) for text, kind in zip(completions, topic)]
"""


@pytest.fixture
def generate(model_of, tmp_path, monkeypatch):
    """Returns a function that answers rows. With `replies`, the model says those, and one that ends in … is cut off."""

    def run(rows, *words, replies=None, model=None):
        def scripted(loaded, prompts, *arguments):
            encode, stop = loaded.chat_format.tokenizer.encode, min(loaded.stop_tokens)
            return [
                [Completion(encode(text[:-1])) if text.endswith("…") else Completion([*encode(text), stop], [], "stop")]
                for text, _ in zip(replies, prompts, strict=True)
            ]

        source = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        with monkeypatch.context() as patch:
            if replies:
                patch.setattr("torchtune_neuron.cli.generate_file.complete_groups", scripted)
            output = ["--output", str(tmp_path / "answers.jsonl"), "--dtype=fp32"]
            main(["generate", str(model or model_of()), *output, "--file", str(source), *words])
        return [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]

    return run


def sequences(model, file, **settings):
    """Returns each sequence's tokens and weights, as training reads a file."""
    data = prepared(model=model, dataset=file, **settings).data.train
    return [(each.tokens.tolist(), each.weights.tolist()) for n in range(len(data)) for each in data[n].sequences]


def chat_row(prompt, answer="dog", **others):
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": answer, **others}]}


@pytest.mark.parametrize(
    ("row", "words", "kept", "trained"),
    [
        ({"prompt": "red", "id": 7}, [], {"prompt": "red", "id": 7}, chat_row("red")),
        (
            {"question": "red", "context": "blue", "answer": "cat", "row": "a"},
            [],
            {"prompt": "red\n\nblue", "expected": "cat", "question": "red", "context": "blue", "source_row": "a"},
            chat_row("red\n\nblue"),
        ),
        (
            {"prompt": "red", "completion": "cat", "system": "slow", "reasoning": "bird", "label": False},
            [],
            {"prompt": "red", "expected": "cat", "system": "slow", "source_reasoning": "bird", "source_label": False},
            chat_row(tiny.chat("red", system="slow")),
        ),
        (
            {"prompt": "red", "system": "slow"},
            ["--system=fast"],
            {"prompt": tiny.chat("red", system="fast"), "source_prompt": "red", "source_system": "slow"},
            chat_row(tiny.chat("red", system="fast")),
        ),
        (
            {"messages": tiny.chat("red", "green", "blue", "cat")},
            [],
            {"prompt": tiny.chat("red", "green", "blue"), "expected": "cat"},
            chat_row(tiny.chat("red", "green", "blue")),
        ),
        (
            {"prompt": "red", "chosen": "cat", "rejected": "bird"},
            [],
            {"prompt": "red", "expected": "cat", "rejected": "bird"},
            chat_row("red"),
        ),
        (
            {"text": "red", "Team": "cat"},
            ["dataset.columns.prompt=text", "dataset.columns.completion=Team"],
            {"prompt": "red", "expected": "cat", "text": "red", "Team": "cat"},
            chat_row("red"),
        ),
        (
            {"a": "red", "b": "cat"},
            ["dataset.format.prompt=slow {a}", "dataset.format.completion={b} runs"],
            {"prompt": "slow red", "expected": "cat runs", "a": "red", "b": "cat"},
            chat_row("slow red"),
        ),
        ({"prompt": tiny.chat("red", "cat ")}, [], {"prompt": tiny.chat("red", "cat ")}, chat_row(QUESTION, "cat dog")),
        ({"text": "red "}, [], {"text": "red "}, {"text": "red dog"}),
    ],
    ids=["prompt", "context", "described", "system", "chat", "pair", "mapped", "format", "started", "text"],
)
def test_a_line_keeps_its_row_and_trains_on_the_new_answer(generate, model_of, tmp_path, row, words, kept, trained):
    (line,) = generate([row], *words, replies=["dog"])
    assert line == {"row": 0, "answer": "dog", "stop_reason": "stop"} | kept
    expected = sequences(model_of(), tiny.write_rows(tmp_path / "expected.jsonl", [trained]))
    assert sequences(model_of(), tmp_path / "answers.jsonl") == expected

    (again,) = generate([line], replies=["bird"])
    assert [again.get(name) for name in ("prompt", "text", "answer")] == [kept.get("prompt"), kept.get("text"), "bird"]
    assert again["expected"] == kept.get("expected", "dog")


def test_token_ids_do_not_train_their_old_answer(generate, model_of, tmp_path):
    (line,) = generate([{"input_ids": [70, 71, 72, 73], "labels": [-100, -100, 72, 73]}], replies=["dog"])
    expected = sequences(model_of(), tiny.write_rows(tmp_path / "expected.jsonl", [{"text": line["text"] + "dog"}]))
    assert sequences(model_of(), tmp_path / "answers.jsonl") == expected
    assert expected[0][0][1:3] == [70, 71]


def test_a_thought_and_a_tool_call_get_columns_and_are_trained(generate, model_of, tmp_path):
    model = model_of(
        template=real.packaged("trl", "chat_templates/qwen3.jinja").read_text(), max_position_embeddings=2048
    )
    reply = '<think>\nslow bird\n</think>\n\ndog\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    own = {"role": "assistant", "content": "", "tool_calls": CALLS}
    rows = [{"messages": [*QUESTION, own], "tools": TOOLS}, {"prompt": "blue"}]
    line, thinking = generate(rows, replies=[reply, "<think>\nslow…"], model=model)
    assert [line[name] for name in ("reasoning", "answer", "tool_calls")] == ["slow bird", "dog", CALLS]
    assert line["expected_message"] == own
    assert [thinking[name] for name in ("reasoning", "answer", "stop_reason")] == ["slow", None, "length"]
    trained = chat_row(QUESTION, reasoning_content="slow bird", tool_calls=CALLS) | {"tools": TOOLS}
    expected = sequences(model, tiny.write_rows(tmp_path / "expected.jsonl", [trained]))
    assert sequences(model, tmp_path / "answers.jsonl") == expected


def test_training_counts_the_answers_that_it_leaves_out(generate, model_of, tmp_path, caplog):
    rows = [{"prompt": word, "completion": "cat"} for word in ("red", "green", "blue", "slow " * 600)]
    lines = generate(rows, replies=["dog", "dog sl…", "bi…"])
    assert [(line["answer"], line["expected"]) for line in lines] == [(x, "cat") for x in ("dog", "dog sl", "bi", None)]
    expected = sequences(model_of(), tiny.write_rows(tmp_path / "expected.jsonl", [chat_row("red")]))
    for settings in ({}, {"dataset.columns.prompt": "prompt"}):
        caplog.clear()
        assert sequences(model_of(), tmp_path / "answers.jsonl", **settings) == expected
        assert "2 rows dropped: its answer was cut off" in caplog.text
        assert "1 row dropped: no answer was generated" in caplog.text

    on_purpose = sequences(model_of(), tmp_path / "answers.jsonl", **{"dataset.columns.completion": "expected"})
    assert on_purpose == sequences(model_of(), tmp_path / "rows.jsonl")


def test_the_best_of_several_answers_is_kept(generate, tmp_path):
    (file := tmp_path / "best_of.py").write_text(REWARDS)
    rows = [{"prompt": word, "output": "cat", "topic": word} for word in ("red", "green", "unscored")]
    words = ["--max-new-tokens=6", "--seed=0", "--reward", f"{file}:length"]
    lines = generate(rows, *words, "--samples=5")
    seen = json.loads(file.with_suffix(".json").read_text())
    assert [(answer, topic) for _, answer, topic in seen] == [("cat", row["topic"]) for row in rows for _ in range(5)]
    scores = [[len(set(text)) for text, _, _ in seen[start : start + 5]] for start in (0, 5)]
    assert [line["reward"] for line in lines] == [*map(max, scores), None]
    assert any(group[0] < max(group) for group in scores)
    for line, group, start in zip(lines, scores, (0, 5), strict=False):
        assert line["answer"].strip() == seen[start + group.index(max(group))][0].strip()


def test_a_built_in_reward_judges_against_the_rows_own_answer(generate):
    rows = [{"messages": tiny.chat(word, "#### 12")} for word in ("red", "blue")]
    assert [line["reward"] for line in generate(rows, "--reward=last_number", replies=["so 12", "so 13"])] == [1, 0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--samples=4"], "needs a --reward"),
        (["--samples=4", "--reward=valid_json", "--temperature=0"], "would be the same"),
        (["--reward=nothing"], "--reward: there is no reward 'nothing'"),
        (["--reward=last_number"], "needs 'answer'"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(generate, monkeypatch, capsys, words, message):
    monkeypatch.delattr("torchtune_neuron.generation.loading.SavedModel.load")
    with pytest.raises(SystemExit):
        generate([{"prompt": "red"}], *words)
    assert message in capsys.readouterr().err
