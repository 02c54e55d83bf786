"""Quotes, headers and suffixes of tables in text files, and formats that build JSON."""

import json

import pandas
import pytest

from torchtune_neuron import UserError
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.readers import rows
from torchtune_neuron.data.readers.sources import open_source
from torchtune_neuron.data.shapes.row_format import RowFormat
from torchtune_neuron.data.shapes.shape_reader import ShapeReader

HEADER = "prompt\tanswer\n"


@pytest.fixture
def read(tmp_path):
    def values(name, content, **options):
        (tmp_path / name).write_text(content, encoding=options.get("encoding", "utf-8"))
        section = DatasetSection(source=str(tmp_path / name), **options)
        found = open_source(section, None).rows(ShapeReader(section).is_header, lambda reason, place: None)
        return [row.values for _, row in found]

    return values


def exchanges(*pairs):
    return [{"prompt": prompt, "answer": answer} for prompt, answer in pairs]


@pytest.mark.parametrize("separator", ["\t", "|"])
@pytest.mark.parametrize(
    "pairs",
    [
        [('"Ripe" means soft', "yes"), ('"Green"', "no")],
        [('"Never closed', "yes"), ("red", "no")],
        [('"Opened', "yes"), ("red", "no"), ("a nail", '5"')],
        [('say "red"', "yes"), ('"Green"', "no")],
        [("red", '"'), ("blue", '"'), ('a 5" nail', "no")],
    ],
)
def test_quotes_are_text_in_a_file_that_was_written_without_quoting(read, pairs, separator):
    content = "".join(separator.join(row) + "\n" for row in [("prompt", "answer"), *pairs])
    assert read("rows.tsv", content) == exchanges(*pairs)


@pytest.mark.parametrize("name", ["rows.tsv", "rows.txt"])
@pytest.mark.parametrize("cell", ['"Ripe" means soft', "two\nlines", "a\ttab", '"', "a\n\nb\n"])
def test_a_file_that_pandas_quoted_is_read_with_quoting(read, name, cell):
    written = exchanges((cell, "yes"), ("red", cell))
    assert read(name, pandas.DataFrame(written).to_csv(sep="\t", index=False)) == written


def test_ambiguous_quoting_is_refused_until_the_option_is_set(read):
    content = HEADER + 'red\tno\n"Opened\tyes\na 5"\tno\n'
    with pytest.raises(UserError, match=r"line 3 opens a quote.* 2 rows .* 3 if .*dataset\.quoting"):
        read("rows.tsv", content)
    assert read("rows.tsv", content, quoting=False)[1:] == exchanges(('"Opened', "yes"), ('a 5"', "no"))
    assert read("rows.tsv", content, quoting=True)[1:] == exchanges(("Opened\tyes\na 5", "no"))


def test_a_quoted_file_that_is_cut_short_is_refused(read):
    with pytest.raises(UserError, match="line 4: a quote is out of place"):
        read("rows.tsv", HEADER + '"two\nlines"\tyes\nred\t"cut\nsh')


ROWS = exchanges(("red", "cat"), ("blue, green", "dog"))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (HEADER + "red\tcat\nblue, green\tdog\n", {"encoding": "utf-16"}),
        ('Tickets\n\nprompt,answer\nred,cat\n"blue, green",dog\n', {}),
        ("".join(json.dumps(row) + "\n" for row in ROWS), {}),
        (json.dumps(ROWS, indent=2), {}),
        ('```csv\nprompt,answer\nred,cat\n"blue, green",dog\n```\n', {}),
    ],
)
def test_a_table_or_json_in_a_txt_file_gives_its_rows(read, content, options):
    assert read("rows.txt", content, **options) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        "Photos, text, and audio.\nCats, dogs, and birds.\nRed, green, and blue.\n",
        "\tA poem,\n\tindented;\n\tline by line\n",
        '{"a": 1}\nis how an object looks.\nIt has keys.\n',
        "| question | answer |\n|---|---|\n| red | cat |\n",
        "Sizes\n\nThe table gives them.\nThey are in inches.\nSo it goes.\na\t1\nb\t2\nc\t3\n",
        "It reads tables.\n" * 9 + "prompt,answer\nred,cat\n",
        '"Yes," she said.\n"No," he said.\n"Well," she said.\n"So," he said.\n',
        "At first it cost 1,000 dollars\nand then 2,000 more\nand at last 3,500 in all\n",
        "int a = 1;\nint b = 2;\nint c = a + b;\nreturn c;\n",
        "It rained; we stayed in.\nIt cleared; we went out.\nIt froze; we skated.\n",
        "Row the boat, my love\nSing a song, my dear\nHold the oar, my love\nStay the night, my dear\n",
        "Chapter 1\tThe start\nIt was dark.\nIt was cold.\nThen it was day.\n",
        "",
    ],
)
def test_prose_stays_a_document(read, content):
    assert read("page.txt", content) == ([{"text": content}] if content else [])


