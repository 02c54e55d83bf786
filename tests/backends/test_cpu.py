import subprocess
import sys

import pytest

from tests.support.running import environment

FIRST_COSINES = """
import os, torch
from torchtune_neuron.backends import CPU

wrong = 0
for _ in range(400):
    if not os.fork():
        CPU().start(with_process_group=False)
        torch.ones(300, 300) @ torch.ones(300, 300)
        angles = torch.arange(30_000) / 31
        os._exit(not angles.cos().equal(angles.cos()))
    wrong += bool(os.wait()[1])
print(wrong)
"""


@pytest.mark.long
def test_the_first_cosines_of_a_process_equal_its_later_ones():
    """Without the warm-up call in `CPU.start`, they differ in about one process in a hundred."""
    command, variables = [sys.executable, "-c", FIRST_COSINES], environment(OMP_NUM_THREADS="2")
    assert subprocess.run(command, capture_output=True, text=True, env=variables, check=True).stdout == "0\n"
