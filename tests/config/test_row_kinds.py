"""`Method.rows`, as a user's own recipe sets it."""

from dataclasses import dataclass, replace
from typing import get_args

import pytest

from torchtune_neuron import UserError
from torchtune_neuron.config import Config, load_config
from torchtune_neuron.config.row_kinds import ROW_KINDS, Rows
from torchtune_neuron.data.encoding.method_rows import ENCODERS


def config_with(*overrides, **method):
    @dataclass(kw_only=True)
    class Own(Config):
        def training_method(self):
            return replace(super().training_method(), **method)

    return load_config(Own, None, ["model=m", "dataset=d", *overrides])


def test_every_kind_of_rows_has_an_encoder():
    assert set(get_args(Rows)) == ROW_KINDS.keys() == ENCODERS.keys()


@pytest.mark.parametrize("rows", ["pairs", "pairs with prompts", "scored pairs"])
def test_any_method_of_pairs_refuses_concat(rows):
    assert config_with("packing=concat", rows="chats").packing == "concat"
    with pytest.raises(UserError, match="one answer of a pair see the other"):
        config_with("packing=concat", rows=rows, head="score" if rows == "scored pairs" else "tokens")


@pytest.mark.parametrize(("rows", "message"), [("pair", "Did you mean 'pairs'"), ("scored pairs", "head='score'")])
def test_a_method_that_cannot_work_is_refused(rows, message):
    with pytest.raises(UserError, match=message):
        config_with(rows=rows).training_method()
