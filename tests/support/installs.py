"""What .ci/run is still installing while the tests run.

The folder PENDING_INSTALLS has a file for each program or environment variable, which is empty until its install ends
and then holds the exit status. A test waits for the one whose name starts the reason of its `skipif`.
"""

import os
import time
from pathlib import Path

import pytest

_PATIENCE_SECONDS = 1500


def promised():
    folder = os.environ.get("PENDING_INSTALLS")
    return {file.name: file for file in Path(folder).iterdir()} if folder else {}


def wait_for_those_of(item):
    names = {mark.kwargs.get("reason", "").partition(" ")[0] for mark in item.iter_markers("skipif")}
    for name, file in promised().items():
        if name in names:
            _wait(name, file)


def _wait(name, file):
    while not (status := file.read_text().strip()):
        if time.time() - file.stat().st_mtime > _PATIENCE_SECONDS:
            pytest.fail(f"The install of {name} has not ended in {_PATIENCE_SECONDS} seconds.", pytrace=False)
        time.sleep(0.2)
    if status != "0":
        pytest.fail(f"The install of {name} failed with status {status}. Its messages are above.", pytrace=False)
