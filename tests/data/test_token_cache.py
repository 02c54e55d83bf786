"""The token cache is keyed by all code that decides tokens."""

import re

import pytest

from torchtune_neuron.data import token_cache


@pytest.mark.parametrize("name", ["data/readers/deep/rows.py", "tokenizers/base.py", "forest/sample.py"])
def test_a_change_in_any_folder_or_subfolder_changes_the_fingerprint(tmp_path, name):
    for release, code in (("old", "limit = 1"), ("same", "limit = 1"), ("new", "limit = 2")):
        (file := tmp_path / release / name).parent.mkdir(parents=True)
        file.write_text(code)
    old, same, new = (token_cache._code_fingerprint(tmp_path / each) for each in ("old", "same", "new"))
    assert old == same != new


def test_the_hashed_code_imports_no_other_code_of_ours():
    files = [file for name in token_cache._FOLDERS for file in (token_cache._PACKAGE / name).rglob("*.py")]
    imports = re.compile(r"^\s*(?:from|import) torchtune_neuron\.(\w+)", re.MULTILINE)
    assert {name for file in files for name in imports.findall(file.read_text())} == set(token_cache._FOLDERS)
