"""The token cache's key covers all code that affects the tokens."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from torchtune_neuron.data import token_cache


@pytest.mark.parametrize("name", ["data/readers/deep/rows.py", "tokenizers/base.py", "forest/sample.py"])
def test_a_change_in_any_folder_or_subfolder_changes_the_fingerprint(tmp_path, name):
    for release, code in (("old", "limit = 1"), ("same", "limit = 1"), ("new", "limit = 2")):
        (file := tmp_path / release / name).parent.mkdir(parents=True)
        file.write_text(code)
    old, same, new = (token_cache._code_fingerprint(tmp_path / each) for each in ("old", "same", "new"))
    assert old == same != new


def test_the_fingerprint_reads_every_module_that_preparing_data_imports(monkeypatch):
    program = (
        "import sys, torchtune_neuron; before = set(sys.modules); "
        "import torchtune_neuron.data.preparing, torchtune_neuron.data.readers.xlsx_rows; "
        "print(*(sys.modules[name].__file__ for name in sys.modules.keys() - before "
        "if name.startswith('torchtune_neuron.')), sep='\\n')"
    )
    imported = set(map(Path, subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()))
    hashed = set()
    monkeypatch.setattr(Path, "read_bytes", lambda file: hashed.add(file) or b"")
    token_cache._code_fingerprint.__wrapped__()
    assert {"readers", "shapes", "encoding", "tokenizers"} <= {file.parent.name for file in imported}
    assert imported <= hashed


def test_the_hashed_code_imports_no_other_code_of_ours():
    files = [file for name in token_cache._FOLDERS for file in (token_cache._PACKAGE / name).rglob("*.py")]
    imports = re.compile(r"^\s*(?:from|import) torchtune_neuron\.(\w+)", re.MULTILINE)
    assert {name for file in files for name in imports.findall(file.read_text())} == set(token_cache._FOLDERS)
