"""How a model gets its default system prompt and template variables, and how later stages inherit them."""

import json
import shutil

import pandas
import pytest
import tokenizers
import transformers

from tests.support import real, tiny
from tests.support.running import train
from tests.support.sequences import prepared
from tests.support.templated import read_to_score
from tests.support.tiny import chat
from torchtune_neuron import UserError, export, load
from torchtune_neuron.cli import main
from torchtune_neuron.generation.loading import SavedModel


@pytest.fixture
def rows(tmp_path):
    def write(name, *systems, **columns):
        chats = [{"messages": chat(f"{name} {n}", "cat", system=each), **columns} for n, each in enumerate(systems)]
        return str(tiny.write_rows(tmp_path / f"{name}.jsonl", chats))

    return write


def prompts(dataset, folder):
    decode = SavedModel(str(folder)).chat_format.tokenizer.decode
    return [decode(dataset[index].last_exchange()[0].tolist()) for index in range(len(dataset))]


def systems(dataset, folder):
    return [each.partition("system\n")[2].partition("<|im_end|>")[0] or None for each in prompts(dataset, folder)]


def served(folder, **variables):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(chat("red"), tokenize=False, add_generation_prompt=True, **variables)


@pytest.mark.parametrize(
    ("trained", "default"), [(("slow", "slow"), "slow"), (("slow", None), None), (("a", "b"), None)]
)
def test_a_system_message_that_all_rows_have_is_the_default(model_of, rows, tmp_path, trained, default):
    settings = {"model": model_of(), "dataset": rows("a", *trained), "dataset_val": rows("b", None, "own")}
    assert systems(prepared(**settings).data.validation, model_of()) == [default, "own"]
    train(tmp_path / "run", max_steps=1, **settings)
    assert ("system\nslow" in served(tmp_path / "run/final")) == bool(default)


