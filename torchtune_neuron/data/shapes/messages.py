"""Converts messages from any tool's format into the one that chat templates read.

A converted message has a `role` and a text `content`. It may have `tool_calls`, `reasoning_content` and `weight`;
`weight_keys` then lists the original keys that the weight came from. If it has images, `images` lists their
blocks, which `attach_images` loads, and the content has an `IMAGE_MARK` for each. Other keys are passed through.
"""

import re
from typing import Any

from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes import spellings
from torchtune_neuron.data.shapes.cells import (
    as_json,
    as_reasoning_switch,
    as_structure,
    as_text,
    as_truth,
    block_kind,
    fields_of,
    is_blank,
    not_text,
    shown,
    text_of_block,
)
from torchtune_neuron.data.shapes.spellings import first_of
from torchtune_neuron.data.shapes.tools import read_calls, read_responses, read_result, result_text
from torchtune_neuron.tokenizers.image_parts import IMAGE_MARK
from torchtune_neuron.tokenizers.template import Message

MAX_MESSAGES = 2000

_OPENS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
_OPENS_AS_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*["']""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(spellings.ROLES)})["']""", re.IGNORECASE)
_NAMES_CONTENT = re.compile(r"""["'](content|value|parts|tool_calls)["']\s*:""", re.IGNORECASE)
_EXCHANGE = ("user", "assistant")
_LOSS_KEYS = {*spellings.WEIGHT_KEYS, *spellings.UNTRAINED_KEYS}


def holds_messages(value: Any) -> bool:
    """Whether a cell contains chat messages rather than plain text."""
    if isinstance(value, str):
        return bool(
            _OPENS_AS_MESSAGES.match(value)
            or (_OPENS_AS_OBJECTS.match(value) and _NAMES_A_ROLE.search(value) and _NAMES_CONTENT.search(value))
        )
    first = value[0] if isinstance(value, list) and value else value
    keys = fields_of(first).keys() if isinstance(first, dict) else set()
    return "role" in keys or keys >= {"from", "value"}


def holds_exchanges(value: Any) -> bool:
    """Whether a cell lists objects that each have a question and its answer, as in the Cauldron."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(each, dict) and each.keys() - {"source"} == set(_EXCHANGE) for each in value)
    )


def holds_image_blocks(value: Any) -> bool:
    """Whether a cell is one message's content, as blocks of which some are images."""
    if isinstance(value, str):
        return False
    blocks = value if isinstance(value, list) else [value]
    return any(isinstance(block, dict) and "type" in block and block_kind(block) == "image" for block in blocks)


def read_messages(value: Any, column: str, ignored: frozenset[str] = frozenset()) -> list[Message]:
    """Reads a cell's messages, without the keys that are `ignored`."""
    messages = as_structure(value, column)
    if isinstance(messages, dict):
        messages = [messages]
    if not isinstance(messages, list):
        raise BadRow(f"'{column}' must be a list of messages, not {shown(messages)}")
    if holds_exchanges(messages):
        messages = [{"role": role, "content": exchange[role]} for exchange in messages for role in _EXCHANGE]
    if len(messages) > MAX_MESSAGES:
        raise BadRow(f"{len(messages):,} messages are more than the limit of {MAX_MESSAGES:,}")
    read: list[Message] = []
    for number, given in enumerate(messages, 1):
        try:
            own = _read_message(_without(given, ignored) if ignored else given)
            for message in map(without_reasoning, own) if "reasoning" in ignored else own:
                if "tool_calls" in message and read and read[-1]["role"] == "assistant":
                    read[-1:] = _as_one_turn(read[-1], message)
                else:
                    read.append(message)
        except BadRow as problem:
            raise BadRow(f"message {number}: {problem}") from None
    _sort_results(read)
    return read


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Adds reasoning to a message, under both names that templates read."""
    return message | dict.fromkeys(("reasoning_content", "thinking"), reasoning) if reasoning else message


def without_reasoning(message: Message) -> Message:
    bare = {key: value for key, value in message.items() if key not in spellings.REASONING_KEYS}
    return bare | {"content": split_reasoning(message)[1]}


def split_reasoning(message: Message) -> tuple[str, str]:
    """Returns an answer's reasoning (from the start of its content, or its own key) and the rest of the content."""
    content = message["content"]
    if message["role"] == "assistant":
        for opening, closing in spellings.THOUGHT_MARKS:
            block, closed, rest = content.partition(closing.strip())
            # Data that was written for a template whose prompt ends in <think> has only the </think>.
            if closed and (block.lstrip().startswith(opening) or (opening == "<think>" and opening not in block)):
                return block.lstrip().removeprefix(opening).strip("\n"), rest.lstrip("\n")
    return message.get("reasoning_content", "").strip("\n"), content


def _sort_results(messages: list[Message]) -> None:
    """Puts a turn's results in the order of its calls. Most templates write no ids, and pair them by place."""
    for start, message in enumerate(messages, 1):
        if len(calls := message.get("tool_calls", ())) < 2:
            continue
        results = [each for each in messages[start : start + len(calls)] if each["role"] == "tool"]
        by_id = {str(result.get("tool_call_id")): result for result in results}
        ids = [str(call.get("id")) for call in calls]
        if sorted(ids) == sorted(by_id):
            messages[start : start + len(calls)] = [by_id[id] for id in ids]


def _without(given: Any, ignored: frozenset[str]) -> Any:
    """Removes the `ignored` keys from a message. Role and content stay, since an ignored column may share a name."""
    if not isinstance(given, dict):
        return given
    dropped = ignored - {*spellings.ROLE_KEYS, *spellings.CONTENT_KEYS}
    return {key: value for key, value in given.items() if str(key).strip().lower() not in dropped}


def _read_message(given: Any) -> list[Message]:
    """Reads one message. It becomes several messages if it contains tool results."""
    if not isinstance(given, dict):
        raise BadRow(f"expected an object with role and content, not {shown(given)}")
    fields = fields_of(given)
    alias = _take(fields, spellings.ROLE_KEYS)
    if not isinstance(alias, str):
        raise BadRow(f"it has no 'role' or 'from'; its keys are {list(given)}")
    if (alias := alias.strip().lower()) not in spellings.ROLES:
        raise BadRow(f"unknown role {alias!r}. Use system, user, assistant or tool")
    role, content = spellings.ROLES[alias], _take(fields, spellings.CONTENT_KEYS)
    if not fields and type(content) is str and alias not in spellings.CALLING_ROLES:
        return [{"role": role, "content": content}]

    weight, responses = _take_weight(fields), fields.pop("tool_responses", None)
    content = content or fields.pop("refusal", None) or content
    if isinstance(more := fields.pop("additional_kwargs", None), dict):  # LangChain's
        fields |= {key: value for key, value in fields_of(more).items() if not fields.get(key)}
    if isinstance(fields.get("function_calls"), list | dict):  # as text, they are in the template's own syntax
        fields["tool_calls"] = fields.get("tool_calls") or fields["function_calls"]
        del fields["function_calls"]
    for key in fields.keys() & {"functions", "function_calls"}:
        if not (listed := fields.pop(key)):
            continue
        fields[key] = listed if isinstance(listed, str) else as_json(listed)
    calls = next(filter(None, [fields.pop(key, None) for key in spellings.CALLS_KEYS]), None)
    if alias in spellings.CALLING_ROLES and not calls:
        calls, content, fields = (content, "", fields) if content else (fields, "", {})
    candidates = [fields.pop(key, None) for key in spellings.REASONING_KEYS]
    reasoning = next((as_text(item) for item in candidates if item and as_reasoning_switch(item) is None), "")
    has_other_content = calls or reasoning or responses or "function_calls" in fields
    if content is None and not has_other_content and "content" not in map(str.lower, given):
        raise BadRow(f"it has no 'content'; its keys are {list(given)}")
    if role == "tool" and "call_id" in fields:
        fields["tool_call_id"] = fields.pop("call_id")

    keys = [key for key in spellings.IMAGE_KEYS if key in fields]
    attached = [{"image": image, "message_key": key} for key in keys for image in _as_list(fields.pop(key))]
    blocks = _read_blocks(content, role)
    if attached:
        blocks["text"].insert(0, IMAGE_MARK * len(attached))
    if images := attached + blocks["image"]:
        fields["images"] = images
    calls = (read_calls(calls) if calls else []) + blocks["call"]
    if calls and role != "assistant":
        raise BadRow(f"only the assistant can call a tool, but this message's role is {role}")
    text = blocks["text"][0] if len(blocks["text"]) == 1 else "".join(blocks["text"])  # joining loses an ObjectResult
    message = {"role": role, "content": text, **fields, **({"tool_calls": calls} if calls else {})}
    message = with_reasoning(message | weight, reasoning or "".join(blocks["reasoning"]))
    if responses:  # the content is what follows the results
        before, after = (
            ([message | {"content": ""}], {"role": role, "content": text} | weight) if calls else ([], message)
        )
        return [*before, *read_responses(responses), *([after] if text else [])]
    if not blocks["result"]:
        return [message]
    if role == "assistant":
        raise BadRow("an assistant message contains a tool's result. Put the result in a message of its own")
    return [*blocks["result"], message] if text else blocks["result"]


def _as_list(value: Any) -> list[Any]:
    if is_blank(value):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _take_weight(fields: dict[str, Any]) -> dict[str, Any]:
    """Removes the keys that weight or mask a message's loss, and returns their combined `weight`."""
    marks, weight = [key for key in fields if key in _LOSS_KEYS], 1.0
    for key in marks:
        value = fields.pop(key)
        truth = as_truth(value)
        if key in spellings.UNTRAINED_KEYS:
            if truth is None:  # a mask of 1 hides the turn in some trainers, and trains it in others
                raise BadRow(f"'{key}' must be true, to leave the turn untrained, or false, not {shown(value)}")
            if truth:
                weight = 0.0
        elif truth is None and not (isinstance(value, int | float) and 0 <= value < 1e6):
            raise BadRow(f"{key} must be a number of at least 0, or true or false, not {shown(value)}")
        else:
            weight *= value if truth is None else float(truth)
    return {"weight": weight, "weight_keys": marks} if marks else {}


def _read_blocks(content: Any, role: str) -> dict[str, list[Any]]:
    """Groups a message's content blocks by kind."""
    blocks: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": [], "result": [], "image": []}
    first = content[0] if isinstance(content, list) and content else None
    if role == "tool" and not (isinstance(first, dict) and block_kind(fields_of(first)) == "result"):
        return blocks | {"text": [result_text(content)]}
    if not isinstance(content, list):
        return blocks | {"text": [] if content is None else [as_text(content)]}
    for block in content:
        fields = fields_of(block) if isinstance(block, dict) else {}
        kind = block_kind(fields) or "text"
        if _take_weight(dict(fields)).get("weight", 1) != 1 or first_of(fields, spellings.PARTLY_TRAINED_KEYS):
            raise BadRow("one content block has its own loss weight or mask. Only a whole message can have one")
        if kind in ("text", "reasoning"):
            if (text := block if isinstance(block, str) else text_of_block(block, kind)) is None:
                raise not_text(block)
            blocks[kind].append(text)
        elif kind == "image":
            blocks["text"].append(IMAGE_MARK)
            blocks["image"].append(fields)
        else:
            inner = first_of(fields, ("value", "tool_call") if "type" in fields else tuple(spellings.BLOCK_KEYS))
            blocks[kind] += read_calls(inner or block) if kind == "call" else [read_result(inner or block)]
    return blocks


def _as_one_turn(first: Message, second: Message) -> list[Message]:
    """Merges a tool call into the assistant message before it, so the model does not learn to stop between them."""
    if first.get("weight", 1) != second.get("weight", 1):
        if "tool_calls" in first:
            raise BadRow("this tool call and the previous one form one turn, but have different loss weights")
        return [first, second]
    content, reasoning = (
        "\n\n".join(part[key] for part in (first, second) if part.get(key)) for key in ("content", "reasoning_content")
    )
    calls = first.get("tool_calls", []) + second["tool_calls"]
    return [with_reasoning(second | first | {"content": content, "tool_calls": calls}, reasoning)]
