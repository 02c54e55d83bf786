"""What `tune eval` judges: the answer and the calls of each turn, on the same rows for every model."""

import errno
import json
import shutil

import pytest

from tests.support import real, tiny
from tests.support.running import train
from torchtune_neuron import UserError, evaluate
from torchtune_neuron.cli import main

FRUITS = {"red": "Fig", "blue": "Plum"}
FRUIT_ROWS = [{"messages": tiny.chat(*pair)} for pair in FRUITS.items()] * 2
THOUGHT = "cat dog bird " * 12


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit):
            main(["eval", *map(str, arguments), "--no-generate"])
        return capsys.readouterr().err

    return run


def test_a_model_that_has_learned_to_think_is_judged_by_its_answers(model_of, tmp_path, scored):
    rows = [{"messages": tiny.chat(word, f"<think>{word} cat runs today</think>{x}")} for word, x in FRUITS.items()]
    plain = tiny.write_rows(tmp_path / "plain.jsonl", FRUIT_ROWS)
    train(run := tmp_path / "run", model=model_of(), dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows), epochs=90)
    scores = scored(run, plain, "--no-base", "--json", "--answers", tmp_path / "answers.jsonl")["model"]
    assert (scores["exact_match"], scores["macro_f1"], scores["cut_off"]) == (1, 1, 0)
    line = json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[0])
    assert (line["thought"], line["generated"]) == ("red cat runs today", "Fig")

    other = tiny.write_rows(tmp_path / "other.jsonl", [{"messages": tiny.chat("green", "Fig")}])
    train(tmp_path / "more", model=run / "final", dataset=other, dataset_val=plain, optimizer__lr=1e-6)
    lines = [json.loads(line) for line in (tmp_path / "more/val_answers.jsonl").read_text().splitlines()]
    assert {(line["generated"], line["match"]) for line in lines} == {("Fig", True), ("Plum", True)}


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("smollm2", "<think>{thought}</think>{answer}"),
        ("qwen3_5_think", "{thought}\n</think>\n\n{answer}"),
        ("gemma4_v2", "<|channel>thought\n{thought}\n<channel|>{answer}"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>final<|message|>{answer}",
        ),
    ],
)
def test_reasoning_has_its_own_token_limit_and_cut_off_replies_are_counted(
    model_of, tmp_path, scored, says, template, reply
):
    model = model_of(template=real.template(template), max_position_embeddings=2048)
    file = tiny.write_rows(tmp_path / "rows.jsonl", FRUIT_ROWS)
    says(lambda prompt: reply.format(thought=THOUGHT * 20, answer="Plum" if "blue" in prompt else "Fig"))
    scores = evaluate(model, file, dtype="fp32")
    assert (scores["exact_match"], scores["macro_f1"], scores["cut_off"]) == (1, 1, 0)
    scores = evaluate(model, file, dtype="fp32", thought_tokens=5)
    assert (scores["exact_match"], scores["cut_off"], scores["cut_off_in_thought"]) == (0, 4, 4)
    assert "cut off in thought   4\n" in scored(model, file, "--thought-tokens=5")


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("qwen2_5", '<tool_call>{"arguments": {"b": "x", "a": 1.0}, "name": "find"}</tool_call>'),
        ("qwen3_coder", "<tool_call><function=find><parameter=b>x</parameter><parameter=a>1</parameter></function>"),
        ("olmo3_instruct", "<function_calls>find(b='x', a=1)</function_calls>"),
    ],
)
def test_each_turn_of_a_tool_trace_is_judged(model_of, tmp_path, says, template, call):
    def trace(name):
        asked = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {"a": 1, "b": "x"}}}]}
        turns = [asked, {"role": "tool", "content": "ripe"}, {"role": "assistant", "content": "Fig"}]
        return [{"messages": [*tiny.chat("red"), *turns]}]

    model = model_of(template=real.template(template), max_position_embeddings=2048)
    says(lambda prompt: "Fig" if "ripe" in prompt else call)
    same, renamed = (evaluate(model, trace(name), dtype="fp32") for name in ("find", "seek"))
    assert (same["replies"], same["exact_match"], renamed["exact_match"]) == (2, 1, 0.5)


