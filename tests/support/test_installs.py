"""Tests that run while .ci/run is still installing."""

import subprocess
from types import SimpleNamespace

import pytest

from tests.support import installs
from tests.support.programs import needs
from tests.support.running import ROOT

SCRIPT = """
set -euo pipefail
source scripts/environment.sh
succeeds() { read -r _ < "$1"; }
fails() { false; true; }
in_background 'one two' succeeds "$1"
in_background broken fails
echo started
wait
"""


def test_a_test_waits_for_its_own_install_and_fails_if_that_does(tmp_path, monkeypatch):
    def set_up(program):
        mark = needs(program).mark
        installs.wait_for_those_of(SimpleNamespace(iter_markers=lambda name: [mark]))
        return "skipped" if mark.args[0] else "runs"

    (pending := tmp_path / "pending").mkdir()
    monkeypatch.setenv("PENDING_INSTALLS", str(pending))
    subprocess.run(["mkfifo", gate := tmp_path / "gate"], check=True)
    with subprocess.Popen(["bash", "-c", SCRIPT, "-", gate], cwd=ROOT, stdout=subprocess.PIPE) as script:
        try:
            assert script.stdout.readline() == b"started\n"
            assert set_up("never-promised") == "skipped"
            with pytest.raises(pytest.fail.Exception, match="install of broken failed with status 1"):
                set_up("broken")
            assert not (pending / "two").read_text()
        finally:
            gate.write_text("\n")
        assert set_up("two") == "runs"
        assert (pending / "two").read_text() == "0\n"
