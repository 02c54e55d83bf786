"""Runs the same computation with the tuned and the plain kernels, and falls back if the tuned ones are at fault.

Rounding error depends on the model, so there is no fixed tolerance. The plain kernels also run in fp32, and the tuned
ones may be only a few times as far from that result as the plain ones are in the same dtype.
"""

import gc
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.backends import Backend
from torchtune_neuron.backends.plain import use_plain_kernels, with_plain_kernels
from torchtune_neuron.utils.compiling import PLAIN_KERNELS
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import TuneError
from torchtune_neuron.utils.host_group import HostGroup

_LEAST_ERROR = 3e-4  # what the plain kernels' relative error is taken to be in fp32, where they are the reference
_MARGIN = 3
_FEW, _MARGIN_FOR_FEW = 256, 12  # the errors in a few numbers do not average out
_PROJECTIONS, _PROJECTED_AT_ONCE = 8, 1 << 22
_LONGEST_MESSAGE = 300


class Trial(NamedTuple):
    """A computation in `dtype`. `run(backend, in_fp32)` returns its results by name, on the host."""

    run: Callable[[Backend, bool], dict[str, Tensor]]
    dtype: torch.dtype


class _Verdict(NamedTuple):
    fault: str | None = None  # what the tuned kernels did wrong
    obstacle: str | None = None  # why they could not be compared
    is_device_lost: bool = False


def is_worth_checking(backend: Backend, *, is_compiled: bool) -> bool:
    return backend.device.type != "cpu" and backend.has_tuned_kernels(is_compiled=is_compiled)


def fall_back_if_faulty(backend: Backend, trials: Iterable[Trial], group: HostGroup) -> None:
    """Runs the trials on each process's device. If any fails anywhere, every backend is switched to plain kernels."""
    log.info("Comparing the tuned kernels with the plain ones. On a first run, this includes compiling them.")
    start = time.perf_counter()
    verdicts = group.gather(_verdict(backend, trials))
    for rank, verdict in enumerate(verdicts):
        if verdict.fault:
            where = f"device={backend.name}" + (f" in process {rank}" if group.size > 1 else "")
            if any(each.is_device_lost for each in verdicts):
                raise TuneError(
                    f"The tuned kernels {verdict.fault} on {where}, and left the device unusable to this process. "
                    f"Set the environment variable {PLAIN_KERNELS}=1, and run the command again."
                )
            _warn(
                backend,
                f"The tuned kernels failed their check on {where}: they {verdict.fault}. "
                "Continuing with the plain kernels, which are slower and need more memory.",
            )
            use_plain_kernels(backend)
            return
    if obstacle := next((verdict.obstacle for verdict in verdicts if verdict.obstacle), None):
        _warn(
            backend,
            f"The tuned kernels are unchecked, because the comparison could not run ({obstacle}). "
            f"To use the plain ones, set the environment variable {PLAIN_KERNELS}=1.",
        )
    else:
        log.info(f"The tuned kernels agree with the plain ones ({time.perf_counter() - start:.1f} s).")


def condensed(tensor: Tensor) -> Tensor:
    """Returns a tensor on the host in fp32. Wide rows become a few random projections, which keep relative errors."""
    tensor = tensor.detach()
    if tensor.dim() != 2 or tensor.shape[1] <= _PROJECTIONS or len(tensor) < _FEW:
        return tensor.float().cpu()
    directions = torch.randn(tensor.shape[1], _PROJECTIONS, generator=torch.Generator().manual_seed(0))
    directions, rows = directions.to(tensor.device), max(1, _PROJECTED_AT_ONCE // tensor.shape[1])
    return torch.cat([part.float() @ directions for part in tensor.split(rows)]).cpu()


def _warn(backend: Backend, message: str) -> None:
    backend.kernel_warning = message
    log.warning(message)


def _verdict(backend: Backend, trials: Iterable[Trial]) -> _Verdict:
    verdicts = [_Verdict()]
    for trial in trials:
        verdicts.append(verdict := _verdict_on(backend, trial))
        if verdict.fault:
            break
    if not _still_works(backend):
        return _Verdict(verdicts[-1].fault or f"crashed ({verdicts[-1].obstacle})", is_device_lost=True)
    gc.collect()
    backend.forget_memory()
    return verdicts[-1] if verdicts[-1].fault else max(verdicts, key=lambda verdict: bool(verdict.obstacle))


def _verdict_on(backend: Backend, trial: Trial) -> _Verdict:
    def results(backend: Backend, in_fp32: bool) -> dict[str, Tensor]:
        gc.collect()  # a model has reference cycles, and two might not fit
        return trial.run(backend, in_fp32)

    try:
        exact, plain = (results(with_plain_kernels(backend), in_fp32) for in_fp32 in (True, False))
    except Exception as error:  # the real model may run where its probe does not
        return _Verdict(obstacle=_summary(error))
    try:
        tuned = results(backend, False)
    except torch.OutOfMemoryError as error:
        return _Verdict(obstacle=_summary(error))
    except Exception as error:  # compilers and drivers raise many kinds
        return _Verdict(fault=f"crashed ({_summary(error)})")
    return _disagreement(exact, plain, tuned, trial.dtype)


def _disagreement(
    exact: dict[str, Tensor], plain: dict[str, Tensor], tuned: dict[str, Tensor], dtype: torch.dtype
) -> _Verdict:
    for name, expected in exact.items():
        if not (expected.isfinite().all() and plain[name].isfinite().all()):
            return _Verdict(obstacle=f"the plain kernels overflowed in {name}")
        if name not in tuned:
            return _Verdict(fault=f"did not compute {name}")
        size = expected.norm().clamp(min=torch.finfo(torch.float32).tiny)
        plain_error, tuned_error = (((found[name] - expected).norm() / size).item() for found in (plain, tuned))
        margin = _MARGIN_FOR_FEW if expected.dim() and expected.numel() < _FEW else _MARGIN
        if not tuned_error <= margin * max(plain_error, torch.finfo(dtype).eps / 2, _LEAST_ERROR):
            return _Verdict(
                fault=f"got {name} wrong (a relative error of {tuned_error:.2g}, against the plain ones' "
                f"{plain_error:.2g})"
            )
    return _Verdict()


def _still_works(backend: Backend) -> bool:
    """After a kernel reads outside its memory, CUDA refuses all further work from the process."""
    try:
        torch.ones(1, device=backend.device).sum().item()
    except RuntimeError:
        return False
    return True


def _summary(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:_LONGEST_MESSAGE]}"