@pytest.fixture(scope="module")
def first_stage(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    source = tiny.write_rows(folder / "rows.jsonl", [{"prompt": "red", "completion": "cat"}])
    train(folder / "run", model=model_of(), dataset=source, dataset__system_prompt="slow", lora=True, max_steps=1)
    return folder / "run"


@pytest.mark.parametrize("start", ["final", "adapter"])
@pytest.mark.parametrize(("given", "expected"), [(None, ["slow", "own"]), ("new", ["new"] * 2), ("", [None] * 2)])
def test_the_next_stage_inherits_the_system_prompt_unless_one_is_given(
    first_stage, model_of, rows, start, given, expected
):
    model = {"model": first_stage / "final"}
    if start == "adapter":
        model = {"model": model_of(), "lora": {"init_from": str(first_stage / "adapter")}}
    found = prepared(**model, dataset={"source": rows("a", None, "own"), "system_prompt": given})
    assert systems(found.data.train, model_of()) == expected
    assert found.prompting.system_prompt == expected[0]


def test_dpo_passes_the_system_prompt_on(first_stage, pairs, tmp_path):
    train(tmp_path, "dpo", model=first_stage / "final", dataset=pairs, max_steps=1)
    assert served(tmp_path / "final") == served(first_stage / "final")
    assert "system\nslow" in served(tmp_path / "final")


@pytest.mark.parametrize(("trained", "expected"), [(None, ["slow", "own"]), ("old", ["slow", "slow"])])
def test_held_out_rows_lose_their_system_message_only_if_training_rows_did(model_of, rows, tmp_path, trained, expected):
    held_out = rows("b", None, "own")
    settings = {"model": model_of(), "dataset": {"source": rows("a", trained), "system_prompt": "slow"}}
    assert systems(prepared(**settings, dataset_val=held_out).data.validation, model_of()) == expected
    train(tmp_path / "run", max_steps=1, **settings)
    saved = SavedModel(str(tmp_path / "run"))
    assert systems(read_to_score(saved, held_out), model_of()) == expected
    assert systems(read_to_score(saved, held_out, base=SavedModel(str(model_of()))), model_of()) == expected


def test_validation_rows_are_formatted_like_training_rows(model_of, tmp_path):
    def write(name, **row):
        return str(tiny.write_rows(tmp_path / f"{name}.jsonl", [row]))

    dataset = {"source": write("a", Q="red", A="cat"), "columns": {"prompt": "Q", "completion": "A"}}
    for file in (
        write("b", Q="blue", A="dog", prompt="x", completion="y"),
        write("c", prompt="blue", completion="dog"),
    ):
        data = prepared(model=model_of(), dataset=dataset | {"prompt_style": "alpaca"}, dataset_val=file).data
        assert prompts(data.validation, model_of()) == [prompts(data.train, model_of())[0].replace("red\n", "blue\n")]


def test_a_prompt_from_the_environment_is_saved_and_one_with_a_key_is_refused(model_of, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("SYSTEM_PROMPT", "Link to /a?sort_key=date, slowly")
    settings = {"model": model_of(), "dataset": rows("a", None), "max_steps": 1}
    train(tmp_path / "run", **settings, dataset__system_prompt="${oc.env:SYSTEM_PROMPT}")
    assert "Link to /a?sort_key=date, slowly" in served(tmp_path / "run/final")
    with pytest.raises(UserError, match="system prompt is saved with the model"):
        train(tmp_path / "other", **settings, dataset__system_prompt="Use hf_" + "aB3" * 11)
    assert not (tmp_path / "other").exists()


def test_a_variable_that_all_rows_set_is_the_default_and_a_caller_can_still_change_it(model_of, rows, tmp_path):
    base = model_of(template=real.template("qwen3"))
    train(tmp_path, model=base, dataset=rows("a", None, None, enable_thinking=False), max_steps=1)
    assert served(tmp_path / "final") == served(base, enable_thinking=False) != served(base)
    assert served(tmp_path / "final", enable_thinking=True) == served(base)


def test_a_copy_that_transformers_saved_keeps_the_defaults(first_stage, tmp_path):
    folder = shutil.copytree(first_stage / "final", tmp_path / "copy", ignore=shutil.ignore_patterns("prompting.json"))
    assert SavedModel(str(folder)).chat_format.render(chat("red"), prompt=True) == served(first_stage / "final")


def test_transformers_splits_text_as_training_did(model_of, rows, tmp_path):
    base = shutil.copytree(model_of(), tmp_path / "base")
    backend, splitters = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json")), tokenizers.pre_tokenizers
    backend.pre_tokenizer = splitters.Sequence([splitters.Split("e", "isolated"), backend.pre_tokenizer])
    backend.save(str(base / "tokenizer.json"))
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"tokenizer_class": "GPT2Tokenizer"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    train(tmp_path / "run", model=base, dataset=rows("a", None), max_steps=1)
    before, after = (transformers.AutoTokenizer.from_pretrained(each) for each in (base, tmp_path / "run/final"))
    ids = SavedModel(str(base)).chat_format.tokenizer.encode("red green")
    assert before.encode("red green", add_special_tokens=False) != ids
    assert after.encode("red green", add_special_tokens=False) == ids


def test_grpo_on_a_base_model_exports_the_end_of_a_turn(model_of, pairs, tmp_path):
    grpo = {"rewards": ["regex:e"], "group_size": 2, "max_new_tokens": 2}
    train(tmp_path, "grpo", model=model_of(template=None), dataset=pairs, grpo=grpo, max_steps=1)
    end = tiny.SPECIAL.index("<|im_end|>")
    assert end in transformers.GenerationConfig.from_pretrained(tmp_path / "final").eos_token_id


def test_ollamas_context_covers_the_longest_sequence_of_any_stage(model_of, rows, tmp_path):
    source = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": "é" * 1300, "completion": "cat"}])
    train(tmp_path / "first", model=model_of(max_position_embeddings=40960), dataset=source, max_steps=1)
    train(tmp_path / "second", model=tmp_path / "first/final", dataset=rows("a", None), max_steps=1)
    export(tmp_path / "second", tmp_path / "model.gguf")
    assert "PARAMETER num_ctx 6144\n" in (tmp_path / "Modelfile").read_text()


def test_a_model_that_ollama_would_prompt_differently_gets_no_usable_modelfile(model_of, tmp_path):
    export(model_of("gemma4_unified"), tmp_path / "model.gguf")  # whose template is not Gemma 4's
    assert all(line.startswith("#") for line in (tmp_path / "Modelfile").read_text().splitlines())


def test_a_dataframe_is_refused_as_a_list_of_prompts(model_of):
    model, table = load(model_of(), dtype="fp32"), pandas.DataFrame({"prompt": ["red", "blue"]})
    with pytest.raises(UserError, match=r"table with the columns \['prompt'\]"):
        model.generate(table)
    assert len(model.generate(table["prompt"], max_new_tokens=1)) == 2


def test_generate_keeps_the_earlier_answers_until_the_new_ones_are_complete(model_of, tmp_path, monkeypatch):
    source = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": each} for each in ("red", "", "", "blue")])
    (output := tmp_path / "answers.jsonl").write_text("earlier")
    words = ["generate", str(model_of()), "--file", str(source), "--output", str(output), "--max-new-tokens", "1"]

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("torchtune_neuron.cli.generate_file.complete_groups", interrupt)
        main(words)
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("earlier", 2)
    main(words)
    assert [json.loads(line)["answer"] is None for line in output.read_text().splitlines()] == [
        False,
        True,
        True,
        False,
    ]
