"""A database as it is found, which may be empty or of another release."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from alembic.runtime.migration import MigrationContext

from app.settings import Settings, SettingsError
from app.storage.backend import blaming, database_of
from app.storage.database import Database


@contextmanager
def as_found(settings: Settings) -> Iterator[Database]:
    if settings.database_url is None:
        try:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(f"cannot make {settings.data_dir}: {error.strerror}") from None
    database = database_of(settings)
    try:
        with blaming("database", settings):
            yield database
    finally:
        database.engine.dispose()


def revision_of(database: Database) -> str | None:
    with database.engine.connect() as connection:
        return MigrationContext.configure(connection).get_current_revision()
