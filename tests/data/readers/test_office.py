"""Workbooks, encodings, `dataset.format`, and the warnings of `tune data`."""

import datetime
import re
import shlex

import openpyxl
import pytest

from tests.support import tiny
from tests.support.rows import shown_sequences
from tests.support.running import overrides
from tests.support.sequences import prepared
from torchtune_neuron import UserError
from torchtune_neuron.cli import main
from torchtune_neuron.tokenizers.json_tokenizer import JsonTokenizer

FORMAT = {"prompt": "{Subject}: {body}", "completion": "{Team}"}
HEADER, ROWS = ["ID", "Subject", "Body", "Team"], [[1, "red", "a {Team} ${x} }{", "cat"], [2, None, "blue", "dog"]]
MONEY = "#,##0.00_);(#,##0.00)"
SHOWN = ["user red: a {Team} ${x} }{. assistant [[cat.]]", "user : blue. assistant [[dog.]]"]


def workbook(file, change=lambda sheet: None, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        change(sheet)
    book.save(file)
    return str(file)


@pytest.fixture
def read(model_of, tmp_path):
    return lambda source, **options: shown_sequences(model_of(), tmp_path, dataset={"source": str(source), **options})


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": [HEADER, *ROWS]},
        {"Data": [["Tickets, 2026"], [], [each.upper() + " " for each in HEADER], ROWS[0], [], ROWS[1], []]},
        {"Notes": [["Exported on Monday"]], "Data": [[None, *row] for row in (HEADER, *ROWS)]},
    ],
    ids=["clean", "a title and gaps", "notes and an empty column"],
)
def test_a_workbook_reads_as_its_clean_csv(read, tmp_path, sheets):
    (tmp_path / "rows.csv").write_text("ID,Subject,Body,Team\n1,red,a {Team} ${x} }{,cat\n2,,blue,dog\n")
    assert read(workbook(tmp_path / "rows.XLSX", **sheets), format=FORMAT) == SHOWN
    assert read(tmp_path / "rows.csv", format=FORMAT) == SHOWN


def test_a_cell_reads_as_it_is_shown(read, tmp_path):
    day = datetime.datetime(2026, 1, 31)
    cells = [(7.0, "General", "7"), (0.1 + 0.2, "General", "0.3"), (42, "00000", "00042"), (0.125, "0%", "13%")]
    cells += [(-1234.5, "#,##0.00", "-1,234.50"), (day, "d/m/yy", "2026-01-31"), (True, "General", "TRUE")]
    cells += [("007", "@", "007"), ("a_x000D_\nb", "@", "a b"), (10**14, "General", "100000000000000")]
    cells += [(0.25, "0 %", "25 %"), (-0.1234, "0.0%;[Red]-0.0%", "-12.3%"), (21341234, "00000-0000", "02134-1234")]
    cells += [
        (1 / 3, MONEY, "0.33"),
        (-1 / 3, MONEY, "(0.33)"),
        (1200, '"$"#,##0.00', "$1,200.00"),
        (2.5, "0.0#", "2.5"),
    ]
    cells += [(9.5, "#,##0.00\\ [$€-407]", "9.50 €"), (1500, "0.0E+00", "1.5E+03"), (0.5, "# ?/?", "1/2")]
    cells += [
        (day.replace(hour=9), "d/m/yy", "2026-01-31"),
        (day.replace(hour=9), "d/m/yy h:mm", "2026-01-31 09:00:00"),
    ]
    cells += [(datetime.timedelta(minutes=1565), "[h]:mm", "26:05"), ("a_x1200_b", "@", "a_x1200_b")]

    def style(sheet):
        for row, cell in enumerate(cells, 2):
            sheet.cell(row, 2).number_format = cell[1]

    file = workbook(tmp_path / "rows.xlsx", style, Data=[["prompt", "answer"], *(["red", each[0]] for each in cells)])
    assert read(file) == [f"user red. assistant [[{each[2]}.]]" for each in cells]


def test_a_merged_cell_counts_in_each_of_its_rows(read, tmp_path):
    rows = [["prompt", "answer"], ["red", "cat"], ["green", None], ["blue", "dog"]]
    file = workbook(tmp_path / "rows.xlsx", lambda sheet: sheet.merge_cells("B2:B3"), Data=rows)
    assert [each[-6:-3] for each in read(file)] == ["cat", "cat", "dog"]


@pytest.mark.parametrize(("cell", "message"), [("#N/A", "the error #N/A"), ("=A2", "a formula whose result was not")])
def test_a_cell_without_a_value_spoils_its_row_only_if_it_is_used(read, tmp_path, cell, message):
    file = workbook(tmp_path / "rows.xlsx", Data=[HEADER, [cell, *ROWS[0][1:]]])
    assert read(file, format=FORMAT) == SHOWN[:1]
    for options in ({"format": FORMAT | {"completion": "{ID}"}}, {"columns": {"prompt": "Body", "completion": "ID"}}):
        with pytest.raises(UserError, match=f"sheet 'Data', row 2: 'ID' contains {message}"):
            read(file, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sheet": None}, "several sheets with data: 'Train', 'Test'. Name one with dataset.sheet"),
        ({"sheet": "Tset"}, "Did you mean 'Test'"),
        ({"encoding": "cp1252"}, "dataset.encoding is for text files"),
        ({"format": FORMAT | {"prompt": "{Subjet}"}}, "no such column. Did you mean 'Subject'"),
        ({"format": FORMAT | {"completion": "Team"}}, "names no column"),
        ({"format": FORMAT | {"completion": '{"team": "{Team}"}'}}, "lone brace"),
        ({"format": FORMAT | {"completion": {"Team": None}}}, "put it in quotes"),
        ({"format": {"prompt": "{Body}"}}, "needs prompt and completion"),
    ],
)
def test_a_wrong_sheet_or_format_option_is_explained(read, tmp_path, options, message):
    file = workbook(tmp_path / "rows.xlsx", Train=[HEADER, *ROWS], Test=[HEADER, ROWS[1]])
    assert read(file, format=FORMAT, sheet="test") == SHOWN[1:]
    with pytest.raises(UserError, match=message):
        read(file, **{"format": FORMAT, "sheet": "Train"} | options)


