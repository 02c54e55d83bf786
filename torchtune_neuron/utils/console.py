"""What the user sees: the log on standard error, and results on standard output."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm

from torchtune_neuron.utils.child import report_to_parent
from torchtune_neuron.utils.errors import TuneError, printable
from torchtune_neuron.utils.redaction import hide

log = logging.getLogger("torchtune_neuron")
_FIRST_LINE_SECONDS, _MOST_SECONDS_SILENT = 20.0, 600.0


def _make_safe(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(hide(record.getMessage())), ()
    return True


log.addFilter(_make_safe)


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _is_rank_zero():
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show(*lines: object, end: str = "\n") -> None:
    """Prints lines of a result on standard output, with control characters escaped."""
    print(*(printable(str(line)) for line in lines), sep="\n", end=end, flush=True)


def progress(iterable: Any = None, **options: Any) -> tqdm:
    """Returns a progress bar that only rank 0 draws. If the output is a file, it writes a few plain lines instead."""
    options["disable"] = not _is_rank_zero() or log.level > logging.INFO
    if options.get("desc"):
        options["desc"] = printable(hide(options["desc"]), one_line=True)
    if in_notebook() and find_spec("ipywidgets"):
        from tqdm.notebook import tqdm as widget

        return widget(iterable, mininterval=0.2, smoothing=0.1, **options)
    if in_notebook() or sys.stderr.isatty():
        return tqdm(iterable, mininterval=0.2, smoothing=0.1, dynamic_ncols=not in_notebook(), **options)
    return _ProgressLines(iterable, file=io.StringIO(), mininterval=1, smoothing=0.1, **options)


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


class _ProgressLines(tqdm):
    """Logs progress as lines, at intervals that grow with the time taken, so that a long job's log stays short."""

    _due, _logged = _FIRST_LINE_SECONDS, 0

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        status = self.format_dict
        is_last = self.leave and self.n == self.total
        if msg is None and self.n != self._logged and (status["elapsed"] >= self._due or is_last):
            self._due = status["elapsed"] + min(max(_FIRST_LINE_SECONDS, status["elapsed"] / 4), _MOST_SECONDS_SILENT)
            self._logged = self.n
            count = "{n:,} of {total:,}{unit}" if self.total else "{n:,}{unit}"
            left = ", {remaining} left" if self.total and not is_last else ""
            log.info(
                self.format_meter(**status | {"bar_format": "{desc}: " + count + " in {elapsed}" + left + "{postfix}"})
            )
        return False


@contextmanager
def showing_log() -> Iterator[None]:
    """Prints the log within this context, and then restores the logger."""
    handler, level, propagates = _AboveProgressBar(), log.level, log.propagate
    if not any(isinstance(existing, _AboveProgressBar) for existing in log.handlers):
        log.addHandler(handler)
    log.setLevel(level or logging.INFO)  # keep a level that the calling program has set
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates


@contextmanager
def quiet(*, when: bool = True) -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR if when else level)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def command_line() -> Iterator[None]:
    """Shows the log, and turns expected failures into a message and an exit status."""
    try:
        with showing_log():
            yield
    except TuneError as error:
        print(f"error: {error}", file=sys.stderr)
        report_to_parent(str(error))
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        sys.excepthook = partial(_print_safely, sys.excepthook)
        raise


def _print_safely(hook: Callable[..., Any], *exception: Any) -> None:
    """Prints a traceback with secrets hidden and control characters escaped, since it may quote a config or data."""
    with redirect_stderr(io.StringIO()) as text:
        hook(*exception)
    print(printable(hide(text.getvalue())), end="", file=sys.stderr)
