"""Reads a row of any shape into a chat, a pair of chats, text or token ids, applying the dataset's options."""

from functools import lru_cache
from typing import Any

from torchtune_neuron.config.row_kinds import ROW_KINDS, RowKind
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.readers.error_cells import NAN_CELL
from torchtune_neuron.data.readers.rows import BadRow, Row, require_utf8, require_value
from torchtune_neuron.data.shapes import generated
from torchtune_neuron.data.shapes.cells import as_number, as_text, is_blank, is_missing
from torchtune_neuron.data.shapes.chat_images import IMAGE_TAG
from torchtune_neuron.data.shapes.column_names import ignore_override, overrides, plain_name
from torchtune_neuron.data.shapes.examples import (
    Cells,
    Chat,
    Example,
    Pair,
    add_reasoning,
    alpaca_prompt,
    chats_of,
    read_system_prompt,
    read_variables,
)
from torchtune_neuron.data.shapes.image_columns import IMAGE_ROLES, Found
from torchtune_neuron.data.shapes.labels import Label
from torchtune_neuron.data.shapes.layouts import (
    ANSWER_NAMES,
    ANSWER_ROLES,
    KNOWN_NAMES,
    ROLES_BESIDE_FORMAT,
    TEXT,
    ColumnMap,
    Layouts,
)
from torchtune_neuron.data.shapes.marks import LeftOut, Refused, read_weight
from torchtune_neuron.data.shapes.messages import holds_exchanges
from torchtune_neuron.data.shapes.row_format import RowFormat
from torchtune_neuron.data.shapes.row_images import RowImages
from torchtune_neuron.data.shapes.suggestions import suggest_mapping
from torchtune_neuron.data.shapes.tools import read_tools
from torchtune_neuron.data.shapes.unused_columns import Meaning, UnusedColumns
from torchtune_neuron.utils.errors import UserError, suggest

_MEANINGS: dict[str, Meaning] = {"system": "setting", "prompt": "prompt", "context": "prompt", "reasoning": "reasoning"}


