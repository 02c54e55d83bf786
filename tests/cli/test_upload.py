"""What `tune upload` publishes and removes, against a local stand-in for the Hub."""

import json
import shutil
from functools import partial

import huggingface_hub
import pytest
import yaml

from tests.support.local_hub import COMMIT, TOKEN, local_hub
from tests.support.running import train
from torchtune_neuron import UserError
from torchtune_neuron.exporting import upload as uploading
from torchtune_neuron.generation.loading import SavedModel

UNRELATED = [".gitattributes", "notes.md", "model.gguf", "probe.safetensors", "onnx/model.safetensors", "tokenizer.md"]
SINGLE = ["config.json", "model.safetensors"]
TWO = ["config.json", "model.safetensors.index.json", *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2))]
THREE = ["config.json", "model.safetensors.index.json", *(f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3))]
PICKLED = ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-00001-of-00002.bin"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
TEMPLATES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"]


@pytest.fixture
def hub(monkeypatch):
    with local_hub() as server:
        monkeypatch.setattr(uploading, "HfApi", partial(huggingface_hub.HfApi, endpoint=server.address))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")

        def published(folder, **options):
            uploading.upload(folder, "me/model", TOKEN, private=False, **options)
            return server.repositories["me/model"]

        server.published = published
        yield server


def folder_with(folder, names, **contents):
    shards = {"weight_map": {name: name for name in names if "-of-" in name}}
    for name in names:
        content = shards if name.endswith("index.json") else contents.get(name.partition(".")[0], {})
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (SINGLE, TWO),
        (TWO, SINGLE),
        (THREE, TWO),
        ([*PICKLED, "consolidated.safetensors", "params.json"], SINGLE),
        ([*ADAPTER, "adapter_model.bin"], SINGLE),
        (TWO, ADAPTER),
        ([*SINGLE, *TEMPLATES, "special_tokens_map.json"], [*SINGLE, "tokenizer_config.json"]),
        ([*SINGLE, "processor_config.json"], [*SINGLE, "preprocessor_config.json"]),
    ],
)
def test_one_commit_replaces_the_older_model_and_keeps_the_rest(hub, tmp_path, old, new):
    hub.repositories["me/model"] = dict.fromkeys(old + UNRELATED, b"old")
    files = hub.published(folder_with(tmp_path, new))
    assert files == dict.fromkeys(UNRELATED, b"old") | {name: (tmp_path / name).read_bytes() for name in new}
    assert hub.commits == 1


def test_an_adapter_leaves_its_own_base_in_the_repository(hub, tmp_path):
    hub.repositories["me/model"] = dict.fromkeys([*SINGLE, "tokenizer.json"], b"old")
    folder_with(tmp_path, ADAPTER, adapter_config={"base_model_name_or_path": "me/model"})
    assert set(hub.published(tmp_path)) == {*SINGLE, "tokenizer.json", *ADAPTER}


@pytest.mark.parametrize(("names", "message"), [(["config.json"], "contains no weights"), (TWO[:-1], "lacks")])
def test_a_folder_without_all_its_weights_removes_nothing(hub, tmp_path, names, message):
    folder_with(tmp_path, TWO)
    for name in set(TWO) - set(names):
        (tmp_path / name).unlink()
    with pytest.raises(UserError, match=message):
        hub.published(tmp_path)
    assert hub.commits == 0


def test_a_run_from_a_local_base_publishes_no_path(hub, model_of, chats, tmp_path):
    base = shutil.copytree(model_of(), tmp_path / "private-project/base")
    (base / "README.md").write_text(f"---\nbase_model: {base.parent}/earlier\n---\n")
    tokenizer = json.loads((base / "tokenizer_config.json").read_text())
    tokenizer |= {"name_or_path": str(base), "tokenizer_file": f"{base}/tokenizer.json"}
    (base / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    prompt = "Logs are in /tmp/app/logs now."
    train(tmp_path / "run", model=base, dataset=chats, dataset__system_prompt=prompt, lora=True, max_steps=1)
    adapter = tmp_path / "run/adapter"
    for folder in (tmp_path / "run/final", adapter):
        files = hub.published(folder)
        assert [name for name, content in files.items() if b"private-project" in content] == []
        assert prompt in files["README.md"].decode()
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    copy = shutil.copytree(adapter, tmp_path / "copy")
    (copy / "adapter_config.json").write_bytes(files["adapter_config.json"])
    with pytest.raises(UserError, match="base_model_name_or_path"):
        SavedModel(str(copy))
    files = hub.published(adapter, base="org/tiny")
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "org/tiny"
    assert yaml.safe_load(files["README.md"].split(b"---")[1])["base_model"] == "org/tiny"


def test_a_base_in_the_hubs_cache_is_named_by_its_id(hub, tmp_path):
    cached = f"/home/me/.cache/huggingface/hub/models--org--tiny/snapshots/{COMMIT}"
    files = hub.published(folder_with(tmp_path, ADAPTER, adapter_config={"base_model_name_or_path": cached}))
    assert json.loads(files["adapter_config.json"]) == {"base_model_name_or_path": "org/tiny", "revision": COMMIT}


@pytest.mark.parametrize("path", ["/elsewhere/me/base", "~/me/base", "../me/base", "runs/me/base", r"C:\me\base"])
def test_local_paths_are_removed_at_any_depth_and_tokens_are_kept(hub, tmp_path, path):
    tokens = {"eos_token": "/tmp/end", "added_tokens_decoder": {"7": {"content": "/think"}}}
    contents = {"config": {"text_config": {"_name_or_path": path, "n": 1}}, "tokenizer_config": tokens}
    folder_with(tmp_path, [*SINGLE, "tokenizer_config.json"], **contents)
    (tmp_path / "README.md").write_text(f"From `{path}`, on {tmp_path}/rows.csv. See https://example.org/tmp/a/b.")
    files = hub.published(tmp_path)
    assert json.loads(files["config.json"]) == {"text_config": {"n": 1}}
    assert json.loads(files["tokenizer_config.json"]) == tokens
    assert files["README.md"] == b"From `base`, on rows.csv. See https://example.org/tmp/a/b."
