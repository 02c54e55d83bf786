"""The measures that `tune eval` picks from the data, against scikit-learn, SciPy, transformers and TRL."""

import json
import re

import pytest
import torch
import transformers
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, confusion_matrix

from tests.support import real, tiny
from tests.support.running import their_model, train
from torchtune_neuron import evaluate
from torchtune_neuron.cli import main


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def wilson(right, count):
    return pytest.approx(binomtest(right, count).proportion_ci(method="wilson"), abs=1e-6)


def test_each_field_is_scored_by_value_where_it_is_expected(model_of, tmp_path, scored, says):
    cases = {
        "red": ({"n": 1, "at": {"city": "A"}, "tags": [1, 2]}, '{"tags": [1, 2], "at": {"city": "A"}, "n": 1.0}'),
        "green": ({"n": 1, "at": {"city": "B"}, "tags": [1, 2]}, '{"n": true, "at": {"city": "B"}, "tags": [2, 1]}'),
        "blue": ({"n": None, "at": {"city": "C"}}, '{"at": {"city": "C"}}'),
        "cat": ({"n": 4, "at": {"city": "D"}}, '{"n": 4, "at": "D", "more": 0}'),
        "dog": ({"n": 5, "at": {"city": "E"}}, '```{"n": 5, "at": {"city": "E"}}```'),
    }
    rows = [{"prompt": word, "completion": json.dumps(value), "model": word} for word, (value, _) in cases.items()]
    rows += [{"prompt": "bird", "completion": '```json\n{"n": 6}\n```'}, {"prompt": "fast", "completion": "plain"}]
    said = {word: text for word, (_, text) in cases.items()} | {"bird": '{"n": 6}', "fast": "{}"}
    says(lambda prompt: next(text for word, text in said.items() if word in prompt))
    file, answers = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "answers.jsonl"
    model = model_of(max_position_embeddings=2048)
    scores = scored(model, file, "--json", "--answers", answers)["model"]
    assert (scores["valid_json"], scores["exact_match"]) == (5 / 6, 1 / 7)
    assert scores["fields"] == {"n": 3 / 6, "at.city": 3 / 5, "tags": 1 / 2}
    assert scores["intervals"]["fields.at.city"] == wilson(3, 5)
    assert scores["intervals"]["valid_json"] == wilson(5, 6)
    assert evaluate(model, file, dtype="fp32") == scores
    assert re.search(r"field at\.city +60\.0% \(23\.1% to 88\.2%\)", scored(model, file))
    line = lines_of(answers)[1]
    assert (line["prompt"], line["model"], line["source_model"]) == ("green", "model", "green")
    assert (line["match"], line["wrong_fields"], line["expected"]) == (False, ["n", "tags"], rows[1]["completion"])


def test_calls_are_scored_where_due_and_counted_where_not(model_of, tmp_path, scored, says):
    def written(*calls):
        return "".join(f"<tool_call>\n{json.dumps({'name': x, 'arguments': y})}\n</tool_call>" for x, y in calls)

    find, seek = ("find", {"a": 1}), ("seek", {"b": "x"})
    cases = {
        "red": ([find], written(("find", {"a": 1.0}))),
        "green": ([find, seek], written(seek, find)),
        "blue": ([find], written(("find", {"a": "9" * 150}))),  # far longer than the expected call
        "cat": ([find], written(("seek", {"a": 1}))),
        "dog": ([find], written(find, find)),
        "bird": ([find], "No"),
        "fast": ([], written(find)),
        "slow": ([], "<tool_call>\n{oops"),
        "today": ([], "Yes"),
    }
    rows = []
    for word, (calls, _) in cases.items():
        functions = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        answer = {"tool_calls": functions} if calls else {"content": "It is so"}
        rows.append({"messages": [*tiny.chat(f"#{word}#"), {"role": "assistant", **answer}]})
    says(lambda prompt: cases[prompt.split("#")[-2].strip()][1])
    model = model_of(template=real.template("qwen2_5"), max_position_embeddings=2048)
    file, answers = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "answers.jsonl"
    scores = scored(model, file, "--json", "--answers", answers)["model"]
    names = [
        ["find", "find seek", "find", "find", "find", "find"],
        ["find", "find seek", "find", "seek", "find find", ""],
    ]
    assert (scores["right_tool"], scores["right_arguments"]) == (accuracy_score(*names), 2 / 6)
    due, made = [bool(calls) for calls, _ in cases.values()], ["<tool_call>" in text for _, text in cases.values()]
    assert scores["needless_call"] == confusion_matrix(due, made, normalize="true")[0, 1]
    assert scores["intervals"]["needless_call"] == wilson(2, 3)
    assert [line.get("right_arguments") for line in lines_of(answers)] == [True] * 2 + [False] * 4 + [None] * 3


