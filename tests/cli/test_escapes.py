"""No control character from a file, a name or a config reaches the terminal as it is."""

import json
import sys

import pytest

from torchtune_neuron.cli import main
from torchtune_neuron.utils.console import command_line, log, show, showing_log
from torchtune_neuron.utils.errors import printable

ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"
SPELLED = r"\x1b]0;title\x07\x9b2J\r\u202e"


def test_ordinary_text_is_unchanged_and_a_table_cell_stays_on_one_line():
    text = "naïve 日本語 \U0001f469\u200d\U0001f4bb C:\\new\n\tnext"
    assert printable(text) == text
    assert printable("a\tb\nc\ud800", one_line=True) == r"a\tb\nc\ud800"


def test_logs_and_results_escape_control_characters(capsys):
    with showing_log():
        log.warning("column %s", ESCAPES)
    show(ESCAPES, "second")
    assert capsys.readouterr() == (f"{SPELLED}\nsecond\n", f"warning: column {SPELLED}\n")


def test_a_traceback_escapes_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(RuntimeError) as failure, command_line():
        raise RuntimeError(ESCAPES)
    sys.excepthook(failure.type, failure.value, failure.tb)
    assert f"RuntimeError: {SPELLED}" in capsys.readouterr().err


def test_an_error_escapes_column_and_file_names(model_of, tmp_path, capsys):
    (file := tmp_path / f"rows{ESCAPES}.jsonl").write_text(json.dumps({f"odd{ESCAPES}": "a", "other": "b"}))
    with pytest.raises(SystemExit):
        main(["data", f"model={model_of()}", f"dataset={file}"])
    told = capsys.readouterr().err
    assert f"rows{SPELLED}" in told
    assert not set(told) & set("\x1b\x07\x9b\u202e")


def test_cat_escapes_control_characters(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("model: m # \x1b[2J\n")
    main(["cat", str(tmp_path / "a.yaml")])
    assert capsys.readouterr().out == "model: m # \\x1b[2J\n"
