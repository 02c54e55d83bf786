"""Tells a row's shape from the names of its columns: which are read, and which must prove to be harmless."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torchtune_neuron.config.row_kinds import RowKind
from torchtune_neuron.data.shapes import examples
from torchtune_neuron.data.shapes.column_names import plain_name
from torchtune_neuron.data.shapes.examples import Cells, Example
from torchtune_neuron.data.shapes.unused_columns import Meaning, meaning_of


class Shape(NamedTuple):
    name: str
    read: Callable[[Cells], Example]
    required: dict[str, str]  # a column's role, which is what the reader calls it -> the names that it goes by
    optional: dict[str, str]


class ColumnMap(NamedTuple):
    shape: Shape
    columns: dict[str, str]  # a role -> the row's own name for its column
    description: str
    doubted: dict[str, Meaning]  # unused columns whose names mean something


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
_ASKING = _CHAT | {"context": "context input", "history": "history"}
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
    {"prompt": "prompt question instruction input conversations messages"} | _ASKING | {"context": "input context"},
)
_MESSAGES = Shape("messages", examples.read_conversation, {"messages": "messages"}, _CHAT | _LABEL)
_SHAREGPT = _MESSAGES._replace(name="ShareGPT", required={"messages": "conversations conversation"})
_GEMINI = _MESSAGES._replace(name="Gemini", required={"messages": "contents"})
_ALPACA = Shape("Alpaca or Dolly", examples.read_exchange, {"prompt": "instruction"} | _ANSWERED, _ASKING | _LABEL)
_EXCHANGE = _ALPACA._replace(name="prompt and answer", required={"prompt": "prompt question input"} | _ANSWERED)
TEXT = Shape("plain text", examples.read_text, {"text": "text"}, _WEIGHT)


def _prompts(names: str) -> Shape:
    return Shape("prompts", examples.read_question, {"prompt": names}, _ASKING)


_WHOLE_CHATS = (_TOKEN_IDS, _PAIR, _MESSAGES, _SHAREGPT)
_TRAINED = (*_WHOLE_CHATS, _ALPACA, _EXCHANGE, TEXT, _GEMINI)
# Where only prompts are read, a row needs no answer. Questions are asked as supervised training asks them. For
# rewards, as in TRL, a column named `prompt` comes before any other.
_QUESTIONS = (*_WHOLE_CHATS, _prompts("instruction prompt question problem input"), _GEMINI, TEXT)
_FOR_REWARDS = (_prompts("prompt"), *_WHOLE_CHATS, _GEMINI, _prompts("instruction question problem input"), TEXT)
KNOWN_NAMES = sorted(
    {name for shape in _TRAINED for names in (shape.required | shape.optional).values() for name in names.split()}
)
# What is said of an answer, which a row need not have where only its prompt is read.
ANSWER_ROLES = frozenset((*ANSWER_NAMES, "chosen", "rejected", "label", "weight", "reasoning"))
_OF_ANY_ROW: set[Meaning] = {"media", "media link", "mask"}


class Layouts:
    def __init__(self, columns: dict[str, str], kind: RowKind) -> None:
        """`columns` is the user's mapping, and `kind` says what is made of the rows."""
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
        # A shape that the user's mapping spells out comes before one that the other columns happen to form.
        for pool, shape in ((pool, shape) for pool in (mapped, available) for shape in self._shapes):
            if all(any(alias in pool for alias in aliases.split()) for aliases in shape.required.values()):
                columns = self._assign(shape, mapped, available)
                description = f"{shape.name} (columns: {', '.join(columns.values())}"
                if others := [name for name in names if name not in columns.values()]:
                    description += f"; {'other' if self._kind.only_prompts else 'ignored'}: {', '.join(others)}"
                doubted = self._doubted(shape, columns, mapped, available)
                return ColumnMap(shape, columns, description + ")", doubted)
        return None

    def beside_format(self, unused: tuple[str, ...], roles: Collection[str], description: str) -> ColumnMap:
        """The layout of a row whose text `format` builds. Its other columns may still mark it, or hold an image."""
        mapped, available = self._by_role(unused)
        shape = TEXT if "text" in roles else _MESSAGES
        marks = _WEIGHT if "label" in roles or "completion" not in roles else _WEIGHT | _LABEL
        columns = self._assign(shape._replace(required={}, optional=marks), mapped, available)
        doubted = self._doubted(shape, columns, mapped, available)
        return ColumnMap(shape, columns, description, {k: v for k, v in doubted.items() if v in _OF_ANY_ROW})

    def _by_role(self, names: tuple[str, ...]) -> tuple[dict[str, str], dict[str, str]]:
        """The columns that the user maps, and all that are not ignored, each by the name that shapes know it by."""
        own = {plain_name(name): name for name in names}
        mapped = {role: own[plain] for role, name in self.wanted.items() if (plain := plain_name(name)) in own}
        others = {plain: name for plain, name in own.items() if name not in mapped.values()}
        return mapped, {plain: name for plain, name in others.items() if plain not in self.ignored} | mapped

    def _assign(self, shape: Shape, mapped: dict[str, str], available: dict[str, str]) -> dict[str, str]:
        columns: dict[str, str] = {}
        for role, aliases in (shape.required | shape.optional).items():
            found = [each[alias] for each in (mapped, available) for alias in aliases.split() if alias in each]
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
        if role == "label":  # beside an answer such as `label_text`, it is the same class
            return "label" not in columns.get("completion", "").lower()
        if role == "context" and self._kind.for_rewards:  # it may hold what only rewards must see, such as tests
            asked = plain_name(columns.get("prompt", ""))
            return asked == "instruction" or (asked, plain_name(found[0])) == ("question", "context")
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
        if "choices" in meanings and available.keys() >= {"a", "b", "c"}:  # a column for each, as in MMLU's files
            letters = [available[letter] for letter in "abcde" if letter in available]
            doubted |= {name: "choices" for name in letters if name not in used}
        if shape is _TOKEN_IDS:  # a corpus may keep its pages' categories
            return {k: v for k, v in doubted.items() if v != "class" or plain_name(k) == "label"}
        if self._kind.for_rewards:
            return {k: v for k, v in doubted.items() if plain_name(k) not in ("context", "input")}
        return doubted

    def _meanings(self, shape: Shape, columns: dict[str, str], mapped: set[str]) -> set[Meaning]:
        """The meanings that an unused column must not have. `mapped` are the roles that the user has settled."""
        if shape is _TOKEN_IDS:
            meanings: set[Meaning] = {"media", "mask", "packing", "class"}
        elif shape is TEXT:  # a page of a corpus may come with a link to its picture
            meanings = {"media", "mask"}
            if "text" not in mapped:
                meanings |= {"choices", "prompt", "setting", "answer", "class"}
        else:
            meanings = {*_OF_ANY_ROW, "choices", "setting"}
            meanings |= set() if mapped & {"prompt", "messages"} else {"prompt"}
            meanings |= set() if mapped & {"completion", "messages", "chosen"} else {"answer", "reasoning"}
        if self._kind.only_prompts:
            meanings -= {"mask", "answer", "reasoning", "class"}
        if self._kind.for_rewards and plain_name(columns.get("prompt", "prompt")) == "prompt":
            meanings -= {"choices", "prompt"}  # the prompt is whole, and the rest is for the rewards
        return meanings
