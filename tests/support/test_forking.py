"""Tests rely on a fork behaving as a new process does. This file is also the program that is forked."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time

if __name__ == "__main__":
    is_forked = "torch" in sys.modules
    if is_forked:
        drawn = [random.random(), sys.modules["torch"].rand(2).tolist()]
    seen = {"is_forked": is_forked, "folder": os.getcwd(), "temporary": tempfile.gettempdir(), "pid": os.getpid()}
    seen |= {"variables": dict(os.environ), "hash": hash("text"), "drawn": drawn if is_forked else None}
    signal.signal(signal.SIGTERM, lambda *arguments: sys.exit(7))
    print(json.dumps(seen), flush=True)
    if sys.argv[1:] == ["wait"]:
        time.sleep(300)
    if sys.argv[1:] == ["die"]:
        os.kill(os.getpid(), signal.SIGKILL)
    sys.exit(0)

import psutil
import pytest

from tests.support import forking


def start(*arguments, cwd=None, **variables):
    if forking.python() == sys.executable:
        pytest.skip("nothing is forked here")
    words = [forking.python(), "-m", "tests.support.test_forking", *arguments]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, cwd=cwd, env=forking.ENVIRONMENT | variables)
    with process.stdout:
        return process, json.loads(process.stdout.readline())


def seen_by(**options):
    process, seen = start(**options)
    assert process.wait() == 0
    return seen


def test_a_fork_has_the_callers_folder_and_variables_and_its_own_random_numbers(tmp_path):
    first, second = seen_by(cwd=tmp_path, TMPDIR=str(tmp_path), ONLY_FIRST="1"), seen_by()
    assert first["is_forked"]
    assert first["folder"] == first["temporary"] == str(tmp_path)
    assert first["variables"].keys() - second["variables"].keys() >= {"ONLY_FIRST"}
    assert all(one != other for one, other in zip(first["drawn"], second["drawn"], strict=True))


@pytest.mark.skipif("PYTHONHASHSEED" in os.environ, reason="PYTHONHASHSEED is set")
def test_neighbouring_ranks_order_their_sets_differently():
    ranks = [seen_by(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2") for rank in "01"]
    assert all(rank["is_forked"] for rank in ranks)
    assert ranks[0]["hash"] != ranks[1]["hash"]


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "TORCHDYNAMO_VERBOSE"])
def test_a_variable_that_is_read_at_import_gets_a_new_process(variable):
    assert not seen_by(**{variable: "2"})["is_forked"]


def test_signals_and_exit_statuses_are_passed_on():
    process, _ = start("wait")
    process.terminate()
    assert process.wait() == 7
    assert start("die")[0].wait() == -signal.SIGKILL


def test_a_fork_ends_when_its_client_is_killed():
    process, seen = start("wait")
    fork = psutil.Process(seen["pid"])
    process.kill()
    process.wait()
    assert not psutil.wait_procs([fork], timeout=60)[1]
