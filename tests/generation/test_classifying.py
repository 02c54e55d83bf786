"""Labels with probabilities and reward scores, against transformers scoring each sequence alone."""

import json
import shutil

import numpy as np
import pandas
import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.running import ROOT, train
from tests.support.sequences import prepared
from tests.support.simulated_gpu import on_gpu
from tests.support.templated import model_with
from tests.support.vision_models import hf_inputs, hf_processor, image_chat, picture, write_vision_model
from torchtune_neuron import UserError, evaluate, load
from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.cli import main
from torchtune_neuron.data.encoding.label_tokens import LabelTokens
from torchtune_neuron.evaluation.confidence import confidence_measures
from torchtune_neuron.generation import classifying
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.modules import TargetLogits

long = pytest.mark.long
LABELS = ["cat", "cat runs", "cat sings", "dog"]  # one is the start of others, so the end token matters
CHATS = [
    tiny.chat("red", system="slow today"),
    tiny.chat("green blue", system="slow today"),
    tiny.chat("red", system="slow today"),
    tiny.chat("red", "bird", "fast"),
]
TICKETS = [{"Text": word, "Size": n % 3, "Kind": LABELS[n % 4]} for n, word in enumerate(tiny.WORDS)]
FORMAT = {"prompt": "{Size}: {Text}", "completion": "{Kind}"}


@torch.no_grad()
def their_log_prob(model, inputs, start):
    """Sums over the tokens from `start` on, except the newline that follows the end token."""
    ids, log_probs = inputs["input_ids"][0], model(**inputs).logits[0].log_softmax(1)
    return sum(log_probs[at - 1, ids[at]].item() for at in range(start, len(ids) - 1))


def theirs(folder, chats, labels=LABELS):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    encode = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template

    def log_prob(chat, label):
        whole = encode([*chat, {"role": "assistant", "content": label}], return_tensors="pt")
        return their_log_prob(model, whole, len(encode(chat, add_generation_prompt=True)["input_ids"]))

    return torch.tensor([[log_prob(chat, label) for label in labels] for chat in chats]).double().softmax(1).numpy()


def assert_close(found, expected, labels=LABELS):
    np.testing.assert_allclose([[each[label] for label in labels] for each in found], expected, rtol=2e-3)
    assert all(list(each.values()) == sorted(each.values(), reverse=True) for each in found)


@pytest.fixture(scope="module")
def run(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    dataset = {
        "source": str(tiny.write_rows(folder / "rows.jsonl", TICKETS)),
        "format": FORMAT,
        "system_prompt": "slow",
    }
    train(folder / "run", model=model_of(), dataset=dataset, max_steps=6)
    return folder / "run"


@pytest.fixture(scope="module")
def of_tickets(run):
    return theirs(run / "final", [tiny.chat(f"{row['Size']}: {row['Text']}", system="slow") for row in TICKETS])


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5", pytest.param("lfm2", marks=long)])
def test_probabilities_are_those_of_each_label_alone(model_of, family, monkeypatch):
    model, expected = load(model_of(family), dtype="fp32"), theirs(model_of(family), CHATS)
    assert_close(model.classify(CHATS, LABELS), expected)
    model._loaded.model.logits_per_chunk = 3 * 331
    for name, value in {"_LARGEST_PASS": 30, "_TOKENS_AT_ONCE": 250}.items():
        monkeypatch.setattr(classifying, name, value)
    assert_close(model.classify(iter(CHATS), np.array(LABELS)), expected)
    assert model.classify([], LABELS) == []


def on_a_gpu(folder):
    return load(folder, device="cuda", dtype="fp32").classify(CHATS, LABELS)


@long
def test_a_gpu_gives_the_same_probabilities(model_of):
    assert_close(on_gpu("h100", on_a_gpu, model_of()), theirs(model_of(), CHATS))


def test_the_head_runs_once_for_each_slot_that_predicts(model_of, monkeypatch):
    model, rows, at = load(model_of(), dtype="fp32"), [], TargetLogits.at
    monkeypatch.setattr(TargetLogits, "at", lambda *given: rows.append(len(logits := at(*given))) or logits)
    model.classify("red", LABELS)
    encode = model._loaded.chat_format.tokenizer.encode
    assert rows == [len({tuple(ids[:end]) for ids in map(encode, LABELS) for end in range(len(ids) + 1)})]


def test_images_are_seen(tmp_path):
    folder, labels = write_vision_model(tmp_path, "qwen3_vl"), LABELS[:2]
    model, processor = transformers.AutoModelForImageTextToText.from_pretrained(folder), hf_processor(folder)
    images, expected = [picture(0), picture(1)], []
    for image in images:
        start = hf_inputs(processor, image_chat("red"), [image], add_generation_prompt=True)["input_ids"].shape[1]
        wholes = (hf_inputs(processor, image_chat("red", label), [image]) for label in labels)
        expected.append(torch.tensor([their_log_prob(model, each, start) for each in wholes]).double().softmax(0))
    assert not torch.allclose(*expected, rtol=1e-2, atol=0)
    ours = load(folder, dtype="fp32")
    assert_close(ours.classify(["red", "red"], labels, images=images), np.stack(expected), labels)
    rows = [{"prompt": "red", "image": image} for image in images]
    assert_close(ours.classify(rows, labels), np.stack(expected), labels)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gemma4", "gptoss", "llama3", "phi3", "deepseekv3"])
def test_labels_have_the_tokens_of_training(model_of, tmp_path, template):
    folder, labels = model_with(template, model_of, tmp_path / "model"), ["cat", "dog runs", "a <eos> b"]
    rows = [
        {"messages": [*chat, {"role": "assistant", "content": label}], "chat_template_kwargs": variables}
        for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True})
        for chat in CHATS[1::2]
        for label in labels
    ]
    data = prepared(model=folder, dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows)).data.train
    tokens = LabelTokens(SavedModel(str(folder)).chat_format, labels)
    assert len(data) == len(rows)
    for index in range(len(data)):
        prompt, answer, _ = data[index].last_exchange()
        assert tokens.after(prompt)[index % 3].tolist() == answer.tolist()


