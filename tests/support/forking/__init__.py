"""A stand-in for the Python executable, which forks from a process that has imported torch. That saves seconds a start.

`python()` is a script that runs client.py. The client hands its arguments, environment, folder and streams to
server.py, passes signals on, and ends as the fork ends. Where a fork would differ from a new process, the client
becomes the real Python. Nothing of this checkout is imported before the fork.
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
    """With FRESH_PROCESSES=1, and where forking after `import torch` is unsafe, this is the real Python."""
    if sys.platform != "linux" or torch.accelerator.is_available() or os.environ.get("FRESH_PROCESSES"):
        return _PYTHON
    folder = Path(tempfile.mkdtemp(prefix="forks-", dir="/tmp"))  # a socket's path must be short
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([_PYTHON, "-IS", str(_HERE / "client.py"), str(folder)])} "$@"\n')
    script.chmod(0o700)
    # Forks share the seed of `hash`. Odd ranks have their own server, so that code which relies on a set's order fails.
    for parity in "01":
        atexit.register(_stop, _serve(folder / parity, script, imports))
    return str(script)


def _serve(address, script, imports):
    """The server imports at its first request, and ends when its standard input closes."""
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
    server.stdin.close()  # at which its forks are killed too
    server.kill()
    server.wait()
