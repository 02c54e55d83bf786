"""Runs a user's code away from the main thread, such that code which never returns cannot block the process's exit.

`ThreadPoolExecutor` cannot do that, because Python joins its threads at exit.
"""

import asyncio
import ctypes
import inspect
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, NamedTuple

_LOOP_PATIENCE = 2.0  # seconds in which an event loop that is not blocked gets round to a new task
_starting_loop = Lock()


class _Abandoned(BaseException):
    """Raised inside code that ran out of time. `except Exception` does not catch it."""


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None
    seconds: float


class Task:
    """One call of a function, which may be async."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.outcome = Future[Outcome]()
        self.started = time.monotonic()
        self.on_loop: Future[None] | None = None  # set once the call has moved to the event loop
        self._function = function

    def run(self, catches: type[BaseException]) -> None:
        try:
            value = self._function()
        except (catches, SystemExit) as error:
            return self._finish(None, error)
        if inspect.isawaitable(value):
            self.on_loop = asyncio.run_coroutine_threadsafe(self._await(value), _event_loop()[0])
        else:
            self._finish(value, None)

    def result(self) -> Any:
        """Waits for the call, and returns its value or raises its error."""
        value, error, _ = self.outcome.result()
        if error:
            raise error
        return value

    async def _await(self, awaitable: Awaitable[Any]) -> None:
        try:
            self._finish(await awaitable, None)
        except BaseException as error:  # even SystemExit, which would end the loop
            self._finish(None, error)

    def _finish(self, value: Any, error: BaseException | None) -> None:
        self.outcome.set_result(Outcome(value, error, time.monotonic() - self.started))


class Worker:
    """Runs tasks in order, all in one thread, since objects such as SQLite's connections are tied to their thread."""

    def __init__(self, has_thread: bool = True) -> None:
        """Without a thread of its own, it runs each task at once, in the caller's."""
        self._has_thread = has_thread
        self._thread: Thread | None = None

    def submit(self, function: Callable[[], Any]) -> Task:
        task = Task(function)
        if not self._has_thread:
            task.run(catches=Exception)  # so that Ctrl-C gets through
            return task
        if not self._thread:
            self._tasks = SimpleQueue[Task | None]()
            self._thread = _started(_serve, self._tasks)
            self._end_thread = weakref.finalize(self, self._tasks.put, None)
        self._tasks.put(task)
        return task

    def abandon(self, task: Task) -> None:
        """Gives up on a running task, and stops it as far as Python can. Later tasks do not wait for it."""
        if task.on_loop:
            task.on_loop.cancel()
            _replace_blocked_loop()
        elif self._thread:
            _interrupt(self._thread)  # first, while the thread is sure to be alive and its id is its own
            self._end_thread()
            self._thread = None


def call(function: Callable[[], Any]) -> Any:
    """Calls a function in this thread. If it is async, waits for it on the shared event loop."""
    return Worker(has_thread=False).submit(function).result()


def _serve(tasks: SimpleQueue[Task | None]) -> None:
    with suppress(_Abandoned):
        while task := tasks.get():
            task.run(catches=BaseException)


def _started(function: Callable[..., Any], *arguments: Any) -> Thread:
    thread = Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _interrupt(thread: Thread) -> None:
    """Raises in a thread when it next runs Python code. An endless loop would otherwise slow decoding for good."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned))


class _DaemonExecutor(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. asyncio accepts only this base class."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        future = Future[Any]()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*arguments, **named))
            except BaseException as error:
                future.set_exception(error)

        _started(run)
        return future


def _event_loop() -> tuple[asyncio.AbstractEventLoop, Thread]:
    """Returns the one loop for async tools and rewards, since a client that they share may be bound to it."""
    with _starting_loop:
        return _started_loop()


@cache
def _started_loop() -> tuple[asyncio.AbstractEventLoop, Thread]:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())

    def run() -> None:
        with suppress(_Abandoned):
            loop.run_forever()

    return loop, _started(run)


def _replace_blocked_loop() -> None:
    """An async function that never awaits would hold up every later one."""
    loop, thread = _event_loop()
    loop.call_soon_threadsafe((reached := Future[None]()).set_result, None)
    if not wait([reached], _LOOP_PATIENCE).done:
        _started_loop.cache_clear()
        _interrupt(thread)