def test_rows_are_read_as_in_training_and_get_its_labels(run, of_tickets):
    model = load(run, dtype="fp32")
    assert model.labels == LABELS
    assert_close(model.classify(TICKETS), of_tickets)
    assert_close(model.classify(pandas.DataFrame(TICKETS).drop(columns="Kind")), of_tickets)
    assert_close(model.classify("0: red"), of_tickets[:1])
    assert_close(model.classify(TICKETS[0], system="fast"), theirs(run / "final", [tiny.chat("0: red", system="fast")]))
    with pytest.raises(UserError, match=r"Text 1: .*\{Size\}"):
        model.classify([TICKETS[0], {"Text": "red"}])


def test_the_command_classifies_a_question_and_a_file(run, of_tickets, tmp_path, capsys):
    main(["generate", str(run), "0: red", "--classify", "--dtype=fp32"])
    printed = [line.split("  ") for line in capsys.readouterr().out.splitlines()]
    assert {label: float(value) for value, label in printed} == pytest.approx(
        dict(zip(LABELS, of_tickets[0], strict=True)), abs=1e-3
    )

    rows = [{"Text": "red " * 600, "Size": 1}, *(row | {"probability": 7} for row in TICKETS)]
    file, output = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "labelled.jsonl"
    main(["generate", str(run), "--classify", "--dtype=fp32", "--file", str(file), "--output", str(output)])
    too_long, *lines = map(json.loads, output.read_text().splitlines())
    assert too_long["answer"] is None
    assert_close([line["probabilities"] for line in lines], of_tickets)
    assert [line["answer"] for line in lines] == [LABELS[best] for best in of_tickets.argmax(1)]
    assert (lines[0]["row"], lines[0]["expected"], lines[0]["source_probability"]) == (1, "cat", 7)
    assert len(prepared(model=run / "final", dataset=output).data.train) == len(TICKETS)


def test_eval_ranks_the_labels_of_training_even_if_the_file_has_few(run, of_tickets, chats):
    scores = evaluate(run, TICKETS[:3], dtype="fp32")
    is_right = of_tickets[:3].argmax(1) == np.arange(3)
    expected = confidence_measures(of_tickets[:3].max(1), is_right, np.arange(3))
    assert (scores["labels"], scores["classify_accuracy"]) == (4, pytest.approx(is_right.mean()))
    assert {name: scores[name] for name in expected.scores} == pytest.approx(expected.scores, abs=1e-3)
    assert expected.scores.keys() <= scores["intervals"].keys()
    other_task = [row | {"Kind": ("red", "blue")[n % 2]} for n, row in enumerate(TICKETS[:4])]
    assert evaluate(run, other_task, dtype="fp32")["labels"] == 2
    assert "labels" not in evaluate(run, [row | {"Kind": row["Text"]} for row in TICKETS[:3]], dtype="fp32")


