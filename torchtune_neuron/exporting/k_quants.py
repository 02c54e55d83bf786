"""llama.cpp's K types, which only its own program writes. Each is a mix of types, chosen by layer."""

import shutil
import subprocess
from pathlib import Path

from torchtune_neuron.utils.errors import TuneError, UserError

K_TYPES = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
_PROGRAM = "llama-quantize"


def require_program(quantize: str) -> None:
    if not shutil.which(_PROGRAM):
        raise UserError(
            f"{quantize} needs llama.cpp's program {_PROGRAM} on your PATH. Install it with `brew install llama.cpp` "
            "or `conda install -c conda-forge llama.cpp`. Or use q4_0 or q5_0, which need no other program."
        )


def requantize(source: Path, target: Path, quantize: str) -> None:
    command = [_PROGRAM, str(source.absolute()), str(target.absolute()), quantize.upper()]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        reason = " ".join(done.stdout.strip().splitlines()[-3:])
        raise TuneError(f"{_PROGRAM} failed with status {done.returncode}. It may be too old for this model. {reason}")
