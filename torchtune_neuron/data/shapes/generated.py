"""Reads a line that `tune generate --file` wrote as an ordinary row, which trains on the generated answer."""

from collections.abc import Collection
from typing import Any

from torchtune_neuron.data.shapes.cells import as_structure, as_text, is_blank, is_missing
from torchtune_neuron.data.shapes.column_names import plain_name
from torchtune_neuron.data.shapes.layouts import KNOWN_NAMES
from torchtune_neuron.data.shapes.marks import LeftOut
from torchtune_neuron.data.shapes.messages import holds_messages
from torchtune_neuron.data.shapes.unused_columns import meaning_of

PARTS_OF_THE_ANSWER = ("reasoning", "tool_calls")
# Other columns that a reader would use came from the source, and `prompt` already has what they contributed.
_STILL_READ = ("prompt", "system", "tools", "chat_template_kwargs", "reasoning", "label", "kto_tag")
_WEIGHTS = ("weight", "sample_weight", "example_weight", "loss_weight", "loss_scale")


def is_generated(values: dict[str, Any]) -> bool:
    return values.keys() >= {"row", "answer", "stop_reason"}


def require_whole_answer(values: dict[str, Any]) -> None:
    """Leaves out an answer that would teach a model to stop early, or to say nothing."""
    if values["stop_reason"] == "length":
        raise LeftOut("its answer was cut off. To keep more, generate with a higher --max-new-tokens")
    if is_missing(values["answer"]) or (not as_text(values["answer"]).strip() and is_blank(values.get("tool_calls"))):
        raise LeftOut("no answer was generated for it")


def prompt_row(values: dict[str, Any], mapped: Collection[str]) -> dict[str, Any]:
    """Returns the line without its answer. `mapped` are the columns that the user has given a role."""
    is_text = is_missing(values.get("prompt"))
    if is_text and is_missing(values.get("text")):
        raise LeftOut("it has no prompt")
    read = (*_WEIGHTS, *map(plain_name, mapped), *(["text"] if is_text else _STILL_READ))
    return {name: value for name, value in values.items() if plain_name(name) in read or _is_inert(name)}


def answered_row(values: dict[str, Any], mapped: Collection[str]) -> dict[str, Any]:
    """Returns the line as plain text, or as a prompt and an assistant's message. Its answer must be whole."""
    row, answer = prompt_row(values, mapped), as_text(values["answer"])
    if "text" in row:
        return row | {"text": as_text(row["text"]) + answer}
    message: dict[str, Any] = {"role": "assistant", "content": answer}
    if not is_blank(calls := values.get("tool_calls")):
        message["tool_calls"] = calls
    if holds_messages(row["prompt"]) and isinstance(prompt := as_structure(row["prompt"], "prompt"), list):
        *earlier, last = prompt
        if isinstance(last, dict) and last.get("role") == "assistant":  # the model continued this message
            whole = last | message | {"content": as_text(last["content"]) + answer}
            return row | {"prompt": earlier, "answer": [whole]}
    return row | {"answer": [message]}


def _is_inert(name: str) -> bool:
    return plain_name(name) not in KNOWN_NAMES and meaning_of(name) is None
