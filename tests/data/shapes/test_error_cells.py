"""A spreadsheet error or NaN in a CSV cell is never trained."""

import pytest

from torchtune_neuron import UserError

PLAIN = "user Q. assistant [[A.]]"
FORMAT = {"prompt": "Say {prompt}", "completion": "It is {answer}"}


@pytest.fixture
def read_csv(shown, tmp_path):
    def read(*lines, **settings):
        (tmp_path / "rows.csv").write_text("\n".join(lines))
        return shown(dataset=tmp_path / "rows.csv", **settings)

    return read


@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!", " #NAME? ", "#WERT!", "Err:502", "NaN", "nan"])
def test_an_error_in_a_used_column_makes_a_bad_row(read_csv, cell):
    for line, column in ((f"Q,{cell},1", "answer"), (f"{cell},A,1", "prompt")):
        for settings in ({}, {"dataset__format": FORMAT}):
            with pytest.raises(UserError, match=f"line 3: '{column}' .*on_bad_row=skip"):
                read_csv("prompt,answer,id", "Q,A,0", line, **settings)
    assert read_csv("prompt,answer,id", f"Q,A,{cell}", f"Q,{cell},1", on_bad_row="skip") == [PLAIN]


def test_nan_in_an_optional_column_is_an_empty_cell(read_csv):
    assert read_csv("instruction,input,output,system,image", "Q,NaN,A,nan,NaN") == [PLAIN]


def test_text_that_only_resembles_an_error_is_trained(read_csv, shown):
    assert len(read_csv("prompt,answer", "Q,#WIN!", "Q,N/A", "Q,It shows #N/A", "Q,Nan")) == 4
    assert len(shown({"prompt": "What is 0/0?", "completion": "NaN"})) == 1
