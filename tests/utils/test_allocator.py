"""Freed tensors are reused without page faults, also in a process that has threads, as a notebook does."""

import json
import platform
import subprocess
import sys

import pytest

from tests.support.running import environment

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
PROGRAM = """
import json, resource, threading, numpy, psutil
from torchtune_neuron.utils import allocator

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    arrays = [numpy.ones(size << 20, numpy.uint8) for size in (5, 20, 100, 200)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def mib():
    return psutil.Process().memory_info().rss >> 20

threading.Thread(target=threading.Event().wait, daemon=True).start()
seen = {"default": [faults(), faults()], "start": mib()}
allocator.keep_freed_memory(2 << 30)
seen |= {"reserved": mib(), "kept": [faults(), faults()], "used": mib()}
allocator.return_freed_memory()
print(json.dumps(seen | {"returned": mib(), "again": [faults(), faults()]}))
"""


def seen(before=""):
    return json.loads(subprocess.check_output([sys.executable, "-c", before + PROGRAM], env=environment()))


def test_freed_memory_is_reused_until_it_is_given_back():
    found = seen()
    assert found["default"][1] > 100
    assert max(found["kept"][1], found["again"][1]) < 20
    assert found["reserved"] < found["start"] + 20
    assert found["used"] > found["returned"] + 250


def test_nothing_is_reserved_under_a_limit_on_addresses():
    assert seen("import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 36, 1 << 36))")["kept"][1] > 100
