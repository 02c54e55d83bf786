"""torch's threads stop spinning while other programs need the cores, and only then."""

import os
import subprocess
import sys
from itertools import accumulate, islice

import pytest

from tests.support.running import environment
from torchtune_neuron.utils import spinning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs libgomp")
# Counts how often a thread goes to sleep between operators that follow each other closely.
SLEEPS = """
import os, resource, time, torch
from torchtune_neuron.utils import spinning

def sleeps():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(100):
        values.add_(1)
        sum(range(5000))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before, len(os.listdir("/proc/self/task")))

def shortages():
    yield True
    busy.set(), measured.wait()
    yield False

values, busy, measured = torch.ones(1 << 17), spinning.threading.Event(), spinning.threading.Event()
sleeps()
(watcher := spinning.threading.Thread(target=spinning.follow, args=(shortages(),))).start()
busy.wait(), sleeps(), measured.set(), watcher.join(), time.sleep(1), sleeps()
"""


@pytest.mark.skipif(os.cpu_count() < 2, reason="on one core, two threads never spin")
def test_threads_sleep_between_operators_only_during_a_shortage():
    # Without our sleeping team, this spin count keeps a thread awake for seconds.
    variables = environment(OMP_NUM_THREADS="2", GOMP_SPINCOUNT="100M")
    lines = subprocess.check_output([sys.executable, "-c", SLEEPS], env=variables, text=True).splitlines()
    before, during, after = (tuple(map(int, line.split())) for line in lines)
    assert during[0] > 50 > max(before[0], after[0])
    assert after[1] == before[1]


@pytest.mark.parametrize(
    ("threads", "ours", "others", "is_short"),
    [(4, 4, 0, False), (4, 3.8, 0.2, False), (4, 3, 1, True), (2, 2, 2, False), (4, 0, 4, False)],
    ids=["quiet", "a little", "a browser", "cores to spare", "we are idle"],
)
def test_what_counts_as_a_shortage_on_four_cores(monkeypatch, threads, ours, others, is_short):
    clocks = ((wall, wall * ours, wall * (ours + others)) for wall in accumulate([0.5] * 3))
    monkeypatch.setattr(spinning, "_clocks", lambda cores: next(clocks))
    monkeypatch.setattr(spinning, "_SECONDS_BETWEEN_CHECKS", 0)
    monkeypatch.setattr(spinning.os, "sched_getaffinity", lambda process: {0, 1, 2, 3})
    assert list(islice(spinning._shortages(threads), 2)) == [is_short] * 2
