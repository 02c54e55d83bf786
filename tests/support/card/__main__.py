"""The process beside a pretended card: `CARD MODE FILE`, where the file holds a call and then its result."""

import gc
import pickle
import sys
from pathlib import Path

from tests.support.card import CARDS, device, kernels

name, mode, path = sys.argv[1:]
gc.disable()
device.install(name, CARDS[name], computes=mode == "numbers")
kernels.install(CARDS[name], computes=mode == "numbers")
function, arguments, named = pickle.loads(Path(path).read_bytes())
gc.freeze()  # what the imports made, which the collector would walk again and again while graphs compile
gc.enable()
Path(path).write_bytes(pickle.dumps(function(*arguments, **named)))
