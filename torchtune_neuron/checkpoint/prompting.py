"""`prompting.json`, which records the prompt format of training. Every later use of the model follows it."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config.typed import Count, structure
from torchtune_neuron.tokenizers import ChatFormat, Tokenizer
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json_if_present, require_format, write_json
from torchtune_neuron.utils.record_names import PROMPTING_FILE

_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Prompting:
    system_prompt: str | None = None  # the default, for a chat that has no system message
    replaces_system_prompt: bool = False  # whether training replaced or removed the rows' own system messages
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_template_date: str | None = None
    prompt_style: Literal["plain", "alpaca"] = "plain"
    columns: dict[str, str] = field(default_factory=dict)
    format: dict[str, str] | None = None
    context_is_for_rewards: bool = False  # whether a row's `context` or `input` column was kept out of the prompt
    longest_sequence: Count | None = None  # in tokens, over all stages of training
    tools: list[Any] = field(default_factory=list)  # the schemas of training, which servers pass on only in part
    labels: list[str] = field(default_factory=list)  # the answers of training, if they were class labels

    @classmethod
    def read(cls, folder: Path) -> "Prompting | None":
        """Reads a folder's record. Returns None for a model that this package did not train."""
        found = read_json_if_present(file := folder / PROMPTING_FILE)
        require_format(found, _FORMAT, file)
        # The first release kept these values only in the run's resolved.yaml.
        if not found and (run_folder := RunFolder(folder.parent)).has_settings():
            file, run = run_folder.settings_file, run_folder.settings()
            found = run | (run["dataset"] if isinstance(run.get("dataset"), dict) else {})
        if not found:
            return None
        found = {"replaces_system_prompt": found.get("system_prompt") is not None} | found
        try:
            return structure({key.name: found[key.name] for key in fields(cls) if found.get(key.name) is not None}, cls)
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
        """The dataset options with which training turned a row into a chat."""
        options = {"prompt_style": self.prompt_style, "columns": dict(self.columns), "format": self.format}
        return {name: value for name, value in options.items() if value and value != "plain"}
