"""Turns running out of disk space or memory during a run into a message with a remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from torchtune_neuron.engine.runtime import Runtime
from torchtune_neuron.planning.advice import changes_that_fit
from torchtune_neuron.utils.errors import TuneError

# The CPU allocator, XLA and Neuron raise a plain RuntimeError, so only its text identifies the cause.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED", "NRT_RESOURCE")


@contextmanager
def explaining_shortages(runtime: Runtime, output_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TuneError(f"Cannot write to {output_dir}: {error.strerror}. Its checkpoints are intact.") from None
    except (RuntimeError, MemoryError) as error:
        has_memory_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (has_memory_type or any(text in str(error) for text in _OUT_OF_MEMORY)):
            raise
        budget = round(0.8 * runtime.plan.memory.peak)
        advice = changes_that_fit(runtime.plan.memory_inputs, runtime.config, runtime.backend, budget)
        raise TuneError(f"The device ran out of memory. {advice}") from None
