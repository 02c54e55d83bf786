"""No validation sample is trained."""

import pytest

from tests.support import tiny
from tests.support.sequences import prepared
from torchtune_neuron import UserError

ROWS = [{"prompt": f"red {number}", "completion": "cat"} for number in range(20)]


def test_a_fraction_holds_out_distinct_rows_with_all_their_copies(model_of, tmp_path, caplog):
    data = prepared(model=model_of(), dataset=tiny.write_rows(tmp_path / "a.jsonl", ROWS * 5), dataset_val=0.1).data
    assert (len(data.train), len(data.validation)) == (90, 2)
    assert not set(data.train.rows % 20) & set(data.validation.rows % 20)
    assert "8 of 98 training samples are left out" in caplog.text


def test_rows_of_a_validation_file_leave_every_training_dataset(model_of, tmp_path, caplog):
    first, second, held_out = (
        str(tiny.write_rows(tmp_path / f"{number}.jsonl", rows))
        for number, rows in enumerate((ROWS[:10], ROWS[10:], ROWS[8:11]))
    )
    data = prepared(model=model_of(), dataset=[first, second], dataset_val=held_out).data
    assert data.train.rows.tolist() == [*range(8), *range(1, 10)]
    assert "3 of 20 training samples are left out" in caplog.text
    with pytest.raises(UserError, match="is in dataset_val too"):
        prepared(model=model_of(), dataset=first, dataset_val=first)
