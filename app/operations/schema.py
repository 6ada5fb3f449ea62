"""A database as it is found, which may be empty or of another release."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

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
    with closing(database_of(settings)) as database, blaming("database", settings):
        yield database