def test_confidence_measures():
    confidence, is_right = np.array([0.35, 1.0, 0.92, 0.31, 0.65]), np.array([False, True, False, True, True])
    assert confidence_measures(confidence, is_right, np.arange(5)).scores == pytest.approx(
        {
            "classify_accuracy": 3 / 5,
            "accuracy_surest_50": 2 / 3,
            "accuracy_surest_80": 2 / 4,
            "calibration_error": (abs(1 - 0.66) + abs(1 - 0.65) + abs(1 - 1.92)) / 5,
        }
    )


def answered(*answers, **columns):
    return [{"prompt": f"red {number}", "completion": answer, **columns} for number, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (answered("dog", "cat"), LABELS),
        (answered("dog", "cat", "bird"), ["bird", *LABELS]),
        (answered("dog", "cat", "dog", "cat", system="fast"), ["cat", "dog"]),
        (answered(" red", " blue", " red", "red"), [" blue", " red"]),
        (answered("red", "blue", "green"), []),
        (answered("dog", "cat", "dog", "cat", "red\nblue"), []),
        (answered("dog", "cat", "dog", "cat", reasoning="slow"), []),
        (answered(*["red", "hf_" + "aB3dE6gH9j" * 3 + "kL2m"] * 2), []),
        (answered(*list(map(str, range(1001))) * 2), []),
    ],
)
def test_a_later_stage_keeps_the_labels_only_for_the_same_task(run, tmp_path, rows, expected):
    rows = [
        {"messages": tiny.chat(row["prompt"], f"<think>slow</think>{row['completion']}")} if "reasoning" in row else row
        for row in rows
    ]
    job = prepared(model=run / "final", dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert job.prompting.labels == expected


def test_a_released_record_has_no_labels():
    assert Prompting.read(next((ROOT / "tests/released").rglob("prompting.json")).parent).labels == []


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        ("red", None, "no recorded labels"),
        ("red", "cat", "list of texts"),
        ("red", ["cat"], "from 2 to"),
        ("red", [0, 1], "text of an answer"),
        ("red", ["cat", " "], "answer is empty"),
        ("red", ["cat", "cat<|im_end|>"], "are the same"),
        (["red", tiny.chat("red", "cat")], LABELS, "Text 1: it already ends with an answer"),
        ("red" + " red" * 150, ["cat", "~" * 300], "With the longest label"),
        ([{"text": "red"}], LABELS, "must have a question"),
    ],
    ids=range(9),
)
def test_bad_input_is_refused(model_of, texts, labels, message):
    with pytest.raises(UserError, match=message):
        load(model_of(), dtype="fp32").classify(texts, labels)


def test_the_command_refuses_before_the_weights_load(model_of, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(SavedModel, "load", None)
    plain = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "red"}]))
    for words, message in [
        (["red", "--classify"], "--labels A B"),
        (["red", "--labels", "a", "b"], "Add --classify"),
        (["red", "--classify", "--temperature=0"], "no use for --temperature"),
        (["--classify", "--labels", "a", "b", "--file", plain], "Row 0: Only a question"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["generate", str(model_of()), *words])
        assert message in capsys.readouterr().err


def test_a_reward_model_scores_as_transformers_does(model_of, tmp_path):
    torch.manual_seed(0)
    folder = shutil.copytree(model_of(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    their_model = transformers.AutoModelForSequenceClassification.from_pretrained(model_of(), num_labels=1).eval()
    their_model.save_pretrained(folder)
    encode = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    chats = [tiny.chat("red", label) for label in LABELS]
    expected = [their_model(**encode(chat, return_tensors="pt")).logits.item() for chat in chats]
    model = load(folder, dtype="fp32")
    for scores in (model.score(chats), model.score("red", LABELS), model.score(["red"] * 4, LABELS)):
        assert scores == pytest.approx(expected, abs=1e-5)
    for call, message in [
        (lambda: model.score("red"), "no answer to score"),
        (lambda: model.score(["red", "blue"], LABELS), "2 prompts, but 4 answers"),
        (lambda: model.generate("red"), "writes no text"),
        (lambda: load(model_of()).score(chats), "needs a reward model"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
