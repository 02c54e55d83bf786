"""Tool schemas against transformers', whose order of keys matters because templates print them."""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

import pytest
from transformers.utils import get_json_schema

from torchtune_neuron.tools.schemas import NotDescribable, schema_of


class Unit(Enum):
    METRE = "m"
    NONE = 0


HINTS = [
    int, float, str, bool, Any, list, dict, tuple, list[int], list[list[str]], dict[str, float | None],
    tuple[int, str], int | None, Optional[list[int]], str | int, list | tuple, int | list[int] | None,  # noqa: UP045
    Literal["a", "b"], Literal["a", 1, None] | None, Unit, Unit | str, Annotated[int, "ignored"], "list[int]",
]  # fmt: skip
DOCSTRINGS = [
    "Sums.\n\nArgs:\n    x: First.\n    y: Second.",
    "A\nb.\nArgs:\n  x (int): Goes\n    on: and on.\n\n  y:\n    Low.\nReturns:\n  A\n  sum.\nRaises:\n  E: no",
    'Picks.\n\nArgs:\n    y: Which (choices: [" a", "b"])\n    x: Not (choices: 1) so\n    z: Unused.\n\nReturns: 3',
    "Flat.\n\nArgs:\nx: One\nwraps here.\ny: Two\n\nExample:\n    f(1)",
]


def function_with(hint, docstring, result=str):
    def function(x, y=None): ...

    function.__annotations__, function.__doc__ = {"x": hint, "y": str, "return": result}, docstring
    return function


def test_schemas_equal_those_of_transformers():
    class Shop:
        def look(self):
            """Looks around."""

        async def buy(self, item: str, *, count: int = 1) -> None:
            """Buys.

            Args:
                item: What.
                count: How many.
            """

    functions = [function_with(hint, docstring, hint) for hint in HINTS for docstring in DOCSTRINGS]
    for function in [*functions, function_with(int, DOCSTRINGS[1], Path), Shop().look, Shop().buy, Shop.buy]:
        assert json.dumps(schema_of(function)) == json.dumps(get_json_schema(function))


@pytest.mark.parametrize(
    ("hint", "docstring", "message"),
    [
        (Path, DOCSTRINGS[0], "Path has no JSON schema"),
        (tuple[int, ...], DOCSTRINGS[0], "has no JSON schema"),
        ("Missing", DOCSTRINGS[0], "hints cannot be read"),
        (int, "Sums.\n\nArgs:\n    y: Only.", "does not describe 'x'"),
        (int, None, "no docstring"),
    ],
)
def test_what_transformers_refuses_is_refused(hint, docstring, message):
    with pytest.raises(Exception):  # noqa: B017
        get_json_schema(function_with(hint, docstring))
    with pytest.raises(NotDescribable, match=message):
        schema_of(function_with(hint, docstring))
