"""Detects a row's shape from its column names: which columns are read, and which unused ones must be checked."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torchtune_neuron.config.row_kinds import RowKind
from torchtune_neuron.data.shapes import examples
from torchtune_neuron.data.shapes.column_names import plain_name
from torchtune_neuron.data.shapes.examples import Cells, Example
from torchtune_neuron.data.shapes.unused_columns import OPTION_LETTERS, Meaning, meaning_of


class Shape(NamedTuple):
    name: str
    read: Callable[[Cells], Example]
    required: dict[str, str]  # role (the reader's name for a column) -> the column names for it, separated by spaces
    optional: dict[str, str]


class ColumnMap(NamedTuple):
    shape: Shape
    columns: dict[str, str]  # role -> the column's name in the row
    description: str
    doubted: dict[str, Meaning]  # unused columns that some trainer gives a meaning to; see unused_columns.py
    unread: tuple[str, ...]  # all unused columns


ANSWER_NAMES = ("completion", "output", "response", "answer")
_WEIGHT = {"weight": "weight sample_weight example_weight loss_weight loss_scale"}
_LABEL = {"label": "kto_tag label"}
_CHAT = _WEIGHT | {
    "system": "system system_prompt system_message system_instruction systeminstruction",
    "tools": "tools functions toolconfig",
    "documents": "documents",
    "chat_template_kwargs": "chat_template_kwargs",
    "enable_thinking": "enable_thinking",
    "reasoning_effort": "reasoning_effort",
    "reasoning": "reasoning reasoning_content",
}
_HISTORY = {"history": "history"}
_BESIDE_PROMPT = _CHAT | {"context": "context input"} | _HISTORY
_ANSWERED = {"completion": " ".join(ANSWER_NAMES)}

_TOKEN_IDS = Shape(
    "token ids",
    examples.read_token_ids,
    {"input_ids": "input_ids tokens"},
    {
        "labels": "labels label_ids",
        "trained": "trained assistant_masks completion_mask loss_mask",
        "attention_mask": "attention_mask",
    }
    | _WEIGHT,
)
_PAIR = Shape(
    "preference pairs",
    examples.read_pair,
    {"chosen": "chosen preferred_output response_j", "rejected": "rejected non_preferred_output response_k"},
    {"prompt": "prompt question instruction input conversations messages"}
    | _BESIDE_PROMPT
    | {"context": "input context"},
)
_MESSAGES = Shape("messages", examples.read_conversation, {"messages": "messages"}, _CHAT | _LABEL)
_SHAREGPT = _MESSAGES._replace(name="ShareGPT", required={"messages": "conversations conversation"})
_GEMINI = _MESSAGES._replace(name="Gemini", required={"messages": "contents"})
_ALPACA = Shape(
    "Alpaca or Dolly", examples.read_exchange, {"prompt": "instruction"} | _ANSWERED, _BESIDE_PROMPT | _LABEL
)
_EXCHANGE = _ALPACA._replace(name="prompt and answer", required={"prompt": "prompt question input"} | _ANSWERED)
TEXT = Shape("plain text", examples.read_text, {"text": "text"}, _WEIGHT)
_FORMATTED = Shape("format", examples.read_formatted, {}, _CHAT | _HISTORY | _LABEL)
ROLES_BESIDE_FORMAT = frozenset(_FORMATTED.optional)  # those that a column can still fill under `dataset.format`


def _prompts(names: str) -> Shape:
    return Shape("prompts", examples.read_question, {"prompt": names}, _BESIDE_PROMPT)


_WHOLE_CHATS = (_TOKEN_IDS, _PAIR, _MESSAGES, _SHAREGPT)
_TRAINED = (*_WHOLE_CHATS, _ALPACA, _EXCHANGE, TEXT, _GEMINI)
# Where only prompts are read, a row needs no answer. Questions get the prompt that supervised training would give
# them. For rewards, as in TRL, a column named `prompt` takes precedence over all others.
_QUESTIONS = (*_WHOLE_CHATS, _prompts("instruction prompt question problem input"), _GEMINI, TEXT)
_FOR_REWARDS = (_prompts("prompt"), *_WHOLE_CHATS, _GEMINI, _prompts("instruction question problem input"), TEXT)
KNOWN_NAMES = sorted(
    {name for shape in _TRAINED for names in (shape.required | shape.optional).values() for name in names.split()}
)
# The roles that give or describe an answer. A row may lack them if only its prompt is read.
ANSWER_ROLES = frozenset((*ANSWER_NAMES, "chosen", "rejected", "label", "weight", "reasoning"))
_CHECKED_IN_ANY_CHAT: set[Meaning] = {"media", "media link", "mask", "setting", "reasoning"}


class Layouts:
    def __init__(self, columns: dict[str, str], kind: RowKind) -> None:
        """`columns` is the user's `dataset.columns`, and `kind` is the kind of rows that the training method needs."""
        self._kind = kind
        if kind.only_prompts:
            self._shapes: tuple[Shape, ...] = _FOR_REWARDS if kind.for_rewards else _QUESTIONS
        else:
            self._shapes = _TRAINED
        self.wanted = {role: name for role, name in columns.items() if name}
        self.ignored = frozenset(plain_name(role) for role, name in columns.items() if not name)
        self._optional = {*_ALPACA.optional, *(ANSWER_ROLES if self._kind.only_prompts else ())}

    def find(self, names: tuple[str, ...]) -> ColumnMap | None:
        mapped, available = self._by_role(names)
        if any(role not in mapped and role not in self._optional for role in self.wanted):
            return None
        # A shape that the mapped columns form on their own takes precedence over one that needs other columns.
        for pool, shape in ((pool, shape) for pool in (mapped, available) for shape in self._shapes):
            if all(any(alias in pool for alias in aliases.split()) for aliases in shape.required.values()):
                columns = self._assign(shape, mapped, available)
                description = self._describe(shape.name, list(columns.values()), names)
                doubted = self._doubted(shape, columns, mapped, available)
                return ColumnMap(shape, columns, description, doubted, _unread(names, columns.values()))
        return None

    def beside_format(
        self, names: tuple[str, ...], used: dict[str, list[str]], prose: tuple[str, ...], title: str
    ) -> ColumnMap:
        """Returns the layout of a row under `dataset.format`. `used` lists the columns of each role that it builds.

        The format decides the prompt and the answer. Other columns, such as `system`, count as they do in any row,
        except those listed in `prose`, which are read only if the user maps them.
        """
        in_format = [name for name in names if any(name in listed for listed in used.values())]
        mapped, available = self._by_role(tuple(name for name in names if name not in in_format))
        built = {alias for role in used for alias in _FORMATTED.optional.get(role, "").split()}
        # `instructions` is a system prompt to OpenAI, but in a table it is more often content that the format omits.
        available = {plain: name for plain, name in available.items() if plain not in {*built, "instructions"}}
        available = {plain: name for plain, name in available.items() if name not in prose} | mapped
        optional = {role: aliases for role, aliases in _FORMATTED.optional.items() if role not in used}
        if "completion" not in used:
            optional.pop("label", None)
        shape = _FORMATTED._replace(optional=_WEIGHT if "text" in used else optional)
        columns = self._assign(shape, mapped, available)
        is_class_name = any("label" in name.lower() for name in used.get("completion", []))  # such as `label_text`
        if is_class_name and "label" not in mapped:
            columns.pop("label", None)
        checked = set(_CHECKED_IN_ANY_CHAT)
        if "text" in used:
            checked.discard("media link")
        if "reasoning" in used:
            checked.discard("reasoning")
        doubted = self._doubted(shape, columns, mapped, available)
        description = self._describe(title, [*in_format, *columns.values()], names)
        doubted = {name: meaning for name, meaning in doubted.items() if meaning in checked}
        return ColumnMap(shape, columns, description, doubted, _unread(names, [*in_format, *columns.values()]))

    def _describe(self, title: str, used: list[str], names: tuple[str, ...]) -> str:
        if self._kind.needs_pairs and self._kind.has_more_than_tokens and "margin" not in self.ignored:
            used = used + [name for name in names if plain_name(name) == "margin" and name not in used]
        description = f"{title} (columns: {', '.join(used)}"
        if others := [name for name in names if name not in used]:
            description += f"; {'other' if self._kind.only_prompts else 'ignored'}: {', '.join(others)}"
        return description + ")"

    def _by_role(self, names: tuple[str, ...]) -> tuple[dict[str, str], dict[str, str]]:
        """Returns the mapped columns, and all columns that are not ignored. Both are keyed by the names in `Shape`."""
        own = {plain_name(name): name for name in names}
        mapped = {role: own[plain] for role, name in self.wanted.items() if (plain := plain_name(name)) in own}
        others = {plain: name for plain, name in own.items() if name not in mapped.values()}
        return mapped, {plain: name for plain, name in others.items() if plain not in self.ignored} | mapped

    def _assign(self, shape: Shape, mapped: dict[str, str], available: dict[str, str]) -> dict[str, str]:
        columns: dict[str, str] = {}
        for role, aliases in (shape.required | shape.optional).items():
            found = [pool[alias] for pool in (mapped, available) for alias in aliases.split() if alias in pool]
            unused = [name for name in found if name not in columns.values()]
            if unused and (
                role in shape.required or unused[0] in mapped.values() or self._reads(role, unused, columns)
            ):
                columns[role] = unused[0]
        return columns

    def _reads(self, role: str, found: list[str], columns: dict[str, str]) -> bool:
        """Whether an optional column that the user has not mapped is read."""
        if role in self.ignored:
            return False
        if role == "label":  # if the answer is a column such as `label_text`, the label is that class's number
            return "label" not in columns.get("completion", "").lower()
        if role == "context" and self._kind.hides_context:  # it may contain tests that only the rewards may see
            prompt = plain_name(columns.get("prompt", ""))
            return prompt == "instruction" or (prompt, plain_name(found[0])) == ("question", "context")
        return True

    def _doubted(
        self, shape: Shape, columns: dict[str, str], mapped: dict[str, str], available: dict[str, str]
    ) -> dict[str, Meaning]:
        used = set(columns.values())
        on_purpose = {name for role in self.ignored for name in shape.optional.get(role, "").split()}
        meanings = self._meanings(shape, columns, {role for role in columns if columns[role] in mapped.values()})
        doubted = {}
        for plain, name in available.items():
            if name not in used and plain not in on_purpose and (meaning := meaning_of(plain)) in meanings:
                doubted[name] = meaning
        if "choices" in meanings and available.keys() >= {"a", "b", "c"}:  # one column per option, as in MMLU
            letters = [available[letter] for letter in OPTION_LETTERS if letter in available]
            doubted |= {name: "choices" for name in letters if name not in used}
        if shape is _TOKEN_IDS:  # a tokenized corpus may keep each document's category
            return {k: v for k, v in doubted.items() if v != "class" or plain_name(k) == "label"}
        if self._kind.hides_context:
            return {k: v for k, v in doubted.items() if plain_name(k) not in ("context", "input")}
        return doubted

    def _meanings(self, shape: Shape, columns: dict[str, str], mapped: set[str]) -> set[Meaning]:
        """Returns the meanings that an unused column must not have. `mapped` are the roles that the user has mapped."""
        if shape is _TOKEN_IDS:
            meanings: set[Meaning] = {"media", "mask", "packing", "class"}
        elif shape is TEXT:  # a document in a corpus may come with a link to its picture
            meanings = {"media", "mask"}
            if "text" not in mapped:
                meanings |= {"choices", "prompt", "setting", "answer", "reasoning", "class"}
        else:
            meanings = {*_CHECKED_IN_ANY_CHAT, "choices"}
            if not mapped & {"prompt", "messages"}:
                meanings.add("prompt")
            if not mapped & {"completion", "messages", "chosen"}:
                meanings.add("answer")
        if "reasoning" in mapped | self.ignored:
            meanings.discard("reasoning")
        if self._kind.only_prompts:
            meanings -= {"mask", "answer", "reasoning", "class"}
        if self._kind.for_rewards and plain_name(columns.get("prompt", "prompt")) == "prompt":
            meanings -= {"choices", "prompt"}  # the prompt is complete, and the other columns go to the rewards
        return meanings


def _unread(names: tuple[str, ...], used: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in used)
