"""A workbook is read as Excel displays it, with its number formats, hidden rows and notes."""

import datetime
import tracemalloc

import pytest

from tests.data.readers.test_office import workbook
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.readers.rows import Unreadable
from torchtune_neuron.data.readers.sources import open_source
from torchtune_neuron.data.shapes.shape_reader import ShapeReader

PHONE, ACCOUNTING = "[<=9999999]###-####;(###) ###-####", '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
MOMENT = datetime.datetime(2026, 1, 31, 14, 5, 9)
SHOWN = {
    '"Yes";;"No"': [(1, "Yes"), (0, "No"), (-1, "")],
    'General" kg"': [(2.5, "2.5 kg"), (-3, "-3 kg")],
    "0;;0": [(4, "4"), (-4, ""), (0, "0")],
    PHONE: [(5551234, "555-1234"), (2125551234, "(212) 555-1234")],
    "000-00-0000": [(12345678, "012-34-5678")],
    ACCOUNTING: [(1200, "$1,200.00"), (-5, "$(5.00)"), (0, "$-"), ("red", "red")],
    '[>=1000000]0.0,,"M";[>=1000]0,"K";0': [(2_450_000, "2.5M"), (12_000, "12K"), (7, "7"), (-7, "-7")],
    '[=1]"one";[=2]"two";General': [(2, "two"), (3, "3")],
    "#.00": [(0.5, ".50"), (-0.001, ".00")],
    '0.0"; or so"': [(1.25, "1.3; or so")],
    "0.00E+00": [(12345, "1.23E+04"), (0.0009999, "1.00E-03"), (0, "0.00E+00")],
    "##0.0E+0": [(12345, "12.3E+3")],
    "# ?/?": [(0.5, "1/2"), (2.75, "2 3/4"), (3, "3")],
    "?/8": [(1.25, "10/8")],
    '"Dr. "@': [("Fig", "Dr. Fig")],
    ";;;": [("red", ""), (1, "")],
    "h:mm": [(datetime.time(9, 5), "9:05"), (MOMENT, "14:05")],
    "h:mm AM/PM": [(MOMENT, "2:05 PM"), (datetime.time(0, 30), "12:30 AM")],
    "mm:ss.0": [(61.5 / 86400, "01:01.5")],
    "[mm]:ss": [(datetime.timedelta(minutes=75, seconds=3), "75:03")],
    "mmm-yy": [(MOMENT, "Jan-26")],
    "dddd, mmmm d, yyyy": [(MOMENT, "Saturday, January 31, 2026")],
    "[$-F800]dddd, mmmm dd, yyyy": [(MOMENT, "2026-01-31")],
    "[$-1010409]d mmm yyyy": [(MOMENT, "31 Jan 2026")],
    "[$-en-US,101]mmmm": [(MOMENT, "January")],
    "[$-1010409]0.0": [(2, "2.0")],
    "yyyy-mm": [(MOMENT, "2026-01")],
}


def read(file, skipped=None, **options):
    section, skipped = DatasetSection(source=file, **options), [] if skipped is None else skipped
    found = open_source(section, None).rows(ShapeReader(section).is_header, lambda *why: skipped.append(why))
    return [row.values for _, row in found]


def answers(file, cells):
    def style(sheet):
        for row, (_, number_format) in enumerate(cells, 2):
            sheet.cell(row, 2).number_format = number_format

    rows = [["prompt", "answer"], *(["red", value] for value, _ in cells)]
    return [row["answer"] for row in read(workbook(file, style, Data=rows))]


def test_a_format_gives_the_text_that_the_cell_shows(tmp_path):
    cells = [(value, style) for style, cases in SHOWN.items() for value, _ in cases]
    assert answers(tmp_path / "rows.xlsx", cells) == [text for cases in SHOWN.values() for _, text in cases]


def test_a_format_that_cannot_be_shown_is_named(tmp_path):
    styles = ["[DBNum1]General", "[$-407]mmmm", "[$-2000401]0", "ggge", "[$-1070409]d mmm yyyy", "[$-60409]yyyy"]
    for style, cell in zip(styles, answers(tmp_path / "rows.xlsx", [(45, each) for each in styles]), strict=True):
        assert isinstance(cell, Unreadable)
        assert f"'{style}'" in cell


def test_hidden_rows_are_counted_and_left_out_unless_asked_for(tmp_path):
    def hide(sheet):
        sheet.row_dimensions[2].hidden = True
        sheet.merge_cells("B2:B3")

    file = workbook(tmp_path / "rows.xlsx", hide, Data=[["prompt", "answer"], ["red", "cat"], ["blue"]])
    assert read(file, skipped := []) == [{"prompt": "blue", "answer": "cat"}]
    assert [("hidden_rows" in reason, place[-5:]) for reason, place in skipped] == [(True, "row 2")]
    assert len(read(file, hidden_rows=True)) == 2


def test_a_note_in_the_last_column_costs_no_memory_for_the_columns_between(tmp_path):
    rows = [["prompt", "answer"], *[["red", "cat"]] * 40]
    read(file := workbook(tmp_path / "rows.xlsx", lambda sheet: sheet.cell(3, 16384, "a note"), Data=rows))
    tracemalloc.start()
    found = read(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == [{"prompt": "red", "answer": "cat"}] * 40
    assert peak < 2 << 20


@pytest.mark.parametrize("again", [["Body", "Team"], ["TEAM", "body"]])
def test_notes_above_a_named_header_and_its_repeats_are_skipped(tmp_path, again):
    last = ["blue", "dog"] if again[0] == "Body" else ["dog", "blue"]
    rows = [["Exported by", "Somebody"], ["On", "Monday"], ["Body", "Team"], ["red", "cat"], again, last]
    found = read(workbook(tmp_path / "rows.xlsx", Data=rows), format={"prompt": "{Body}", "completion": "{Team}"})
    assert found == [{"Body": "red", "Team": "cat"}, {"Body": "blue", "Team": "dog"}]
