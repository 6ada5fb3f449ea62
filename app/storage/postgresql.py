"""Connections to PostgreSQL that outlive its restarts, and wait for nobody without end.

Each connection sets its own timeouts, so a pooler in front of the server must be in session mode.
"""

from __future__ import annotations

import select
from typing import Any

import psycopg
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.exc import DisconnectionError

_KEPT_CONNECTIONS, _MORE_CONNECTIONS = 4, 12
_ANSWER_SECONDS = 5
# A server that has vanished must be noticed in seconds, and not by TCP's own quarter of an hour.
_IMPATIENCE = {
    "connect_timeout": str(_ANSWER_SECONDS),
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
    "application_name": "modelkiln",
}


def open_engine(url: URL, lease_seconds: float) -> Engine:
    engine = create_engine(
        url.set(query={**_IMPATIENCE, **url.query}),
        isolation_level="READ COMMITTED",
        pool_size=_KEPT_CONNECTIONS,
        max_overflow=_MORE_CONNECTIONS,
        pool_timeout=10,
        hide_parameters=True,  # errors are logged, and rows hold secrets
    )

    @event.listens_for(engine, "connect")
    def limit_pauses(connection: Any, _record: Any) -> None:
        """A process that is paused inside a transaction loses its locks with its lease."""
        milliseconds = int(max(lease_seconds, 5) * 1000)
        connection.execute(f"SET idle_in_transaction_session_timeout = {milliseconds}")
        connection.execute(f"SET lock_timeout = {milliseconds * 3 // 2}")
        connection.commit()

    event.listen(engine, "checkout", _ping)
    event.listen(engine, "do_executemany", _one_by_one)
    engine.dialect.supports_sane_multi_rowcount = False
    engine.dialect.use_insertmanyvalues_wo_returning = True  # many rows, one statement
    return engine


def _ping(connection: Any, *_: object) -> None:
    """SQLAlchemy's own ping has no limit, and the kernel keeps a frozen server's sockets open."""
    wire, readable = connection.pgconn, select.poll()
    try:
        readable.register(wire.socket, select.POLLIN)
        wire.send_query(b"")
        while True:
            while wire.is_busy():
                if not readable.poll(_ANSWER_SECONDS * 1000):
                    raise DisconnectionError("The database does not answer.")
                wire.consume_input()
            if (result := wire.get_result()) is None:
                return
            if result.status != psycopg.pq.ExecStatus.EMPTY_QUERY:
                raise DisconnectionError("The database has closed the connection.")
    except psycopg.OperationalError as error:
        raise DisconnectionError(str(error)) from None


def _one_by_one(cursor: Any, statement: str, rows: Any, _context: Any) -> bool:
    """psycopg would use a pipeline. A client paused in one is not idle, and keeps its locks."""
    for row in rows:
        cursor.execute(statement, row)
    return True
