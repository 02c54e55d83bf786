"""`tune download` and `tune upload`, through huggingface-hub, against a local stand-in."""

import json
import shutil

import peft
import pytest
import yaml

from tests.support.local_hub import OLD_COMMIT, TOKEN, local_hub
from tests.support.running import SINGLE, overrides, their_model, tune


@pytest.fixture
def hub(model_of, tmp_path):
    with local_hub() as server:
        files = {path.name: path.read_bytes() for path in model_of().iterdir()}
        others = dict.fromkeys(("pytorch_model.bin", "model.gguf", "original/consolidated.00.pth"), b"the same weights")
        server.repositories["org/tiny"] = (
            files | others | {"README.md": b"---\nlicense: apache-2.0\n---\n", "LICENSE": b"Terms"}
        )
        own = {"HF_ENDPOINT": server.address, "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": "", "NO_PROXY": "127.0.0.1"}
        own |= {name: str(tmp_path) for name in ("HF_HOME", "HF_HUB_CACHE", "TMPDIR", "TORCHTUNE_NEURON_CACHE")}
        server.tune = lambda *arguments, **more: tune(*arguments, **own | more)
        yield server


@pytest.mark.parametrize("elsewhere", [False, True], ids=["to the cache", "to a folder"])
def test_a_download_has_one_copy_of_the_weights_and_works_offline(hub, chats, tmp_path, elsewhere):
    done = hub.tune("download", "org/tiny", *(["--output-dir", tmp_path / "here"] if elsewhere else []))
    assert done.returncode == 0, done.stderr
    assert {path for path in hub.fetched if "model" in path or "original" in path} == {"model.safetensors"}
    settings = overrides({"model": "org/tiny", "dataset": chats, "max_steps": 1, "output_dir": tmp_path / "run"})
    done = hub.tune("run", SINGLE, *settings, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr


def test_an_adapter_is_downloaded_in_one_format_even_if_it_has_only_the_older_one(hub, model_of, tmp_path):
    adapted = peft.get_peft_model(their_model(model_of()), peft.LoraConfig(target_modules=["q_proj"]))
    for name, is_safe in (("older", False), ("both", True)):
        adapted.save_pretrained(tmp_path / "saved", safe_serialization=is_safe)
        hub.repositories[f"org/{name}"] = {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    assert hub.tune("download", "org/both").returncode == 0
    assert {path for path in hub.fetched if "adapter_model" in path} == {"adapter_model.safetensors"}
    done = hub.tune("generate", "org/older", "red", "--max-new-tokens=1")
    assert done.returncode == 0, done.stderr


def test_a_revision_is_not_served_from_a_download_of_another(hub, model_of, chats, tmp_path):
    hub.old_files = {"config.json": (model_of(num_hidden_layers=40) / "config.json").read_bytes()}

    def parameters(*settings, **variables):
        done = hub.tune("plan", "--json", "model=org/tiny", f"dataset={chats}", *settings, **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["trained_parameters"]

    assert hub.tune("download", "org/tiny", "--output-dir", tmp_path / "new").returncode == 0
    assert hub.tune("download", "org/tiny", "--output-dir", tmp_path / "old", "--revision", "old").returncode == 0
    new, old = (parameters(*each, HF_HUB_OFFLINE="1") for each in ([], [f"model_revision={OLD_COMMIT}"]))
    shutil.rmtree(tmp_path / "old")
    assert parameters("model_revision=old") == old > 5 * new


@pytest.mark.parametrize(
    ("asked", "remedy"),
    [
        ("org/gated", "Accept its terms"),
        ("org/absent", "Check the name"),
        ("org/tiny --revision v9", "has no revision 'v9'"),
        ("status/429", "rate limit"),
        ("status/503", "a server error"),
    ],
)
def test_each_of_the_hubs_errors_gets_its_remedy(hub, asked, remedy):
    done = hub.tune("download", *asked.split(), "--hf-token", TOKEN)
    assert done.returncode == 2
    assert remedy in done.stderr
    assert TOKEN not in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["data", "plan"])
def test_inspecting_a_job_downloads_no_weights(hub, chats, command):
    assert hub.tune(command, "model=org/tiny", f"dataset={chats}").returncode == 0
    assert "config.json" in hub.fetched
    assert "model.safetensors" not in hub.fetched


def test_an_upload_is_private_and_names_the_base_and_its_licence(hub, chats, tmp_path):
    settings = {"model": "org/tiny", "dataset": chats, "max_steps": 1, "lora": True, "output_dir": tmp_path / "run"}
    assert hub.tune("run", SINGLE, *overrides(settings)).returncode == 0
    for part, flags in (("final", []), ("adapter", ["--public"])):
        done = hub.tune("upload", tmp_path / "run" / part, f"me/{part}", *flags, HF_TOKEN=TOKEN)
        assert done.returncode == 0, done.stderr
        files = hub.repositories[f"me/{part}"]
        assert files == {path.name: path.read_bytes() for path in (tmp_path / "run" / part).iterdir()}
        card = yaml.safe_load(files["README.md"].split(b"---")[1])
        assert (card["base_model"], card["license"], files["LICENSE"]) == ("org/tiny", "apache-2.0", b"Terms")
    assert hub.private == {"me/final": True, "me/adapter": False}
    assert "exists and is public" in hub.tune("upload", tmp_path / "run/final", "me/adapter", HF_TOKEN=TOKEN).stderr
    refused = hub.tune("upload", tmp_path / "run/final", "me/other", "--hf-token", "hf_wrong")
    assert "may not write" in refused.stderr
    assert "hf_wrong" not in refused.stderr
