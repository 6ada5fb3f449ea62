"""Connections to a SQLite file that only its owner can read, and that gives back unused space."""

from __future__ import annotations

import logging
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event

log = logging.getLogger(__name__)

_BUSY_SECONDS = 60
_PRAGMAS = ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "journal_size_limit=4194304")
_INCREMENTAL = 2
_PAGES_A_STEP, _STEPS = 32, 64


def open_engine(url: URL) -> Engine:
    engine = create_engine(
        url, connect_args={"timeout": _BUSY_SECONDS}, max_overflow=-1, hide_parameters=True
    )

    @event.listens_for(engine, "do_connect")
    def keep_private(*_: object) -> None:
        """SQLite gives its other files the mode of this one."""
        with suppress(OSError):  # never opened if it is there: closing it would drop our locks
            Path(str(url.database)).touch(0o600, exist_ok=False)
        for ending in ("", "-wal", "-shm"):
            with suppress(OSError):
                Path(f"{url.database}{ending}").chmod(0o600)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        connection.isolation_level = None  # the driver's own BEGIN comes too late
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        """A writer takes the lock at once, since SQLite cannot wait for it after a read."""
        options = connection.get_execution_options()
        if options.get("writes"):
            # To overwrite deleted rows takes as much space in the log as they had.
            erases = "FAST" if options.get("lacks_space") else "ON"
            connection.exec_driver_sql(f"PRAGMA secure_delete={erases}").close()
        connection.exec_driver_sql("BEGIN IMMEDIATE" if options.get("writes") else "BEGIN")

    return engine


def rewrite_once(engine: Engine) -> None:
    """Lets the file shrink, and leaves no trace of secrets from before they were encrypted."""
    with closing(engine.raw_connection()) as connection:
        raw: Any = connection.driver_connection
        if raw.execute("PRAGMA auto_vacuum").fetchall() != [(_INCREMENTAL,)]:
            try:
                raw.executescript(
                    f"PRAGMA auto_vacuum={_INCREMENTAL}; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"
                )
            except sqlite3.OperationalError as error:
                log.warning("The database's file is rewritten at a later start: %s", error)


def checkpoint(engine: Engine) -> None:
    """Moves the log into the file while there is space. Until then the file cannot shrink."""
    with suppress(sqlite3.OperationalError), closing(engine.raw_connection()) as connection:
        raw: Any = connection.driver_connection
        raw.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


def shrink(engine: Engine) -> None:
    """Gives some free pages back to the disk, and has the log start over in place of growing."""
    with suppress(sqlite3.OperationalError), closing(engine.raw_connection()) as connection:
        raw: Any = connection.driver_connection
        for _ in range(_STEPS):
            is_busy, written, moved = raw.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()[0]
            if (
                is_busy
                or moved < written
                or raw.execute("PRAGMA freelist_count").fetchall() == [(0,)]
            ):
                return
            raw.executescript(f"PRAGMA incremental_vacuum({_PAGES_A_STEP})")