class ShapeReader:
    def __init__(
        self,
        section: DatasetSection,
        *,
        kind: RowKind = ROW_KINDS["chats or pairs"],
        key: str = "dataset",
        images: RowImages | None = None,
    ) -> None:
        """`kind` is the kind of rows that the training method needs, and `key` is the section's key in the config.

        Without `images`, the model takes none.
        """
        self._section, self.kind, self._key = section, kind, key
        self.images = images or RowImages(section, key)
        columns = {role: name for role, name in section.columns.items() if not (name and role in IMAGE_ROLES)}
        self._layouts = layouts = Layouts(columns, kind)
        self.ignored = layouts.ignored  # the column names and message keys that the user has chosen to ignore
        self.layout_of = lru_cache(maxsize=256)(layouts.find)
        self._format = None
        if section.format:
            beside = ROLES_BESIDE_FORMAT - section.format.keys()
            conflicts = [f"{key}.columns.{role}" for role in layouts.wanted if role not in beside]
            if section.prompt_style != "plain":
                conflicts.append(f"{key}.prompt_style")
            if conflicts:
                raise UserError(f"{key}.format already says how to build each row. Remove {' and '.join(conflicts)}.")
            self._format = RowFormat(section.format, f"{key}.format", only_prompts=kind.only_prompts)
        self._formatted_layout_of = lru_cache(maxsize=256)(self._formatted_layout)
        for role, name in layouts.wanted.items():
            if role not in KNOWN_NAMES:
                remedy = (
                    f"Write it as {name}: {role}." if name in KNOWN_NAMES else suggest(role, [*KNOWN_NAMES, "images"])
                )
                raise UserError(f"Unknown key '{key}.columns.{role}'. {remedy}")
        needless = ANSWER_ROLES if kind.only_prompts else frozenset()
        if kind.for_rewards:  # the rewards read the answer
            needless -= set(ANSWER_NAMES)
        # The mapped columns that no row has had so far.
        self._unmet = {role: name for role, name in layouts.wanted.items() if role not in needless}
        if self.images.columns.mapped:
            self._unmet["images"] = self.images.columns.mapped
        self._seen: list[str] = []

    def ignore_override(self, name: str) -> str:
        """Returns the override that ignores a column, or a key of the messages."""
        return ignore_override(self._key, name)

    @property
    def builds_prompt(self) -> bool:
        """Whether the dataset's options say which columns make the prompt."""
        return bool(self._format or self._layouts.wanted.keys() & {"prompt", "messages"})

    def maps(self, name: str) -> bool:
        """Whether the dataset's `columns` or `format` names this column."""
        is_mapped = plain_name(name) in map(plain_name, self._layouts.wanted.values())
        return is_mapped or bool(self._format and self._format.uses(name))

    def is_header(self, names: list[str]) -> bool:
        return self._format.is_header(names) if self._format else self.layout_of(tuple(names)) is not None

    def load(self, row: Row) -> tuple[Example, ColumnMap]:
        """Reads a row as `read` does, and loads its images."""
        example, layout = self.read(row.values)
        self.images.load(example, row, layout)
        return example, layout

    def read(self, values: Any) -> tuple[Example, ColumnMap]:
        """Returns the row's example and the layout of its columns. It opens no image.

        Raises `BadRow` for a problem with this row, `Refused` for a problem with a whole column, and `LeftOut` for a
        weight of 0.
        """
        if isinstance(values, BadRow):
            raise values
        if isinstance(values, list) and values and isinstance(values[0], dict):
            values = {"messages": values}
        if not isinstance(values, dict):
            raise BadRow(f"a row must be an object with named columns, not {repr(values)[:80]}")
        if generated.is_generated(values):
            values = self._from_generated(values)
        whole, found = values, self._image_columns(values)
        if found:
            values = {name: value for name, value in values.items() if name not in found.columns + found.others}
        texts: dict[str, str] = {}
        if self._format:
            texts = self._format.apply(whole)
            if not (found and found.columns):
                self._format.require_a_column("prompt")
            present = (name for name, value in values.items() if not is_missing(value) or self._format.uses(name))
            layout = self._formatted_layout_of(tuple(present), _prose_columns(values))
        else:
            values, layout = self._recognise(values, has_images=bool(found and found.columns))
        if self._unmet:
            self._note_met(whole, layout)
        cells = self._cells(values, layout)
        weight = self._weight(cells.pop("weight", None), layout)
        if self._format:
            cells.update(texts)
        elif self._section.prompt_style == "alpaca":
            if not isinstance(cells.get("prompt"), str):
                raise BadRow(f"prompt_style=alpaca needs an instruction as text, but this is {layout.description}")
            cells["prompt"] = alpaca_prompt(cells["prompt"], as_text(cells.pop("context", "")))
        example = layout.shape.read(cells)
        if isinstance(example, Chat) and "reasoning" in cells.unread and "reasoning" in self._layouts.wanted:
            add_reasoning(example, cells)
        chats = chats_of(example)
        for chat in chats:
            chat.tools = chat.tools or read_tools(cells.get("tools"))
            chat.variables, chat.label = read_variables(cells), self._label(cells.get("label"), layout, chat)
            if not _has_system_prompt(chat):
                _add_system_prompt(chat, texts["system"] if "system" in texts else read_system_prompt(cells))
            elif self._section.system_prompt is None:
                cells.unread.add("system")
        self._require_harmless(values, layout, example, cells.unread)
        for chat in chats:
            self._replace_system_prompt(chat)
        self.images.assign(example, whole, found)
        if chats and chats[0].listed_images and found:
            layout = layout._replace(description=f"{layout.description} with images from {', '.join(found.columns)}")
        if weight != 1:
            self._weigh(example, weight, layout.columns["weight"])
        return example, layout

    def cell(self, values: Any, layout: ColumnMap, role: str) -> Any:
        """Returns the value of a role such as "prompt" in a row that `read` has accepted, or None."""
        if self._format and role in (texts := self._format.apply(values)):
            return texts[role]
        return values.get(layout.columns.get(role)) if isinstance(values, dict) else None

    def answer_column(self, values: dict[str, Any]) -> str | None:
        """Returns the name of the column with the row's reference answer. A mapped column takes precedence."""
        if self._format and "completion" in (self._section.format or {}):
            return None
        own = {plain_name(name): name for name in values}
        if mapped := [name for role, name in self._layouts.wanted.items() if role in ANSWER_NAMES]:
            return own.get(plain_name(mapped[0]), mapped[0])
        if generated.is_generated(values) and "expected" in values:
            return "expected"
        names = ("answer", "solution", *ANSWER_NAMES, "ground_truth")
        return next((own[name] for name in names if name in own and name not in self.ignored), None)

    def require_mapped_columns(self) -> None:
        """Refuses a mapped column that no row had. Call it after all rows have been read."""
        if self._seen and self._unmet:
            role, name = next(iter(self._unmet.items()))
            remedy = "Rows of this shape cannot use it." if name in self._seen else suggest(name, self._seen)
            raise UserError(f"{self._key}.columns.{role} is '{name}', but no row gives that column. {remedy}")

    def _from_generated(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns a line of `tune generate --file` as a row. The dataset's options can still choose other columns."""
        wanted = self._layouts.wanted
        if self.kind.only_prompts:
            return values if self.builds_prompt else generated.prompt_row(values, wanted.values())
        if self._format:
            trains_the_answer = self._format.uses("answer")
        else:
            trains_the_answer = all(
                wanted.get(role, "answer") == "answer" for role in (*ANSWER_NAMES, "text", "chosen")
            )
        if not trains_the_answer:
            parts = set(generated.PARTS_OF_THE_ANSWER) - set(wanted.values())
            return {name: value for name, value in values.items() if name not in parts}
        generated.require_whole_answer(values)
        return values if self.builds_prompt or "text" in wanted else generated.answered_row(values, wanted.values())

    def _image_columns(self, values: dict[str, Any]) -> Found | None:
        found = self.images.columns.find(values)
        if found and self._format and (used := [name for name in found.columns if self._format.uses(name)]):
            if found.is_certain:
                raise Refused(
                    f"{self._key}.format would write '{used[0]}' as text. Write {IMAGE_TAG} where its image stands "
                    f"or, if the column has text, set {self.ignore_override(used[0])}."
                )
            return found._replace(columns=[name for name in found.columns if name not in used])
        return found

    def _cells(self, values: dict[str, Any], layout: ColumnMap) -> Cells:
        """Returns the cells that the layout reads. In an optional column of a CSV file, NaN is an empty cell."""
        cells = {
            role: require_value(name, values[name])
            for role, name in layout.columns.items()
            if role in layout.shape.required or role == "prompt" or not _is_nan_text(values[name])
        }
        return Cells(cells, self.ignored)

    def _recognise(self, values: dict[str, Any], *, has_images: bool) -> tuple[dict[str, Any], ColumnMap]:
        """Returns the row's values and layout. If no shape fits without the NaN cells, they become empty text."""
        present = tuple(name for name, value in values.items() if not is_missing(value))
        layout = self.layout_of(present)
        if layout is None or (layout.shape is TEXT and self._lacks_a_value(values)):
            if any(map(_is_nan, values.values())):
                emptied = {name: "" if _is_nan(value) else value for name, value in values.items()}
                return self._recognise(emptied, has_images=has_images)
            if chat := next((name for name in present if holds_exchanges(values[name])), None):
                mapping = overrides(f"{self._key}.columns", messages=chat)
                raise Refused(f"'{chat}' lists questions and answers. To train them as one chat, set {mapping}")
            if has_images and len(values) == len(present) == 1:
                raise Refused(f"the row has an image, but no question. {self.images.advice(present[0])}")
            raise BadRow(self._unrecognised(values, present))
        return values, layout

    def _lacks_a_value(self, values: dict[str, Any]) -> bool:
        whole = self.layout_of(tuple(values))
        return whole is not None and whole.shape is not TEXT

    def _formatted_layout(self, names: tuple[str, ...], prose: tuple[str, ...]) -> ColumnMap:
        assert self._format
        return self._layouts.beside_format(names, self._format.columns_by_role(names), prose, f"{self._key}.format")

    def _note_met(self, values: dict[str, Any], layout: ColumnMap) -> None:
        used = set(layout.columns.values())
        if self.kind.for_rewards:  # the rewards read an answer
            used |= values.keys() & {self.answer_column(values)}
        met = set(map(plain_name, used))
        if "images" in self._unmet:  # its cell may be empty
            met |= {plain_name(self._unmet["images"])}.intersection(map(plain_name, values))
        self._unmet = {role: name for role, name in self._unmet.items() if plain_name(name) not in met}
        self._seen = list(values)

    def _require_harmless(self, values: dict[str, Any], layout: ColumnMap, example: Example, unread: set[str]) -> None:
        if self.kind.only_prompts:
            unread = unread - {"reasoning"}
        overridden = {layout.columns[role]: _MEANINGS[role] for role in sorted(unread & layout.columns.keys())}
        if layout.doubted or overridden:
            unused = UnusedColumns(example, values, layout.columns, self._key, self._layouts.wanted.values())
            for name, meaning in (layout.doubted | overridden).items():
                unused.require_harmless(name, meaning)

    def _label(self, value: Any, layout: ColumnMap, chat: Chat) -> Label | None:
        if is_blank(value) or not chat.messages:
            return None
        column = layout.columns.get("label")  # None if `format` builds the label
        is_verdict = column is None or "label" in self._layouts.wanted or plain_name(column) == "kto_tag"
        return Label(value, column or "label", self._key, is_verdict)

    def _weight(self, value: Any, layout: ColumnMap) -> float:
        if is_blank(value) or (self.kind.only_prompts and not self.kind.for_rewards):
            return 1
        column = layout.columns["weight"]
        if as_number(value) == 0:
            raise LeftOut(f"its {column} is 0. To use it anyway, set {self.ignore_override(column)}")
        if self.kind.for_rewards:  # the rewards receive the column
            return 1
        is_declared = "weight" in self._layouts.wanted or plain_name(column) != "weight"
        return read_weight(value, column, self._key, is_declared=is_declared)

    def _weigh(self, example: Example, weight: float, column: str) -> None:
        if isinstance(example, Pair) and self.kind.drops_rejected:
            example = example.chosen
        if not isinstance(example, Chat) or self.kind.is_labelled:
            raise Refused(
                f"'{column}' is {weight:g}, but a weight other than 0 or 1 works only for chats in supervised "
                f"training. To ignore the column on purpose, set {self.ignore_override(column)}."
            )
        example.messages = [
            message | {"weight": weight * message.get("weight", 1)} if message["role"] == "assistant" else message
            for message in example.messages
        ]

    def _replace_system_prompt(self, chat: Chat) -> None:
        if (prompt := self._section.system_prompt) is None:
            return
        own = chat.messages[:1] if _has_system_prompt(chat) else []
        chat.lost_its_system_prompt = any(message["content"].strip() not in ("", prompt.strip()) for message in own)
        system = [{"role": "system", "content": prompt}] if prompt else []
        chat.messages = system + chat.messages[len(own) :]
        if chat.context:
            chat.context += len(system) - len(own)

    def _unrecognised(self, values: dict[str, Any], present: tuple[str, ...]) -> str:
        if self.layout_of(tuple(values)):
            return f"{', '.join(repr(name) for name in values if name not in present)} is null"
        require_utf8(" ".join(values))
        problem, advice = f"its columns {list(values)[:30]} form no known shape", "Say which column is which"
        if self._section.columns:
            problem += f" with {self._key}.columns={self._section.columns}"
        usable = {name: value for name, value in values.items() if plain_name(name) not in self.ignored}
        if mapping := suggest_mapping(usable, self._key, only_prompts=self.kind.only_prompts):
            advice += ", for example by replacing that mapping with" if self._layouts.wanted else ", for example"
            advice += f":\n  {mapping}\n"
        else:
            advice += f", with {self._key}.columns.NAME=COLUMN, or join several columns with {self._key}.format. "
        names = "prompt, completion, messages, text, chosen, rejected, system and tools"
        return f"{problem}. {advice}The names to map are {names}"


def _prose_columns(values: dict[str, Any]) -> tuple[str, ...]:
    """Returns the columns named like a list of turns or tools that contain prose, such as a patient's history."""
    return tuple(
        name
        for name, value in values.items()
        if isinstance(value, str)
        and name.strip().lower() in ("history", "tools", "functions")
        and not value.lstrip().startswith(("[", "{"))
    )


def _is_nan(value: Any) -> bool:
    return value is not None and is_missing(value)


def _is_nan_text(value: Any) -> bool:
    return isinstance(value, str) and value == NAN_CELL


def _has_system_prompt(chat: Chat) -> bool:
    return bool(chat.messages) and chat.messages[0]["role"] == "system"


def _add_system_prompt(chat: Chat, prompt: str) -> None:
    if prompt.strip():
        chat.messages = [{"role": "system", "content": prompt}, *chat.messages]
        if chat.context:
            chat.context += 1
