"""The files that accompany a model's weights: config, tokenizer, generation config, licence and model card."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml

from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import own_files, read_json_if_present, write_json
from torchtune_neuron.utils.hub import LICENCE_FILES, PROCESSOR_FILES

GENERATION_CONFIG = "generation_config.json"
_LICENCE_KEYS = ("license", "license_name", "license_link")


class SidecarFiles:
    """Prepares the accompanying files before training starts, so that a problem with one cannot make a save fail."""

    def __init__(self, base: ModelSource, chat_format: ChatFormat, end_tokens: list[int], prompting: Prompting) -> None:
        """`end_tokens` are the tokens that end the answers in the training data."""
        self.base, self.chat_format, self.end_tokens = base, chat_format, end_tokens
        self._system_prompt = prompting.system_prompt
        self._inherited = card_metadata(base.files.folder) if base.files else {}
        try:
            self._files = self._rendered(prompting)
        except OSError as error:
            raise UserError(
                f"Cannot prepare the tokenizer's files in a temporary folder: {error}. If its disk is full, free some "
                "space or set TMPDIR to another folder."
            ) from None
        copied = LICENCE_FILES + (PROCESSOR_FILES if base.wrapper else ())
        for pattern in copied:
            self._copy_from_base(pattern)

    def _rendered(self, prompting: Prompting) -> dict[Path, bytes]:
        with tempfile.TemporaryDirectory() as name:
            self.chat_format.save(folder := Path(name), keeps_class=bool(self.base.wrapper))
            prompting.write(folder)
            self._write_generation_config(folder)
            return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    def _copy_from_base(self, pattern: str) -> None:
        if self.base.files is None:
            return
        for file in own_files(self.base.files.folder, pattern):
            try:
                self._files.setdefault(Path(file.name), file.read_bytes())
            except OSError as error:
                log.warning(f"Cannot read {file} ({error.strerror}), so it is not copied.")

    def write(self, folder: Path, dtype: torch.dtype | None, summary: str) -> None:
        """Writes the files into `folder`. `dtype` is the dtype of a full model's weights, or None for an adapter."""
        if dtype:
            ids = {} if self.base.wrapper else self._named_ids()
            write_json(folder / "config.json", self._with_padding(ids | self.base.config_to_export(dtype)))
        for path, content in self._files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(content)
        (folder / "README.md").write_text(self._card(summary, is_adapter=dtype is None), encoding="utf-8")

    def _with_padding(self, config: dict[str, Any]) -> dict[str, Any]:
        """Picks a reward model's pad token from outside the data, as transformers scores the last non-pad token."""
        if self.base.architecture.head.writes_text:
            return config
        token, named = self.chat_format.padding, self.chat_format.tokenizer.named_id("pad_token")
        if token is None and named not in self.end_tokens:
            token = named
        padding = {"pad_token_id": token}
        return config | ({"text_config": config["text_config"] | padding} if self.base.wrapper else padding)

    def _named_ids(self) -> dict[str, int | None]:
        return {f"{name}_id": self.chat_format.tokenizer.named_id(name) for name in ("bos_token", "eos_token")}

    def _write_generation_config(self, folder: Path) -> None:
        found = own_files(self.base.files.folder, GENERATION_CONFIG, namesakes=True) if self.base.files else []
        original = found[0] if found else folder / GENERATION_CONFIG
        ids = {key: self.base.architecture.hf_config.get(key, value) for key, value in self._named_ids().items()}
        settings = read_json_if_present(original) or ids
        stops = as_list(settings.get("eos_token_id", ids["eos_token_id"]))
        missing = [token for token in self.end_tokens if token not in stops]
        if original.is_file() and not missing:
            shutil.copyfile(original, folder / GENERATION_CONFIG)
        else:
            settings.pop("_from_model_config", None)  # or transformers may take the stop tokens from config.json
            write_json(folder / GENERATION_CONFIG, settings | {"eos_token_id": stops + missing or None})

    def _card(self, summary: str, is_adapter: bool) -> str:
        files, inherited = self.base.files, self._inherited
        metadata = {key: inherited[key] for key in _LICENCE_KEYS if key in inherited}
        # A local path means nothing to a reader, but the base folder's model card may name the model's Hub id.
        origin = files.name if files and not Path(files.name).is_absolute() else inherited.get("base_model")
        metadata |= {"base_model": origin} if origin else {}
        task = self.base.architecture.head.pipeline_tag
        metadata |= {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": task}
        lines = [summary]
        if files:
            lines.append("The base model's licence applies.")
        if is_adapter and self.base.architecture.vocab_size != self.base.original_vocab_size:
            lines.append(
                f"Call `resize_token_embeddings({self.base.architecture.vocab_size})` on the base before loading it."
            )
        if classes := self.base.wrapper and self.base.config_to_export(torch.float32).get("architectures"):
            lines.append(f"Load {'its base' if is_adapter else 'it'} as `{classes[0]}`, not as a text model.")
        title = "A LoRA adapter" if is_adapter else "A finetuned model"
        front = yaml.safe_dump(metadata | {"tags": ["torchtune-neuron"]}, sort_keys=False, allow_unicode=True)
        card = f"---\n{front}---\n\n# {title}\n\n{' '.join(lines)}\n"
        if prompt := self._system_prompt:
            fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", prompt)))
            card += "\nIt was trained with this system prompt, which its template adds to any chat that has none:\n\n"
            card += f"{fence}text\n{prompt}\n{fence}\n"
        return card


def card_metadata(folder: Path) -> dict[str, Any]:
    """Returns the YAML header of a folder's model card, or an empty dict if it cannot be read."""
    try:
        text = (folder / "README.md").read_text(encoding="utf-8-sig", errors="replace")
        metadata = yaml.safe_load(text[3:].partition("\n---")[0]) if text.startswith("---") else None
    except (OSError, ValueError, yaml.YAMLError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}