def test_a_turn_is_written_with_the_messages_before_it(model_of, tmp_path, scored, says):
    says(lambda prompt: "Fig")
    chat = tiny.chat("red", "Fig", "blue", "Plum")
    first = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": chat, "id": 7}])
    second = tiny.write_rows(tmp_path / "b.jsonl", [{"prompt": "cat", "completion": "Fig", "id": 8}])
    scored(model_of(), f"dataset=[{first},{second}]", "--answers", tmp_path / "answers.jsonl")
    found = [
        [x[key] for key in ("source", "id", "prompt", "expected", "match")]
        for x in lines_of(tmp_path / "answers.jsonl")
    ]
    assert found == [[0, 7, chat[:1], "Fig", True], [0, 7, chat[:3], "Plum", False], [1, 8, "cat", "Fig", True]]


def their_log_probs(folder, rows):
    """Returns the summed log-probabilities of the chosen and the rejected answers, and their lengths."""
    from trl.trainer.utils import selective_log_softmax

    tokenizer, model, found = transformers.AutoTokenizer.from_pretrained(folder), their_model(folder), []
    for messages in (tiny.chat(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")):
        start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"][:-1]])
        values = selective_log_softmax(model(ids).logits[:, start - 1 : -1], ids[:, start:])
        found.append([values.sum().item(), values.numel()])
    return torch.tensor(found).view(-1, 2, 2).unbind(-1)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    """Pairs of which a few go against what training prefers."""
    rows = tiny.pair_rows(24, seed=5)
    rows[::8] = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[::8]]
    return tiny.write_rows(tmp_path_factory.mktemp("pairs") / "held_out.jsonl", rows)


def test_a_chain_of_stages_is_scored_on_several_files(model_of, chats, pairs, held_out, tmp_path, scored, says, capsys):
    sft, dpo, rows = tmp_path / "sft", tmp_path / "dpo", lines_of(held_out)
    train(sft, model=model_of(), dataset=chats, max_steps=2)
    last = train(dpo, "dpo", model=sft / "final", dataset=pairs, dataset_val=held_out, max_steps=1, val_answers=0)[-1]
    by_file = scored(sft, dpo, chats, held_out, "--json", "--no-generate")
    assert [list(each) for each in by_file.values()] == [["base", "sft", "dpo"]] * 2
    assert by_file[str(chats)]["sft"] == scored(sft, chats, "--json", "--no-generate")["finetuned"]
    scores = by_file[str(held_out)]

    (before, lengths), (after, _) = (their_log_probs(run / "final", rows) for run in (sft, dpo))
    ways = {"reference": after - before, "sum": after, "mean": after / lengths, "mean before": before / lengths}
    right = {name: int((values[:, 0] > values[:, 1]).sum()) for name, values in ways.items()}
    assert right["mean"] != right["sum"]
    says(lambda prompt: "cat")
    scored(dpo, held_out, "--no-base", "--answers", tmp_path / "answers.jsonl")
    margins = [line["preference_margin"] for line in lines_of(tmp_path / "answers.jsonl")]
    assert margins == pytest.approx((-ways["reference"].diff()).flatten().tolist(), abs=1e-3)
    assert scores["dpo"]["preference_accuracy"] == right["reference"] / 24 == pytest.approx(last["val_accuracy"])
    assert scores["dpo"]["intervals"]["preference_accuracy"] == wilson(right["reference"], 24)
    assert scores["dpo"]["likelihood_accuracy"] == right["mean"] / 24
    assert scores["sft"]["preference_accuracy"] == right["mean before"] / 24
    assert scores["dpo"]["loss"] == pytest.approx(-after[:, 0].sum().item() / lengths[:, 0].sum().item(), rel=1e-4)

    table = scored(sft, dpo, chats, held_out, "--no-generate")
    assert re.match(rf" +base +sft +dpo\n{chats}\n  samples +22 +22 +22\n.*\n{held_out}\n", table, re.DOTALL)
    assert "Preference accuracy of base, sft: by mean log-probability per token." in table
    main(["compare", str(sft), str(dpo), "--output", str(tmp_path / "picture")])
    assert re.search(rf"preference accuracy on \S+ .*  {right['reference'] / 24:.1%} \(", capsys.readouterr().out)

    (sft / "final").rename(sft / "moved")
    assert evaluate(dpo, held_out, generate=False)["preference_by"] == "likelihood"
    assert evaluate(dpo, held_out, generate=False, base_model=sft / "moved")["preference_by"] == "reference"
    assert evaluate(dpo, held_out, generate=False, base_model=model_of())["preference_by"] == "likelihood"


@pytest.mark.parametrize("variant", ["qlora", "named reference", "earlier adapter", "simpo"])
def test_preference_margins_are_those_of_the_runs_validation(
    model_of, pairs, held_out, tmp_path, scored, says, variant
):
    job = {"model": model_of(), "dataset": pairs, "max_steps": 1}
    lora = {"lora": {"rank": 2}} if variant == "earlier adapter" else {}
    if variant in ("named reference", "earlier adapter"):
        train(tmp_path / "first", **job, **lora)
    settings = {
        "qlora": {"lora": {"rank": 2, "quantize_base": "nf4"}},
        "named reference": {"dpo.reference": tmp_path / "first/final"},
        "earlier adapter": {"lora.init_from": tmp_path / "first/adapter"},
        "simpo": {"dpo.loss": "simpo"},
    }[variant]
    last = train(tmp_path / "run", "dpo", **job, dataset_val=held_out, val_answers=0, **settings)[-1]
    says(lambda prompt: "cat")
    scores = scored(tmp_path / "run", held_out, "--no-base", "--json", "--answers", tmp_path / "answers.jsonl")["model"]
    margins = [line["preference_margin"] for line in lines_of(tmp_path / "answers.jsonl")]
    assert 0.1 * sum(margins) / 24 == pytest.approx(last["val_margin"], rel=1e-2)
    assert scores["preference_accuracy"] == pytest.approx(last["val_accuracy"])


def test_a_reward_model_ranks_pairs_as_in_transformers(model_of, pairs, held_out, tmp_path, scored):
    run = tmp_path / "run"
    last = train(run, "reward_model", model=model_of(), dataset=pairs, dataset_val=held_out, max_steps=1)[-1]
    scores = scored(run, held_out, "--json", "--answers", tmp_path / "answers.jsonl")["finetuned"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "final")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "final")

    def score(row, side):
        return model(torch.tensor([tokenizer.apply_chat_template(tiny.chat(row["prompt"], row[side]))["input_ids"]]))

    margins = [(score(row, "chosen").logits - score(row, "rejected").logits).item() for row in lines_of(held_out)]
    lines = [line for line in lines_of(tmp_path / "answers.jsonl") if line["model"] == "finetuned"]
    assert [line["preference_margin"] for line in lines] == pytest.approx(margins, abs=1e-4)
    assert scores["preference_accuracy"] == sum(x > 0 for x in margins) / 24 == pytest.approx(last["val_accuracy"])
