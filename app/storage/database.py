"""Transactions on SQLite or PostgreSQL, and bringing the schema up to date.

A reader sees one moment. SQLite has one writer at a time, but PostgreSQL has many, so a writer
locks each row that it decides by, in this order: project, job, upload, blob.
"""

from __future__ import annotations

import fcntl
import glob
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, ColumnElement, Connection, Engine, func, or_, select
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects import sqlite as sqlite_dialect
from sqlalchemy.orm import QueryableAttribute, Session

from app.settings import SettingsError
from app.storage import clock, sqlite
from app.storage.encryption import SecretKey
from app.storage.reserve import Reserve
from app.storage.tables import Fact, Table

_MIGRATION_LOCK = int.from_bytes(b"mdlkiln")


class Database:
    engine: Engine
    _reader: Engine
    _writer: Engine

    def __init__(self, url: URL, lease_seconds: float = 20, reserve: Reserve | None = None) -> None:
        self._url, self._reserve = url, reserve
        self.is_embedded = url.get_backend_name() == "sqlite"
        if self.is_embedded:
            self.engine = self._reader = sqlite.open_engine(url)
            self._writer = self.engine.execution_options(writes=True)
        else:
            from app.storage.postgresql import open_engine  # the embedded set needs no driver

            self.engine = self._writer = open_engine(url, lease_seconds)
            self._reader = self.engine.execution_options(isolation_level="REPEATABLE READ")

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with Session(self._reader) as session:
            yield session

    @contextmanager
    def writing(self, *, urgent: bool = False) -> Iterator[Session]:
        """An urgent one, such as a deletion, may use the disk's reserve."""
        with (
            self._reserve.lent() if urgent and self._reserve else nullcontext(False) as lacks_space
        ):
            writer = (
                self._writer.execution_options(lacks_space=True) if lacks_space else self._writer
            )
            session = Session(writer, expire_on_commit=False, info={"writes": True})
            with session, session.begin():
                yield session
            if lacks_space:
                self.shrink()

    def contains(self, column: QueryableAttribute[Any], text: str) -> ColumnElement[bool]:
        """Matches in either case, in any script. SQLite's LIKE knows the cases of ASCII alone."""
        if text.isascii():
            return column.icontains(text, autoescape=True)
        # File names from macOS have their accents as characters of their own.
        forms = sorted({unicodedata.normalize(form, text) for form in ("NFC", "NFD")})
        if self.is_embedded:
            patterns = (_either_case(form, glob.escape) for form in forms)
            return or_(*(column.bool_op("GLOB")(f"*{pattern}*") for pattern in patterns))
        return or_(*(column.regexp_match(_either_case(form, re.escape)) for form in forms))

    def checkpoint(self) -> None:
        if self.is_embedded:
            sqlite.checkpoint(self.engine)

    def shrink(self) -> None:
        if self.is_embedded:
            sqlite.shrink(self.engine)

    def check(self) -> None:
        """Raises unless a row can be written now."""
        with self.writing() as session:
            upsert(session, Fact, name="probed at", value=clock.now().isoformat())

    def allow_pause(self, session: Session, seconds: int) -> None:
        """Lets this transaction keep its locks past a lease, while it waits for another server."""
        if not self.is_embedded:
            limit = func.set_config("idle_in_transaction_session_timeout", f"{seconds}s", True)
            session.execute(select(limit))

    def set_clock(self) -> None:
        if not self.is_embedded:
            with self.engine.connect() as connection:
                asked_at = datetime.now(UTC)
                clock.set_by(connection.execute(select(func.now())).scalar_one(), asked_at)

    def migrate(self, secret_key: Callable[[Session], SecretKey]) -> None:
        """Safe when several processes start at once. The key is asked for if there are secrets."""
        with ExitStack() as held:
            if self.is_embedded:
                (lock := Path(str(self._url.database)).with_suffix(".lock")).touch(0o600)
                fcntl.flock(held.enter_context(lock.open("a")), fcntl.LOCK_EX)
            if not self.is_current():
                self._upgrade(secret_key)
            if self.is_embedded:
                sqlite.rewrite_once(self.engine)

    def _upgrade(self, secret_key: Callable[[Session], SecretKey]) -> None:
        with self._writer.begin() as connection:
            if not self.is_embedded:
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
                connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config = alembic_config(connection)
            config.attributes["secret_key"] = lambda: secret_key(Session(connection))
            command.upgrade(config, "head")

    def revision(self) -> str | None:
        with self._reader.connect() as connection:
            return MigrationContext.configure(connection).get_current_revision()

    def is_current(self) -> bool:
        """False if the schema is older than this release's. One that is newer is an error."""
        found, scripts = self.revision(), ScriptDirectory.from_config(alembic_config())
        if found and found not in {script.revision for script in scripts.walk_revisions()}:
            raise SettingsError(f"the database was written by a newer modelkiln (schema {found})")
        return found == scripts.get_current_head()


def _either_case(text: str, escape: Callable[[str], str]) -> str:
    cases = ({c for c in (one, one.lower(), one.upper()) if len(c) == 1} for one in text)
    return "".join(f"[{''.join(sorted(c))}]" if len(c) > 1 else escape(*c) for c in cases)


def fact(session: Session, name: str) -> str | None:
    return session.scalar(select(Fact.value).filter_by(name=name))


def upsert(session: Session, table: type[Table], **values: object) -> None:
    """Adds the row or changes it, and holds its lock either way."""
    dialect = sqlite_dialect if session.get_bind().dialect.name == "sqlite" else postgresql
    keys = [column.name for column in table.__table__.primary_key]
    # To set a key, even to itself, locks out the rows that refer to it, and invites deadlocks.
    changes = {name: value for name, value in values.items() if name not in keys} or values
    insertion = dialect.insert(table).values(values)
    session.execute(insertion.on_conflict_do_update(index_elements=keys, set_=changes))


def alembic_config(connection: Connection | None = None) -> Config:
    package = Path(__file__).parents[1]
    # A wheel carries the migrations inside `app`; a checkout has them beside it.
    folder = package / "migrations"
    folder = folder if folder.is_dir() else package.parent / "migrations"
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config
