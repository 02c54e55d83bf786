"""The lines of `tune eval --answers`: what was found about each response, beside its row's prompt and other columns."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from torchtune_neuron.config import Config
from torchtune_neuron.data.asked_rows import AskedRow, asked_rows, renamed
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.tokenizers import ChatFormat

Place = tuple[int, int]  # the number of a source, and of a row in it


class Line(NamedTuple):
    place: Place
    found: dict[str, Any]


def place_of(dataset: Dataset, sample: int) -> Place:
    return dataset.part_of(sample), int(dataset.rows[sample])


def with_completions(turns: list[Line], completions: list[Line]) -> list[Line]:
    """Adds each row's one rewarded completion to the line of its last turn, or gives it a line of its own."""
    lines, last = list(turns), {line.place: number for number, line in enumerate(turns)}
    for place, found in completions:
        if place in last:
            added = {name: found[name] for name in ("completion", "reward")}
            lines[last[place]] = Line(place, lines[last[place]].found | added)
        else:
            lines.append(Line(place, found))
    return lines


def with_rows(
    lines: list[Line], first: dict[str, Any], config: Config, dataset: Dataset, chat_format: ChatFormat
) -> Iterator[dict[str, Any]]:
    """Yields the lines in the order of their rows. Each starts with the columns of `first`."""
    places = {line.place for line in lines}
    rows: dict[Place, AskedRow] = {}
    for number, part in enumerate(dataset.parts):
        every_row = islice(asked_rows(config, dataset.kind, chat_format, number), part.store.report.rows)
        wanted = (row for row in every_row if (number, row.number) in places)
        rows |= {(number, row.number): row for row in islice(wanted, sum(place[0] == number for place in places))}
    turns = Counter(line.place for line in lines if "turn" in line.found)
    for place, found in sorted(lines, key=lambda line: line.place):
        start = first | ({"source": place[0]} if len(dataset.parts) > 1 else {}) | {"row": place[1]}
        columns = _columns(rows[place], found, turns[place]) if place in rows else {}
        yield start | renamed(columns, (*start, *found)) | found


def _columns(row: AskedRow, found: dict[str, Any], turns: int) -> dict[str, Any]:
    columns = dict(row.kept)
    if "turn" not in found:
        return columns
    last = columns.pop("expected_message", None)
    if last is None or last.get("content") == columns.get("expected"):  # the turn has its own expected answer
        columns.pop("expected", None)
    if isinstance(prompt := columns.get("prompt"), list):
        ends = [number for number, message in enumerate(prompt) if message["role"] == "assistant"]
        if len(ends) + 1 == turns and found["turn"] < len(ends):  # every answer of the chat was scored
            columns["prompt"] = prompt[: ends[found["turn"]]]
    return columns
