"""Report versions, devices and settings, and check this machine's device by training a tiny model on it."""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from torchtune_neuron.cli.arguments import number
from torchtune_neuron.utils.console import show
from torchtune_neuron.utils.errors import TuneError, UserError, printable
from torchtune_neuron.utils.files import cache_dir, write_text
from torchtune_neuron.utils.redaction import hide
from torchtune_neuron.utils.version import __version__

_PACKAGES = (
    "torchtune-neuron",
    "torch",
    "torch-neuronx",
    "neuronx-cc",
    "torch-xla",
    "nki",
    "habana-torch-plugin",
    "ray",
    "tokenizers",
    "datasets",
)
_SETTINGS = (
    "NEURON_",
    "TORCH_NEURONX_",
    "XLA_",
    "PJRT_",
    "FI_",
    "NCCL_",
    "CUDA_VISIBLE",
    "OMP_",
    "PYTORCH_",
    "TORCHTUNE_",
    "PT_HPU_",
    "HABANA_",
    "HIP_",
    "ZE_",
)
_SECRETS = ("TOKEN", "KEY", "SECRET", "PASSWORD", "CREDENTIAL")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="the device to check (default: the best one available)")
    parser.add_argument("--processes", type=number(int, 1), help="how many to start (default: one per device)")
    parser.add_argument("--output", type=Path, help="the report's file (default: doctor.md in the cache folder)")


def run(arguments: argparse.Namespace) -> None:
    file, lines = arguments.output or cache_dir() / "doctor.md", []
    has_failed = False
    for line, is_ok in _report(arguments):
        show(hide(line))
        lines.append(printable(hide(line)))
        has_failed |= not is_ok
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, "\n".join(["### `tune doctor`", "", "```text", *lines, "```", ""]))
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from None
    show(f"This report is in {file}, ready to paste into a bug report.")
    if has_failed:
        raise TuneError("Some checks failed. Please report them.")


def _report(arguments: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    """Yields each line of the report, with False if the line is a failed check."""
    from torchtune_neuron.backends import BACKENDS, backend_for, likeliest_backend
    from torchtune_neuron.evaluation.self_check import compare_with_cpu

    installed = {
        (package.name or "").lower().replace("_", "-"): package.version for package in metadata.distributions()
    }
    installed["torchtune-neuron"] = __version__  # the running checkout may differ from the installed package
    yield f"Python {platform.python_version()} on {platform.platform()}", True
    yield "Packages: " + ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed), True
    yield "Devices: " + ", ".join(f"{name} {kind().local_devices()}" for name, kind in BACKENDS.items()), True
    backend = likeliest_backend() if arguments.device == "auto" else backend_for(arguments.device)
    backend.require()
    processes = arguments.processes or backend.default_processes()
    backend.configure_environment(processes)
    for name, value in sorted(os.environ.items()):
        if name.startswith(_SETTINGS):
            yield f"  {name}={'(hidden)' if '@' in value or any(word in name for word in _SECRETS) else value}", True
    spread = f" in {processes} processes" if processes > 1 else ""
    yield f"Training a tiny model on {backend.name}{spread}, and on the CPU:", True
    for finding, is_ok in compare_with_cpu(backend, processes):
        yield f"{'  ok    ' if is_ok else '  FAILED'} {finding}", is_ok
