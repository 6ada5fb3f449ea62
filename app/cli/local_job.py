"""What the commands that run a job on this machine share: how they end, and how they print."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from app.cli.errors import WrongCall
from modelkiln import DiskFull, InTheWay


@contextmanager
def local_job() -> Iterator[None]:
    """SIGTERM cleans up as Ctrl-C does. A full disk or a file in the way is one line."""
    previous = signal.signal(signal.SIGTERM, _stop)
    try:
        yield
    except (DiskFull, InTheWay) as error:
        raise WrongCall(error) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def show(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        with suppress(OSError):  # or Python would try again at its exit, and complain
            sys.stdout.close()
        raise WrongCall(f"cannot write to standard output: {error.strerror}") from None


def _stop(number: int, _frame: object) -> NoReturn:
    raise SystemExit(128 + number)
