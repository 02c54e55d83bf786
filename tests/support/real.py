"""Real tokenizers and chat templates, from their publishers' Python packages."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path


def packaged(package, path):
    return Path(find_spec(package).submodule_search_locations[0], path)


LLAMA3 = packaged("llama_models", "llama3/tokenizer.model")
TEKKEN = packaged("mistral_common", "data/tekken_240718.json")
MISTRAL_V1 = packaged("mistral_common", "data/tokenizer.model.v1")
MISTRAL_V3 = packaged("mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3")


def template(name):
    return packaged("trl", f"chat_templates/{name}.jinja").read_text()


def with_tokenizer(model, folder, file, **settings):
    """Writes a folder with the config of `model` and a real tokenizer.model."""
    folder.mkdir(exist_ok=True)
    shutil.copyfile(model / "config.json", folder / "config.json")
    shutil.copyfile(file, folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
