"""The process of one check: `worker JOB`, where the job is JSON. A check fails by raising."""

import json
import logging
import re
import sys
import tempfile
from importlib import import_module, metadata
from pathlib import Path

import torch

from scripts.gpu_checks.visit import Skipped, Visit

_AGREED = re.compile(r"The tuned kernels agree .* \(([\d.]+) s\)")


class _Watcher(logging.Handler):
    """Notes what the package says about its kernels. A run that falls back still finishes, but fails its check."""

    def __init__(self, visit: Visit) -> None:
        super().__init__()
        self._visit, self.complaints = visit, list[str]()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if agreed := _AGREED.match(message):
            self._visit.figures.setdefault("Kernel check, s", float(agreed[1]))
        elif record.levelno >= logging.WARNING and re.search("kernel|compil|graph", message):
            self.complaints.append(message)


def _machine(is_simulated: bool) -> str:
    installed = {(package.name or "").lower(): package.version for package in metadata.distributions()}
    versions = (
        f"{name} {installed[name]}" for name in ("torch", "triton", "transformers", "peft") if name in installed
    )
    name = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{name}{' (simulated, so its times mean nothing)' if is_simulated else ''}; {', '.join(versions)}"


def main() -> None:
    job = json.loads(sys.argv[1])
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To rehearse without one, pass --simulate h100.")
    from torchtune_neuron.backends import CUDA
    from torchtune_neuron.utils.console import log, showing_log

    CUDA().configure_environment(1)  # before CUDA starts, and for transformers too
    scratch, module, function = Path(job["scratch"]), *job["function"].split(".")
    visit = Visit(Path(tempfile.mkdtemp(dir=scratch)), scratch, job["is_small"])
    result = {"machine": _machine(visit.is_small), "figures": visit.figures}
    try:
        with showing_log():
            log.addHandler(watcher := _Watcher(visit))
            result["text"] = getattr(import_module(f"{__package__}.{module}"), function)(visit, *job["arguments"]) or ""
    except Skipped as reason:
        result |= {"status": "skipped", "text": str(reason)}
    finally:
        Path(job["result"]).write_text(json.dumps(result))
    if watcher.complaints:
        sys.exit("\n".join(watcher.complaints))


if __name__ == "__main__":
    main()
