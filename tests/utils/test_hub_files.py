"""Which of a repository's files are downloaded and replaced, against a local stand-in for the Hub."""

import json
from functools import partial

import huggingface_hub
import pytest

from tests.support.local_hub import TOKEN, local_hub
from tests.support.running import train
from torchtune_neuron.checkpoint.adapter import StoredAdapter
from torchtune_neuron.exporting import upload as uploading
from torchtune_neuron.utils.hub import ModelFiles


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub() as server:
        download = partial(huggingface_hub.snapshot_download, endpoint=server.address, cache_dir=tmp_path / "cache")
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(uploading, "HfApi", partial(huggingface_hub.HfApi, endpoint=server.address))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


def test_a_qlora_adapter_from_the_hub_still_has_a_quantized_base(hub, model_of, chats, tmp_path):
    train(tmp_path / "run", model=model_of(), dataset=chats, lora={"quantize_base": True}, max_steps=1, seed=5)
    folder = tmp_path / "run/adapter"
    hub.repositories["me/adapter"] = {file.name: file.read_bytes() for file in folder.iterdir()}
    local, downloaded = (StoredAdapter(ModelFiles.find(name)) for name in (str(folder), "me/adapter"))
    assert not downloaded.lora_spec.base_format.is_exact
    assert (downloaded.lora_spec, downloaded.seed) == (local.lora_spec, 5)


def test_uploading_an_adapter_from_peft_removes_the_record_of_the_older_adapter(hub, tmp_path):
    hub.repositories["me/adapter"], hub.private["me/adapter"] = {"adapter_base.json": b"{}"}, False
    names = {"adapter_config.json", "adapter_model.safetensors"}
    for name in names:
        (tmp_path / name).write_text(json.dumps({}))
    uploading.upload(tmp_path, "me/adapter", TOKEN, private=False)
    assert hub.repositories["me/adapter"].keys() == names
