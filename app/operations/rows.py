"""Copying rows between SQLite and PostgreSQL, whatever tables this release has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.orm import Session

from app.storage import secret_keys
from app.storage.database import Database
from app.storage.encryption import SecretKey, use_key
from app.storage.tables import BLOB_USERS, Blob, CompressedText, Table

NO_LIMIT = 0
"""On a copy's pauses: PostgreSQL would end one that waits for a slow disk for a lease's time."""
_ROWS_AT_ONCE = 200  # one may be a dump of megabytes


@contextmanager
def migrated_file(file: Path, key: Callable[[], SecretKey]) -> Iterator[Database]:
    """Afterwards the file is whole, with no write-ahead log beside it."""
    with closing(Database(sa.URL.create("sqlite", database=str(file)))) as database:
        database.migrate(lambda session: secret_keys.adopt(session, key()))
        use_key(database.engine, key)
        yield database


def tables_but(*left_out: type[Table]) -> list[sa.Table]:
    """Each comes after those that it refers to."""
    names = {table.__tablename__ for table in left_out}
    return [table for table in Table.metadata.sorted_tables if table.name not in names]


def is_in_use() -> sa.ColumnElement[bool]:
    """Of a blob. One that is only held may still be on its way to the store."""
    return sa.or_(*(sa.exists().where(column == Blob.sha256) for column in BLOB_USERS))


def used_blobs(session: Session) -> dict[str, int]:
    """Their sizes, by their hashes."""
    used = sa.select(Blob.sha256, Blob.size).where(is_in_use()).order_by(Blob.sha256)
    return dict(session.execute(used).all())


def copy(tables: Iterable[sa.Table], source: Session, target: Session) -> None:
    for table in map(_still_compressed, tables):
        rows = source.execute(sa.select(table), execution_options={"yield_per": _ROWS_AT_ONCE})
        for batch in rows.mappings().partitions():
            target.execute(sa.insert(table), list(map(dict, batch)))


def batches(items: Sequence[str]) -> Iterator[Sequence[str]]:
    return (items[at : at + _ROWS_AT_ONCE] for at in range(0, len(items), _ROWS_AT_ONCE))


def _still_compressed(table: sa.Table) -> sa.TableClause:
    columns = (
        sa.column(c.name, sa.LargeBinary() if isinstance(c.type, CompressedText) else c.type)
        for c in table.columns
    )
    return sa.table(table.name, *columns)
