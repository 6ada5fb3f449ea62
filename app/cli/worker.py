"""`modelkiln worker`. The workers import this package, so it runs them and does not import them."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from typing import NoReturn

from app import settings
from app.settings import Settings


def run(options: Namespace) -> NoReturn:
    loaded = settings.load(Settings, data_dir=options.data_dir, concurrency=options.concurrency)
    arguments = command(loaded, options.pool, as_json=options.json)
    os.execve(arguments[0], arguments, environment())


def command(loaded: Settings, pool: str, *, as_json: bool) -> list[str]:
    # -P keeps the current directory, which may have an `app` of its own, off the import path.
    return [
        *(sys.executable, "-P", "-m", "workers"),
        *("--data-dir", str(loaded.data_dir)),
        *("--concurrency", str(loaded.concurrency)),
        *("--pool", pool),
        *(["--json"] if as_json else []),
    ]


def environment() -> dict[str, str]:
    """A worker has no use for the admin key."""
    return {name: value for name, value in os.environ.items() if name != "MODELKILN_ADMIN_KEY"}
