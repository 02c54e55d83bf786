"""Draws a run's curves in a notebook as they grow."""

import io
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.step_log import numbers
from torchtune_neuron.training.curves import figure_of, panels_of

_SECONDS_BETWEEN = 5.0
_SHARE_OF_TIME = 0.02  # that drawing may take, since it holds the interpreter's lock


@contextmanager
def live_curves(run: RunFolder) -> Iterator[None]:
    """Keeps one picture in the current cell up to date. It reads metrics.jsonl, so other processes may be training."""
    from IPython.display import Image, display

    handle = display({"text/plain": ""}, raw=True, display_id=True)
    ended, file = threading.Event(), run.metrics.file

    def version() -> int | None:
        return file.stat().st_mtime_ns if file.is_file() else None

    shown = version()  # a folder may have an earlier run's metrics

    def redraw() -> None:
        nonlocal shown
        if handle and (current := version()) != shown and (lines := list(map(numbers, run.metrics.lines()))):
            figure_of(panels_of(lines)).savefig(picture := io.BytesIO(), dpi=80, format="png")
            handle.update(Image(picture.getvalue()))
            shown = current

    def watch() -> None:
        pause = _SECONDS_BETWEEN
        while not ended.wait(pause):
            start = time.thread_time()
            redraw()
            pause = max(_SECONDS_BETWEEN, (time.thread_time() - start) / _SHARE_OF_TIME)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
    redraw()
