"""How many rows a dataset may lose."""

import pytest

from torchtune_neuron import UserError
from torchtune_neuron.data.encoding.report import Report


def report_of(rows, lost, left_out=0):
    report = Report(rows=rows)
    for _ in range(lost):
        report.lose("too long", "line 1")
    for _ in range(left_out):
        report.leave_out("its weight is 0", "line 2")
    return report


@pytest.mark.parametrize(
    ("rows", "lost", "left_out", "share", "message"),
    [
        (100, 5, 0, 0.05, None),
        (100, 6, 0, 0.05, "6 of 100 rows cannot be trained on.* from 0.05 to 0.06"),
        (2, 1, 0, 0.05, None),
        (3, 2, 0, 0.05, "from 0.05 to 0.67"),
        (1, 1, 0, 1, "1 of 1 row cannot"),
        (100, 1, 0, 0, "1 of 100 rows"),
        (100, 0, 99, 0, None),
        (100, 4, 90, 0.05, "4 of 10 rows"),
        (3, 0, 3, 1, "3 rows dropped: its weight is 0"),
    ],
)
def test_max_lost_share_or_one_row_may_be_lost(rows, lost, left_out, share, message):
    report = report_of(rows, lost, left_out)
    if message is None:
        report.refuse_if_too_few("rows", share)
    else:
        with pytest.raises(UserError, match=message):
            report.refuse_if_too_few("rows", share)


def test_the_refusal_for_held_out_rows_says_scored():
    with pytest.raises(UserError, match="cannot be scored"):
        report_of(4, 2).refuse_if_too_few("rows", 0.05, held_out=True)


def test_a_tenth_of_a_dataset_is_not_lost_by_default(shown):
    rows = [{"prompt": "Q", "completion": "A" if number % 10 else ""} for number in range(20)]
    with pytest.raises(UserError, match="2 of 20 rows"):
        shown(*rows)
    assert len(shown(*rows, max_lost_share=0.1)) == 18
