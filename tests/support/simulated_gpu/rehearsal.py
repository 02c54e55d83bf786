"""Runs a module on a simulated GPU, with only the packages of a bare GPU machine: `GPU MODULE ARGUMENT...`."""

import pickle
import runpy
import sys
import sysconfig
import tempfile
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PRESENT = ("torch", "triton", "transformers", "pyarrow", "psutil", "pytest-xdist", "omegaconf")
_INSTALLED = sysconfig.get_path("purelib")


def with_dependencies(names):
    found, pending = set(), [(name, "") for name in names]
    while pending:
        name, extra = pending.pop()
        if (key := (canonicalize_name(name), extra)) not in found:
            found.add(key)
            for needed in map(Requirement, metadata.requires(name) or ()):
                if not needed.marker or needed.marker.evaluate({"extra": extra}):
                    pending += [(needed.name, own) for own in ("", *needed.extras)]
    return {name for name, _ in found}


def hide_the_others():
    """Hides the other installed packages from imports and from `importlib.metadata`. PYTHONPATH still counts."""
    present = with_dependencies(PRESENT)
    owners = metadata.packages_distributions()
    hidden = {module for module, names in owners.items() if present.isdisjoint(map(canonicalize_name, names))}

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            if name in hidden:
                path = [folder for folder in sys.path if folder != _INSTALLED]
            return super().find_spec(name, path, target)

        @staticmethod
        def find_distributions(*arguments, **named):
            for package in PathFinder.find_distributions(*arguments, **named):
                if str(package.locate_file("")) != _INSTALLED or canonicalize_name(package.name) in present:
                    yield package

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def run_as_main(arguments):
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    hide_the_others()
    from tests.support import simulated_gpu

    _, gpu, *arguments = sys.argv
    if not simulated_gpu.is_possible() or gpu not in simulated_gpu.GPUS:
        sys.exit(f"Cannot simulate {gpu}: {simulated_gpu.NEEDS}, and knows {', '.join(simulated_gpu.GPUS)}.")
    with tempfile.NamedTemporaryFile() as call:
        Path(call.name).write_bytes(pickle.dumps((run_as_main, (arguments,), {})))
        sys.argv[1:] = [gpu, "numbers", call.name]
        runpy.run_module(simulated_gpu.__name__)
