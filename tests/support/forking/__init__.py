"""A replacement for the Python executable that forks from a process with torch imported, to start seconds faster.

`python()` is a script that runs client.py. The client hands its arguments, environment, folder and streams to
server.py, forwards signals, and exits as the fork does. If a fork would differ from a new process, the client
executes the real Python instead. Nothing from this checkout is imported before the fork.
"""

import atexit
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

_HERE, _PYTHON = Path(__file__).parent, sys.executable
VARIABLES = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(_HERE.parents[2])}
ENVIRONMENT = os.environ | VARIABLES  # before any test changes it
_FOR_TRAINING = ("torch", "torch._dynamo", "torch.distributed.run", "torch.distributed.fsdp", "matplotlib.figure")


@cache
def python(imports=_FOR_TRAINING):
    """Returns the executable. It is the real Python with FRESH_PROCESSES=1, or if forking after torch is unsafe."""
    if sys.platform != "linux" or torch.accelerator.is_available() or os.environ.get("FRESH_PROCESSES"):
        return _PYTHON
    folder = Path(tempfile.mkdtemp(prefix="forks-", dir="/tmp"))  # a socket's path must be short
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([_PYTHON, "-IS", str(_HERE / "client.py"), str(folder)])} "$@"\n')
    script.chmod(0o700)
    # Forks share the seed of `hash`. Odd ranks get their own server, so that code which relies on set order fails.
    for parity in "01":
        atexit.register(_stop, _serve(folder / parity, script, imports))
    return str(script)


def _serve(address, script, imports):
    """Starts a server, which imports at its first request, and exits when its standard input closes."""
    with socket.socket(socket.AF_UNIX) as listener, open(address.with_suffix(".log"), "ab") as log:
        listener.bind(str(address))
        listener.listen(128)
        return subprocess.Popen(
            [_PYTHON, "-P", _HERE / "server.py", str(listener.fileno()), script, *imports],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            cwd=address.parent,
            env=ENVIRONMENT,
            start_new_session=True,
        )


def _stop(server):
    server.stdin.close()  # this also kills its forks
    server.kill()
    server.wait()
