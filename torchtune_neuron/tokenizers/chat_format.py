"""A tokenizer with the chat template chosen for it, and the files that carry both into a model folder."""

import hashlib
import json
import re
import shutil
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from torchtune_neuron.errors import UserError, suggest
from torchtune_neuron.files import own_files, read_json_if_present, read_text, write_json
from torchtune_neuron.hub import TOKENIZER_FILES
from torchtune_neuron.tokenizers.base import Tokenizer, any_of
from torchtune_neuron.tokenizers.loading import tokenizer_folder
from torchtune_neuron.tokenizers.template import Message, Template

# The special tokens that each built-in template writes. A model without a template gets the first that suits it.
BUILT_IN_TEMPLATES = {
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "inst": ("[INST]", "[/INST]"),
    "plain": (),
    "llama2": (),
    "raw": (),
    "tekken": ("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "tekken_v3": ("[INST]", "[/INST]"),
}
_MARK = "Zq7markZq7"
# An exported template starts with this line, so that every program that reads it gives the system prompt of training.
_SYSTEM_OPENING = "{%- if messages[0]['role'] != 'system' %}{%- set messages = [{'role': 'system', 'content': "
_SYSTEM_CLOSING = "}] + messages %}{%- endif %}{{- '' }}"
_SYSTEM_LINE = re.compile(rf'\A{re.escape(_SYSTEM_OPENING)}"(?:[^"\\]|\\.)*"{re.escape(_SYSTEM_CLOSING)}')


class ChatFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None = None,
        variables: dict[str, Any] | None = None,
        date: str | None = None,
    ) -> None:
        """`template` is a built-in name or a Jinja file; without it, the model's own is used."""
        self.tokenizer = tokenizer
        self.folder = tokenizer_folder(tokenizer.file)
        self.variables = variables or {}
        try:
            self.date = datetime.fromisoformat(date) if date else datetime.now()
        except ValueError:
            raise UserError(f"chat_template_date must be a date such as 2026-01-31, not '{date}'.") from None
        self.date = self.date.replace(hour=0, minute=0, second=0, microsecond=0)
        sources = {} if template else self._stock_templates()
        self._had_system_line = any(map(_SYSTEM_LINE.match, sources.values()))
        sources = {name: _SYSTEM_LINE.sub("", source) for name, source in sources.items()}
        self.is_stock = bool(sources)
        self.description = "the model's own"
        if not sources:
            whole = tokenizer.whole_tokens.keys()
            suited = next(name for name, markers in BUILT_IN_TEMPLATES.items() if whole >= set(markers))
            name = template or tokenizer.template_name or suited
            self.description = template or f"built-in '{name}', as the model has none"
            sources = {"default": self._chosen_template(name)}
        given = tokenizer.named_tokens | self.variables
        origin = template or str(self.folder)
        self._templates = {name: Template(source, origin, given, self.date) for name, source in sources.items()}

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        *,
        prompt: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        return self._templates[name].render(messages, tools, prompt=prompt, variables=variables)

    @cached_property
    def turn_ending(self) -> tuple[str | None, str]:
        """The token that ends an answer, if there is one, and the text that the template writes after it."""
        text = self.render([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}])
        if _MARK not in text:
            raise UserError(f"The chat template ({self.description}) does not write the assistant's messages.")
        after = text.rpartition(_MARK)[2]
        end = any_of(self.tokenizer.whole_tokens).search(after)
        return (end.group(), after[end.end() :]) if end else (None, "")

    def fingerprint(self) -> str:
        """Hashes all that decides the token ids of a conversation."""
        sources = {name: template.source for name, template in self._templates.items()}
        date = str(self.date) if any("strftime_now" in source for source in sources.values()) else None
        tokenizer = self.tokenizer
        parts = [sources, date, self.variables, tokenizer.settings, tokenizer.named_tokens, tokenizer.new_tokens]
        return hashlib.sha256(tokenizer.file.read_bytes() + json.dumps(parts, default=str).encode()).hexdigest()

    def sources(self, system_prompt: str | None = None) -> dict[str, str]:
        """The templates by name, changed to give `system_prompt` to a chat that has none."""
        line = _SYSTEM_OPENING + json.dumps(system_prompt, ensure_ascii=False) + _SYSTEM_CLOSING
        return {name: line * bool(system_prompt) + each.source for name, each in self._templates.items()}

    def save(self, folder: Path, system_prompt: str | None = None) -> None:
        """Writes the tokenizer and the template.

        Files are copied byte for byte, except those that a chosen template, a system prompt or new tokens must change.
        """
        is_stock = self.is_stock and not (system_prompt or self._had_system_line)
        for pattern in TOKENIZER_FILES:
            for file in own_files(self.folder, pattern, namesakes=True):
                if file.suffix != ".py" and (is_stock or "chat_template" not in pattern):
                    target = folder / file.relative_to(self.folder)
                    target.parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, target)
        shutil.copyfile(self.tokenizer.file, folder / self.tokenizer.file_name)
        settings_file = folder / "tokenizer_config.json"
        if is_stock and not self.tokenizer.new_tokens and settings_file.is_file():
            return
        settings = self.tokenizer.named_tokens | read_json_if_present(settings_file)
        if not is_stock:
            sources = self.sources(system_prompt)
            settings["chat_template"] = sources.pop("default")
            (folder / "chat_template.jinja").write_text(settings["chat_template"], encoding="utf-8")
            for name, source in sources.items():
                (folder / "additional_chat_templates").mkdir(exist_ok=True)
                (folder / "additional_chat_templates" / f"{Path(name).name}.jinja").write_text(source, encoding="utf-8")
        if self.tokenizer.new_tokens:
            self.tokenizer.save_changes(folder)
            settings["added_tokens_decoder"] = self._all_added_tokens()
        write_json(settings_file, settings)

    def _all_added_tokens(self) -> dict[str, dict[str, Any]]:
        declared, special = self.tokenizer.declared_tokens(), self.tokenizer.special_tokens
        return {
            str(token): declared.get(token) or {"content": text, "special": text in special, "normalized": False}
            for text, token in sorted(self.tokenizer.whole_tokens.items(), key=lambda item: item[1])
        }

    def _stock_templates(self) -> dict[str, str]:
        stored = self.tokenizer.settings.get("chat_template")
        stored = stored or read_json_if_present(self.folder / "chat_template.json").get("chat_template") or []
        sources = (
            {"default": stored} if isinstance(stored, str) else {each["name"]: each["template"] for each in stored}
        )
        sources |= {file.stem: read_text(file) for file in self.folder.glob("additional_chat_templates/*.jinja")}
        if (file := self.folder / "chat_template.jinja").is_file():
            sources["default"] = read_text(file)
        return sources if "default" in sources else {}

    def _chosen_template(self, name: str) -> str:
        if name in BUILT_IN_TEMPLATES:
            if name != "inst":  # its brackets are ordinary text to Llama 2 and the first Mistrals
                self.tokenizer.add_tokens(BUILT_IN_TEMPLATES[name], special=True)
            source = read_text(Path(__file__).parent / "templates" / f"{name}.jinja")
            if "eos_token" in source and "eos_token" not in self.tokenizer.named_tokens:
                raise UserError(f"{self.folder} names no eos_token in tokenizer_config.json. Set chat_template=chatml.")
            return source
        if not Path(name).expanduser().is_file():
            raise UserError(
                f"chat_template '{name}' is neither a file nor a built-in name. {suggest(name, BUILT_IN_TEMPLATES)}"
            )
        return read_text(Path(name).expanduser())
