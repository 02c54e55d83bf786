"""Copies the distributed recipe with a test's code in front, to inject a fault."""

from tests.support.running import DISTRIBUTED, ROOT

PRELUDE = """
import os, signal, time
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint import writing
from torchtune_neuron.training import Step
IS_LAST = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1

def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (action(*arguments), original(*arguments))[1])
"""


def recipe_with(folder, code):
    (folder / "faulty.py").write_text(PRELUDE + code + "\n" + (ROOT / f"recipes/{DISTRIBUTED}.py").read_text())
    return folder / "faulty.py"
