"""Records the kernels that a function launches as a CUDA graph, which launches them all in one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor


class GraphRecorder:
    """Its graphs share their temporary memory, so they must not run at the same time."""

    def __init__(self) -> None:
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Calls `function` once, and returns what replays it on whatever its tensors then hold."""
        graph = torch.cuda.CUDAGraph()
        with _on_recording_stream():
            # This call lets libraries set themselves up for the stream. It also finds any wait for the GPU, which
            # would end the recording with an error that torch does not always recover from.
            with _refusing_waits():
                function()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the allocator cannot free memory while it records
            pool: Any = self._graphs[0].pool() if self._graphs else None
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's own thread still calls CUDA
            try:
                result = function()
            finally:
                graph.capture_end()
        self._graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return result.clone()

        return replay


@cache  # cuBLAS keeps a workspace for every stream that it has run on
def _recording_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def _on_recording_stream() -> Iterator[None]:
    """The default stream cannot be recorded."""
    main, stream = torch.cuda.current_stream(), _recording_stream()
    stream.wait_stream(main)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        main.wait_stream(stream)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")  # the mode holds for all threads, so "error" could crash another one
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise RuntimeError("the model waits for the GPU within a step")
