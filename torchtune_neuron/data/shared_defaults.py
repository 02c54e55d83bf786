"""Finds what all training datasets have in common, which becomes the trained model's default."""

from typing import Any

from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.dataset import Part
from torchtune_neuron.data.options import format_for
from torchtune_neuron.tokenizers import ChatFormat


def shared_defaults(
    chat_format: ChatFormat, sections: list[DatasetSection], parts: list[Part]
) -> tuple[ChatFormat, bool]:
    """Makes the system prompt and template variables that all chats share the chat format's defaults.

    Returns that format, and whether the shared system prompt replaced the chats' own.
    """
    chats = [(section, part.store.report) for section, part in zip(sections, parts, strict=True)]
    chats = [(section, report) for section, report in chats if report.has_chats]
    prompts = {
        format_for(section, chat_format).system_prompt if prompt is None else prompt
        for section, report in chats
        for prompt in report.system_prompts
    }
    variables = {}
    for name in sorted({name for _, report in chats for name in report.variables}):
        first, *others = (value for _, report in chats for value in report.variables.get(name, [None]))
        if first is not None and all(value == first for value in others):
            variables[name] = first
    if len(prompts) == 1:
        replaces = any(report.replaces_system_prompts for _, report in chats)
        return chat_format.with_defaults(prompts.pop(), variables), replaces
    if any(section.system_prompt == "" for section, _ in chats):  # those chats were trained without a system prompt
        return chat_format.with_defaults(None, variables), False
    return chat_format.with_defaults(chat_format.system_prompt, variables), False


def shared_row_options(sections: list[DatasetSection]) -> dict[str, Any]:
    """Returns those options for building a chat from a row on which all sections agree."""
    values = {name: [getattr(section, name) for section in sections] for name in ("prompt_style", "columns", "format")}
    return {name: first for name, (first, *others) in values.items() if all(value == first for value in others)}