@pytest.fixture(scope="module")
def runs(model_of, tmp_path_factory):
    """Three runs on one file. Two of them map its columns, in different ways."""
    folder = tmp_path_factory.mktemp("runs")
    rows = [{"prompt": word, "completion": "cat", "short": "dog runs", "long": "bird"} for word in tiny.WORDS]
    file = tiny.write_rows(folder / "rows.jsonl", rows)
    for name in ("short", "long", "plain"):
        mapping = {} if name == "plain" else {"dataset.columns.completion": name}
        train(folder / name, model=model_of(), dataset=file, max_steps=1, **mapping)
    return folder


def test_all_models_are_scored_with_the_same_column_mapping(runs, scored, refusal):
    file, flags = runs / "rows.jsonl", ("--json", "--no-generate")
    together = scored(runs / "plain", runs / "short", file, *flags)
    (key,) = json.loads((runs / "plain/scores.json").read_text())["scores"]
    assert "short" in key
    for name in ("plain", "short"):
        alone = scored(runs / name, file, "dataset.columns.completion=short", *flags)
        assert (together[name], together["base"]) == (alone["finetuned"], alone["base"])
    assert "Give one dataset.columns" in refusal(runs / "short", runs / "long", file)
    given = scored(runs / "short", runs / "long", file, "dataset.columns.completion=short", *flags)
    assert given["short"] == together["short"]


def test_rows_that_are_too_long_are_counted_beside_the_score_or_refused(runs, model_of, tmp_path, scored, refusal):
    long, cut = {"messages": tiny.chat(THOUGHT * 3, "Fig")}, {"messages": tiny.chat("red", "Fig", THOUGHT * 3, "Plum")}
    file, run = tiny.write_rows(tmp_path / "rows.jsonl", [long, cut, *FRUIT_ROWS * 10]), tmp_path / "run"
    shutil.copytree(runs / "plain", run, ignore=shutil.ignore_patterns("scores.json"))
    table = scored(run, file, "max_seq_len=64", "--no-generate", "--no-base")
    assert "rows not scored   1\nrows cut short    1\n" in table
    (stored,) = json.loads((run / "scores.json").read_text())["scores"].values()
    assert (stored["samples"], stored["rows_not_scored"], stored["rows_cut_short"]) == (41, 1, 1)
    for row in (long, cut):
        with pytest.raises(UserError, match="4 of 8 rows cannot be scored"):
            evaluate(run, [row] * 4 + FRUIT_ROWS, max_seq_len=64)
        tiny.write_rows(file, [*FRUIT_ROWS, row])
        assert "(first: row 4," in refusal(run, model_of(max_position_embeddings=64), file)


def test_a_failed_write_keeps_the_earlier_answers(model_of, tmp_path, monkeypatch, capsys, says):
    def full(descriptor):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    says(lambda prompt: "Fig")
    file, answers = tiny.write_rows(tmp_path / "rows.jsonl", FRUIT_ROWS), tmp_path / "answers.jsonl"
    evaluate(model_of(), file)  # which fills the cache
    answers.write_text("earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(SystemExit):
        main(["eval", str(model_of()), str(file), "--answers", str(answers)])
    assert "Disk quota exceeded" in capsys.readouterr().err
    assert answers.read_text() == "earlier"


@pytest.mark.parametrize(("recipe", "log"), [("full_finetune_single_device", "val_answers"), ("grpo", "rollouts")])
def test_a_run_resumes_past_a_damaged_log(model_of, chats, tmp_path, recipe, log):
    settings = {"model": model_of(), "dataset": chats, "save_every_n_steps": 1}
    if recipe == "grpo":
        settings |= {"grpo": {"rewards": "valid_json", "group_size": 2, "max_new_tokens": 2}}
    else:
        settings |= {"dataset_val": 0.1, "run_val_every_n_steps": 1, "val_answers": 1}
    train(tmp_path, recipe, **settings, max_steps=1)
    with (file := tmp_path / f"{log}.jsonl").open("ab") as opened:
        opened.write(b'\xff{}\n{}\n[1]\n\0\0\0{"step": 2, "ro')
    train(tmp_path, recipe, **settings, max_steps=2, resume_from_checkpoint=True)
    assert {json.loads(line)["step"] for line in file.read_text().splitlines()} == {1, 2}
