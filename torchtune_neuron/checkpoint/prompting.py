"""`prompting.json`: how a model's prompts were built in training, so that a copy of it is asked in the same way."""

from pathlib import Path
from typing import Any

from torchtune_neuron.config.schema import Config, DatasetSection, as_list
from torchtune_neuron.config.typed import structure, unstructure
from torchtune_neuron.console import log
from torchtune_neuron.errors import UserError
from torchtune_neuron.files import read_json_if_present, require_format, write_json
from torchtune_neuron.redaction import hidden

PROMPTING_FILE, _FORMAT = "prompting.json", 1
ROW_OPTIONS = ("system_prompt", "prompt_style", "columns", "format")


def prompting_of(config: Config) -> dict[str, Any]:
    """The options that all of a config's datasets agree on, and the template's."""
    sections = [unstructure(each) for each in as_list(config.dataset)]
    found = {name: sections[0][name] for name in ROW_OPTIONS if all(x[name] == sections[0][name] for x in sections)}
    found = {name: value for name, value in found.items() if value not in (None, {}, "plain")}
    systems = {each["system_prompt"] or _fixed_system_prompt(each["format"] or {}) or None for each in sections}
    if len(systems) > 1:
        log.warning("The datasets have different system prompts, so none is saved with the model.")
    elif system := systems.pop():
        found.setdefault("system_prompt", system)
    found |= {"chat_template_kwargs": config.chat_template_kwargs, "chat_template_date": config.chat_template_date}
    for name in [name for name, value in found.items() if hidden({name: value}) != {name: value}]:
        log.warning(f"{name} holds a secret or text from the environment, so it is not saved with the model.")
        del found[name]
    return found


def write_prompting(folder: Path, prompting: dict[str, Any]) -> None:
    write_json(folder / PROMPTING_FILE, {"format_version": _FORMAT, **prompting})


def read_prompting(folder: Path) -> dict[str, Any]:
    """Empty for a model that has no such file."""
    found = read_json_if_present(file := folder / PROMPTING_FILE)
    require_format(found, _FORMAT, file)
    try:
        structure({"source": "rows"} | {name: found[name] for name in ROW_OPTIONS if name in found}, DatasetSection)
        structure(found.get("chat_template_kwargs", {}), dict[str, Any], "chat_template_kwargs")
        structure(found.get("chat_template_date"), str | None, "chat_template_date")
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    return found


def _fixed_system_prompt(templates: dict[str, str]) -> str | None:
    text = templates.get("system", "")
    return None if "{" in text.replace("{{", "") else text.replace("{{", "{").replace("}}", "}")
