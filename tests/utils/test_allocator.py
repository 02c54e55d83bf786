"""glibc's options are set only while the process has one thread."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.running import environment

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or any(Path("/dev").glob("nvidia*")), reason="needs glibc, and no accelerator"
)
# Prints how many threads exist at each call of `mallopt`.
WATCHED = """
import ctypes, os, threading
from unittest import mock
libc = mock.Mock()
libc.mallopt.side_effect = lambda *options: print("threads", len(os.listdir("/proc/self/task")))
real = ctypes.CDLL
ctypes.CDLL = type("CDLL", (real,), {"mallopt": libc.mallopt})
from torchtune_neuron.cli import main
"""


@pytest.mark.parametrize(
    ("before", "calls"), [("", 2), ("threading.Thread(target=threading.Event().wait, daemon=True).start()", 0)]
)
def test_a_run_calls_mallopt_before_any_thread_starts_or_not_at_all(model_of, chats, tmp_path, before, calls):
    job = ["run", "full_finetune_single_device", f"model={model_of()}", f"dataset={chats}", f"output_dir={tmp_path}"]
    variables = {name: value for name, value in environment().items() if not name.startswith("MALLOC_")}
    program = f"{WATCHED}\n{before}\nmain({[*job, 'max_steps=1', 'device=cpu']})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=variables, check=True)
    assert [line for line in done.stdout.splitlines() if line.startswith("threads")] == ["threads 1"] * calls
