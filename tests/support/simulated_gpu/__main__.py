"""The process that has the simulated GPU: `GPU MODE FILE`. The file contains a call, and afterwards its result."""

import gc
import pickle
import sys
from pathlib import Path

from tests.support.simulated_gpu import GPUS, device, graphs, kernels

name, mode, path = sys.argv[1:]
gc.disable()
device.install(name, GPUS[name], computes=mode == "numbers")
kernels.install(GPUS[name], computes=mode == "numbers")
graphs.install(computes=mode == "numbers")
function, arguments, named = pickle.loads(Path(path).read_bytes())
gc.freeze()  # or the collector would keep scanning the imports' objects while graphs compile
gc.enable()
Path(path).write_bytes(pickle.dumps(function(*arguments, **named)))