def test_a_damaged_workbook_is_refused(read, tmp_path):
    (tmp_path / "rows.xlsx").write_text("prompt,answer\nred,cat\n")
    with pytest.raises(UserError, match="not a valid Excel workbook"):
        read(tmp_path / "rows.xlsx")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_by_its_key_and_then_read(read, tmp_path, encoding):
    (file := tmp_path / "rows.csv").write_text("prompt;answer\ncafé €;cat\n", encoding=encoding)
    with pytest.raises(UserError, match=r"dataset\.encoding"):
        read(file)
    assert read(file, encoding=encoding) == ["user café €. assistant [[cat.]]"]


def test_a_format_has_a_system_prompt_plain_braces_and_no_hidden_columns(read, tmp_path):
    row = {"input": '[{"role": "user", "content": "x"}]', "history": "no list", "Team": 7, "lang": "red"}
    templates = {"system": "In {lang}", "prompt": "{input}", "completion": '{{"team": {Team}}}'}
    (shown,) = read(tiny.write_rows(tmp_path / "own.jsonl", [row]), format=templates)
    assert shown == f'system In red. user {row["input"]}. assistant [[{{"team": 7}}.]]'


@pytest.mark.parametrize("key", ["dataset", "dataset_val"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Ticket ID,Date,Subject,Body,Team\n1,2026,red,blue bird sings,cat\n", "red\n\nblue bird sings<"),
        ("No,Guest's words,Desk\n1,blue bird,cat\n", "blue bird<"),
        ("ID,Subject,Body,Team\n1,red,blue bird,\n" + "2,red,blue bird,cat\n" * 30, "red\n\nblue bird<"),
        ("Ticket text,Agent email,Team\nblue,somebody@example.com,cat\n", "blue<"),
        ("Exported by,Somebody\n\nSubject,Body,Team\nred,blue bird,cat\n", "red\n\nblue bird<"),
    ],
)
def test_the_suggested_mapping_works(model_of, chats, tmp_path, capsys, key, content, expected):
    (file := tmp_path / "rows.csv").write_text(content)
    words = ["data", *overrides({"model": model_of(), "dataset": chats, key: file})]
    with pytest.raises(SystemExit):
        main(words)
    main([*words, *shlex.split(re.search(r"\n  (dataset.*)\n", capsys.readouterr().err)[1])])
    shown = capsys.readouterr().out
    assert (expected in shown and "[[cat<" in shown) if key == "dataset" else "samples are for validation" in shown


def test_a_label_column_next_to_plain_text_is_not_silently_ignored(model_of, tmp_path, capsys):
    (file := tmp_path / "rows.csv").write_text("text,category\nblue bird,cat\n")
    with pytest.raises(SystemExit):
        main(words := ["data", *overrides({"model": model_of(), "dataset": file})])
    mapping = re.search(r"'category' is not trained.* add: (.*)\. To ignore", capsys.readouterr().err)[1]
    main([*words, *mapping.split()])
    assert "[[cat<" in capsys.readouterr().out
    main([*words, "dataset.columns.text=text"])
    assert "is not trained" not in capsys.readouterr().err


def test_a_system_prompt_that_two_formats_share_is_saved(model_of, tmp_path):
    rows = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"a": "red", "b": "blue", "Team": "cat"}]))
    sections = [{"source": rows, "format": FORMAT | {"prompt": each, "system": "Route it."}} for each in ("{a}", "{b}")]
    assert prepared(model=model_of(), dataset=sections).prompting.system_prompt == "Route it."


def test_tune_data_warns_of_what_spoils_a_result(model_of, tmp_path, capsys):
    def warnings(*exchanges):
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": a, "answer": b} for a, b in exchanges])
        main(["data", *overrides({"model": model_of(), "dataset": rows, "dataset_val": 0.3})])
        return "".join(re.findall("warning: (?!.*also occur)(.*)", capsys.readouterr().err))

    clean = [(word, ("cat", "dog")[index % 2]) for index, word in enumerate(tiny.WORDS)]
    assert not warnings(*clean)
    assert "1 of 13 samples are duplicates (first: row 12 repeats row 3)" in warnings(*clean, clean[3])
    assert "'cat' in row 0, and 'dog' in row 12" in warnings(*clean, ("red", "dog"))
    assert "'cat' is in 86%" in warnings(*clean, *((str(number), "cat") for number in range(30)))
    assert "'cat' and 'Cat'" in warnings(*clean, ("1", "Cat"))


def test_the_preview_decodes_each_token_a_few_times_and_prints_no_escapes(model_of, tmp_path, monkeypatch, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": tiny.chat(*["red \x1b[2J", "cat"] * 100)}])
    decoded, decode = [], JsonTokenizer.decode
    monkeypatch.setattr(JsonTokenizer, "decode", lambda self, ids: (decoded.append(len(ids)), decode(self, ids))[1])
    main(["data", *overrides({"model": model_of(), "dataset": rows, "max_seq_len": 8192})])
    shown = capsys.readouterr().out
    assert shown.count("[[cat<") == 100
    assert "\x1b" not in shown
    assert sum(decoded) < 10 * int(re.search(r"row 0: ([\d,]+) tokens", shown)[1].replace(",", ""))