@pytest.mark.parametrize(
    "content",
    [
        "i did not feel so well today;sadness\ni feel fine, and happy;joy\ni am cross with you now;anger\n",
        "What is the colour of it?|It is red.\nAnd its size?|It is small.\nIs it ripe?|Not yet.\n",
        "It is red, and ripe. ; good\nIt is off. ; bad\nIt is sweet; eat it. ; good\nIt is sour. ; bad\n",
        "It is red, ripe and sweet.,good\nIt is off.,bad\nIt is sweet.,good\nIt is sour, too.,bad\n",
        "Ask\tReply\tNote\nred\tcat\nblue\tdog\tlate\ntan\tfox\n",
        "Ask\tReply\nred\tcat\nblue\ntan\tfox\ngreen\n",
    ],
)
def test_a_txt_table_is_refused_without_a_header_or_with_short_rows(read, content):
    with pytest.raises(UserError, match="looks like a table"):
        read("rows.txt", content)
    assert read("rows.txt", content, columns={"text": "text"}) == [{"text": content}]


@pytest.mark.parametrize("header", ["Tickets\n\nprompt\tanswer\tnote", "prompt\tanswer\tWas it resolved?"])
def test_rows_of_a_txt_table_may_omit_their_last_cell(read, header):
    assert read("rows.txt", f"{header}\nred\tcat\nblue, green\tdog\n") == ROWS


@pytest.mark.parametrize(
    ("first", "second", "is_header"),
    [
        ("id,prompt,answer", "Ticket no.,prompt,answer", True),
        ("id,prompt,answer", "answer,uid,prompt", True),
        ("id,prompt,answer", "id,question,completion", True),
        ("id,source,text", "uid,origin,text", True),
        ("id,prompt,answer", "7,prompt,answer", False),
        ("id,source,text", "7,web,text", False),
        ("id,source,text", "a,text,red", False),
    ],
)
def test_a_repeated_header_may_rename_columns(read, first, second, is_header):
    assert len(read("rows.csv", f"{first}\n1,red,cat\n{second}\n2,blue,dog\n")) == (2 if is_header else 3)


def test_a_txt_table_with_unknown_columns_is_refused_until_they_are_mapped(read):
    content = "Ask\tReply\nred\tcat\nblue\tdog\n"
    with pytest.raises(UserError, match=r"looks like a table.*columns\.text=text"):
        read("rows.txt", content)
    assert read("rows.txt", content, columns={"text": "text"}) == [{"text": content}]
    assert len(read("rows.txt", content, columns={"prompt": "Ask", "completion": "Reply"})) == 2


@pytest.mark.parametrize(
    "second",
    [
        'Prompt, ANSWER\n"blue, green",dog\n',
        'answer,prompt\ndog,"blue, green"\n',
        '\ufeff"prompt","answer"\n"blue, green",dog\n',
        'id,answer,prompt\n7,dog,"blue, green"\n',
    ],
)
def test_a_repeated_header_is_skipped_and_names_the_columns_below_it(read, second):
    found = read("rows.csv", f"prompt,answer\nred,cat\n{second}")
    assert [{name: row[name] for name in ROWS[0]} for row in found] == ROWS


@pytest.mark.parametrize("notes", [3, 40])
def test_notes_above_the_columns_that_the_user_names_are_skipped(read, notes):
    content = "Exported by,Somebody\n" * notes + "Body,Team\nred,cat\n"
    for named in ({"format": {"prompt": "{Body}", "completion": "{Team}"}}, {"columns": {"text": "Body"}}):
        assert read("rows.csv", content, **named) == [{"Body": "red", "Team": "cat"}]


def built(template, cell):
    templates = {"prompt": "{a}", "completion": template}
    return RowFormat(templates, "dataset.format", only_prompts=False).apply({"a": cell, "b": "x"})["completion"]


def test_a_format_that_builds_json_gives_json_for_any_cell():
    cell = 'a "red" C:\\new\nline é'
    assert json.loads(built('{{"say": "It is {a}.", "tags": ["{b}", {a}]}}', cell)) == {
        "say": f"It is {cell}.",
        "tags": ["x", cell],
    }
    prose, _, code = built('He said "{a}" [{a}]<call>{{"{a}": 1}}', cell).partition("<call>")
    assert (prose, json.loads(code)) == (f'He said "{cell}" [{cell}]', {cell: 1})
    for cell, value in [("7", 7), ("007", "007"), ('["a"]', ["a"]), ("TRUE", True), ("", None), ([1], [1])]:
        assert json.loads(built('{{"a": {a}, "b": "{b}"}}', cell))["a"] == value


def test_a_format_cannot_build_a_row_past_the_limit():
    with pytest.raises(rows.BadRow, match="longer than the limit"):
        built("{a}" * 1000, "a" * (rows.MAX_ROW_CHARACTERS // 100))
