"""Every program that prompts the model produces the same token ids as training did."""

import json
import os
import shutil
import urllib.error
from typing import NamedTuple

import pytest
import transformers

from tests.support import tiny
from tests.support.programs import llama_server, needs, ollama_server
from tests.support.running import train
from tests.support.sequences import prepared
from tests.support.templated import model_with, prompts_of, read_to_score
from tests.support.tiny import chat
from torchtune_neuron import Engine, export
from torchtune_neuron.cli.data_files import read_prompts
from torchtune_neuron.generation.answering import encode_prompt
from torchtune_neuron.generation.loading import SavedModel

SYSTEM = 'Say "red" or {{ 1 + 1 }} %} #}\n\tC:\\new é 😀, see /a?sort_key=date'
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": _PARAMETERS}}]
NO_THINKING, THINKING = ({"chat_template_kwargs.enable_thinking": each} for each in (False, True))
LOW_EFFORT = {"chat_template_kwargs.reasoning_effort": "low"}


class Case(NamedTuple):
    template: str
    system: str | None = None
    settings: dict = {}  # noqa: RUF012
    has_tools: bool = False

    def __str__(self):
        return "-".join(
            [
                self.template,
                "with_system" if self.system else "bare",
                *(f"{k[-8:]}={v}" for k, v in self.settings.items()),
            ]
        )


QUICK = [
    Case("qwen3", SYSTEM, NO_THINKING, has_tools=True),
    Case("qwen3_5_nothink", has_tools=True),
    Case("gemma4_v10", SYSTEM, has_tools=True),
    Case("gemma4_v9", None, THINKING, has_tools=True),
    Case("gptoss", SYSTEM, LOW_EFFORT, has_tools=True),
    Case("llama3_1", has_tools=True),
    Case("olmo3_instruct", has_tools=True),
    Case("phi3", SYSTEM),
    Case("mistral_v2", SYSTEM),
]
_PLAIN = ["smollm2", "gemma3", "llama3", "phi3", "phi3_5", "phi4", "phi4_mini", "mistral_v2", "olmo3_think", "qwen2"]
_WITH_TOOLS = ["qwen2_5", "llama3_1", "llama3_2", "lfm2", "lfm2_2_5", "olmo3_instruct", "qwen3_instruct_2507"]
_SWITCHED = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "gemma4", "gemma4_v7", "gemma4_v9", "gemma4_v10"]
ALL = [
    case
    for system in (None, SYSTEM)
    for case in (
        *(Case(name, system) for name in _PLAIN),
        *(Case(name, system, has_tools=True) for name in (*_WITH_TOOLS, "qwen3_thinking_2507")),
        *(Case(name, system, each, has_tools=True) for name in _SWITCHED for each in ({}, THINKING, NO_THINKING)),
        *(Case("gptoss", system, each, has_tools=True) for each in ({}, LOW_EFFORT)),
    )
]
CASES = [pytest.param(case, id=str(case), marks=[] if case in QUICK else [pytest.mark.long]) for case in ALL]


class Trained(NamedTuple):
    template: str
    final: os.PathLike
    rows_file: os.PathLike
    requests: list  # pairs of the messages before an answer, and their tools
    ids: list  # the token ids that preceded each answer in training


@pytest.fixture(scope="module", params=CASES)
def trained(request, model_of, tmp_path_factory):
    case, folder = request.param, tmp_path_factory.mktemp("prompting")
    requests = [(chat("red"), None), (chat("red", "cat", "blue", "dog", " green\n"), None)]
    requests += [(chat("slow"), TOOLS)] if case.has_tools else []
    rows = [{"messages": [*asked, {"role": "assistant", "content": "bird"}], "tools": x} for asked, x in requests]
    settings = {
        "model": model_with(case.template, model_of, folder / "base"),
        "dataset": {"source": str(tiny.write_rows(folder / "rows.jsonl", rows)), "system_prompt": case.system},
        "chat_template_date": "2001-02-03",
        **case.settings,
    }
    train(folder / "run", max_steps=1, **settings)
    final = shutil.copytree(folder / "run/final", folder / "elsewhere/model")
    return Trained(case.template, final, folder / "rows.jsonl", requests, prompts_of(prepared(**settings).data.train))


def test_our_own_commands(trained):
    saved, file = SavedModel(str(trained.final)), str(trained.rows_file)
    loaded = saved.load("cpu", "fp32")
    assert [encode_prompt(loaded, *each).ids for each in trained.requests] == trained.ids
    assert prompts_of(read_to_score(saved, file)) == trained.ids
    assert prompts_of(read_prompts(saved, [file])[0]) == trained.ids
    assert prompts_of(prepared(model=trained.final, dataset=file).data.train) == trained.ids
    with Engine.open(trained.final, device="cpu", dtype="fp32") as engine:
        assert prompts_of(engine.tokenize(map(json.loads, trained.rows_file.read_text().splitlines()))) == trained.ids


def test_transformers(trained):
    theirs = transformers.AutoTokenizer.from_pretrained(trained.final)
    for (messages, tools), ids in zip(trained.requests, trained.ids, strict=True):
        assert theirs.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"] == ids


@needs("llama-server")
def test_llama_cpp(trained, tmp_path):
    decode = SavedModel(str(trained.final)).chat_format.tokenizer.decode
    with llama_server(export(trained.final, tmp_path / "phi3.gguf", quantize="f32")) as post:
        for (messages, tools), ids in zip(trained.requests, trained.ids, strict=True):
            prompt = post("apply-template", messages=messages, **({"tools": tools} if tools else {}))["prompt"]
            theirs = post("tokenize", content=prompt, add_special=True)["tokens"]
            assert decode(theirs) == decode(ids)
            assert theirs == ids


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as created:
        yield created


@needs("ollama")
def test_ollama(trained, ollama, tmp_path):
    export(trained.final, tmp_path / "model.gguf", quantize="f32")
    tokenizer = SavedModel(str(trained.final)).chat_format.tokenizer
    with ollama(tmp_path / "Modelfile") as ask:
        for (messages, tools), ids in zip(trained.requests, trained.ids, strict=True):
            body = {"messages": messages, "tools": tools}
            if tools and trained.template == "lfm2":  # which lists tools, but cannot write a call
                with pytest.raises(urllib.error.HTTPError, match="400"):
                    ask(**body)
                continue
            text = ask(**body, _debug_render_only=True)["_debug_info"]["rendered_template"]
            assert text.removeprefix("<bos>") == tokenizer.decode(ids).removeprefix("<bos>")
            assert ask(**body, options={"num_predict": 1})["prompt_eval_count"] == len(ids)
