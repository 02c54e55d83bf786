"""`--quick`: the first case of each test, and no test that starts another Python, a compiler or a server."""

import re
import subprocess
from pathlib import Path

import pytest

_SLOW_PROGRAMS = re.compile(r"python[\d.]*|tune|g\+\+|clang\+\+|unshare|llama-server|ollama|weed")


def chosen(items):
    """Returns each test's first case. It skips tests in an xdist group, which share slow processes."""
    first = {}
    for item in items:
        if not any(item.get_closest_marker(name) for name in ("xdist_group", "hub", "slow")):
            first.setdefault(item.nodeid.partition("[")[0], item)
    return list(first.values())


def skip_tests_that_start_processes():
    start = subprocess.Popen.__init__

    def start_or_skip(process, args, *others, **named):
        args = args if isinstance(args, str | bytes | Path) else list(args)
        if isinstance(args, list) and _SLOW_PROGRAMS.fullmatch(name := Path(str(args[0])).name):
            pytest.skip(f"--quick does not start {name}")
        start(process, args, *others, **named)

    subprocess.Popen.__init__ = start_or_skip
