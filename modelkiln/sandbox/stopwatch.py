"""A clock that stands still while a process, or the fork that it waits for, waits for the GPU."""

from __future__ import annotations

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class _Stopwatch:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        # One number, so that no fork is seen or killed half-way through a change. While the clock
        # runs, it is the seconds left out so far. While it stands, it is minus the time shown.
        self._state = memoryview(mmap.mmap(-1, 8)).cast("d")

    @property
    def stands(self) -> bool:
        return self._state[0] < 0

    def now(self) -> float:
        state, real = self._state[0], time.monotonic()
        return max(-state if state < 0 else real - state, real - self._grace)

    def stop(self) -> None:
        self._state[0] = -self.now()

    def resume(self) -> None:
        shown = self.now()
        self._state[0] = time.monotonic() - shown


_IN_USE: ContextVar[_Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def allowing(grace: float) -> Iterator[None]:
    """Lets this process and its forks stop the clock, for `grace` seconds in all."""
    token = _IN_USE.set(_Stopwatch(grace))
    try:
        yield
    finally:
        _IN_USE.reset(token)


def now() -> float:
    return watch.now() if (watch := _IN_USE.get()) else time.monotonic()


@contextmanager
def stopped() -> Iterator[None]:
    """Does nothing outside `allowing`."""
    if (watch := _IN_USE.get()) is None or watch.stands:
        yield
        return
    watch.stop()
    try:
        yield
    finally:
        watch.resume()


def resume() -> bool:
    """Starts the clock again after a fork has ended. Tells whether that had left it stopped."""
    if (watch := _IN_USE.get()) is None or not watch.stands:
        return False
    watch.resume()
    return True
