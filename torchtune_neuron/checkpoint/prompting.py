"""`prompting.json`: the one record of how a model was asked in training. Every later use of the model reads it."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config.typed import Count, structure
from torchtune_neuron.tokenizers import ChatFormat, Tokenizer
from torchtune_neuron.tokenizers.chat_format import PROMPTING_FILE
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json_if_present, require_format, write_json

_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Prompting:
    system_prompt: str | None = None  # for a chat that has none
    replaces_system_prompt: bool = False  # training put it in place of the rows' own, or removed those
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_template_date: str | None = None
    prompt_style: Literal["plain", "alpaca"] = "plain"
    columns: dict[str, str] = field(default_factory=dict)
    format: dict[str, str] | None = None
    context_is_for_rewards: bool = False  # a row's `context` or `input` was no part of its prompt
    longest_sequence: Count | None = None  # in tokens, over all stages of training

    @classmethod
    def read(cls, folder: Path) -> "Prompting | None":
        """None for a model that was not trained here."""
        found = read_json_if_present(file := folder / PROMPTING_FILE)
        require_format(found, _FORMAT, file)
        if not found and (around := RunFolder(folder.parent)).has_settings():  # the first release kept it only there
            file, run = around.settings_file, around.settings()
            found = run | (run["dataset"] if isinstance(run.get("dataset"), dict) else {})
        if not found:
            return None
        found = {"replaces_system_prompt": found.get("system_prompt") is not None} | found
        try:
            return structure({x.name: found[x.name] for x in fields(cls) if found.get(x.name) is not None}, cls)
        except UserError as error:
            raise UserError(f"{file}: {error}") from None

    def write(self, folder: Path) -> None:
        write_json(folder / PROMPTING_FILE, {"format_version": _FORMAT, **asdict(self)})

    def chat_format(self, tokenizer: Tokenizer, template: str | None = None) -> ChatFormat:
        return ChatFormat(
            tokenizer, template, self.chat_template_kwargs, self.chat_template_date, system_prompt=self.system_prompt
        )

    @property
    def row_options(self) -> dict[str, Any]:
        """The dataset options that made a chat out of a row."""
        options = {"prompt_style": self.prompt_style, "columns": dict(self.columns), "format": self.format}
        return {name: value for name, value in options.items() if value and value != "plain"}
