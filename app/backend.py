"""The three servers that the API and the workers share."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Self

from pydantic import SecretStr
from sqlalchemy import URL, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from app import addresses
from app.blobs import Blobs, key_of
from app.broker import Doorbell
from app.database import Database, upsert
from app.outages import StoreUnavailable, reason
from app.outgoing.guard import Guard
from app.outgoing.policy import Policy
from app.scratch import Scratch
from app.settings import Settings, SettingsError
from app.stores import Store, open_store
from app.tables import Fact, Upload, new_id

log = logging.getLogger(__name__)


class Backend:
    """Opening it asks each server once, so that a wrong URL stops the start."""

    def __init__(self, settings: Settings, *, migrate: bool = True) -> None:
        root = settings.data_dir
        self.settings = settings
        self.lease = timedelta(seconds=settings.lease_seconds)
        self.guard = Guard(Policy(settings.allowed_hosts), settings.stall_seconds)
        with ExitStack() as cleanup:
            try:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.scratch = Scratch(root / "scratch")
            except OSError as error:
                message = f"cannot use the data directory {root}: {error.strerror}"
                raise SettingsError(message) from None
            cleanup.callback(self.scratch.close)
            self.database = database_of(settings)
            cleanup.callback(self.database.engine.dispose)
            with blaming("database", settings):
                if migrate:
                    self.database.migrate()
                elif not self.database.is_current():
                    raise SettingsError("the database is empty, or of an earlier modelkiln")
                self.database.set_clock()
            with blaming("storage", settings):
                self.blobs = Blobs(self.database, store_of(settings))
            self.doorbell = doorbell_of(settings)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def check_for_serving(self) -> None:
        """A broker that has worked at this very URL is only down, and jobs can wait for it."""
        with blaming("storage", self.settings):
            self.blobs.store.check()
        url = _text(self.settings.broker_url)
        if url is None:
            return
        place, fault = addresses.shown(url), self.doorbell.fault()
        known = f"broker {hashlib.sha256(place.encode()).hexdigest()[:16]}"
        with blaming("database", self.settings):
            if fault is None:
                self._tell(known, "has answered")
            elif self._ask(known) is None or "password" in fault or "uthentic" in fault:
                raise SettingsError(f"MODELKILN_BROKER_URL: cannot use {place}: {fault}")
            else:
                log.warning("The broker is down, so jobs wait until it is back: %s", fault)

    def announce(self, url: str) -> None:
        """The API tells the workers where it listens, and leaves a mark in its store."""
        with blaming("database", self.settings), self.database.writing() as session:
            upsert(session, Fact, name="url", value=self.settings.public_url or url)
            mark = session.get(Fact, "store")  # the row above is its lock
            is_first = mark is None
            if mark is None:
                session.add(mark := Fact(name="store", value=f"mark-{new_id()}"))
            with blaming("storage", self.settings):
                if not self.blobs.store.has(mark.value):
                    if not is_first:
                        self._refuse_another_store(session, mark.value)
                    (file := self.scratch.path / "mark").write_text("modelkiln\n")
                    self.blobs.store.put(mark.value, file)
                    file.unlink()

    def _refuse_another_store(self, session: Session, mark: str) -> None:
        """One that the files were copied to, without the mark, is the same store."""
        newest = select(Upload.sha256).where(Upload.sha256.is_not(None)).order_by(Upload.id.desc())
        some = session.scalars(newest.limit(5)).all()
        if some and not any(self.blobs.store.has(key_of(str(sha256))) for sha256 in some):
            raise StoreUnavailable(
                "it does not have this database's files. If they are lost for good, "
                f"put an empty file named {mark} in it."
            )

    def shares_the_store(self) -> bool | None:
        """Whether this process sees the API's files. None if no API has started yet."""
        mark = self._ask("store")
        return None if mark is None else self.blobs.store.has(mark)

    def public_url(self) -> str:
        return self.settings.public_url or self._ask("url") or ""

    def _tell(self, name: str, value: str) -> None:
        with self.database.writing() as session:
            upsert(session, Fact, name=name, value=value)

    def _ask(self, name: str) -> str | None:
        with self.database.reading() as session:
            fact = session.get(Fact, name)
            return fact.value if fact else None


def database_of(settings: Settings) -> Database:
    text = _text(settings.database_url)
    embedded = URL.create("sqlite", database=str(settings.data_dir / "modelkiln.db"))
    return Database(addresses.database(text) if text else embedded, settings.lease_seconds)


def store_of(settings: Settings) -> Store:
    if text := _text(settings.storage_url):
        return open_store(addresses.storage(text))
    store = open_store(settings.data_dir / "blobs")
    store.create()
    return store


def doorbell_of(settings: Settings) -> Doorbell:
    return Doorbell(_text(settings.broker_url) or settings.data_dir / "queue")


@contextmanager
def blaming(server: str, settings: Settings) -> Iterator[None]:
    """Turns the error of `database` or `storage` into one line about its setting."""
    try:
        yield
    except (DBAPIError, StoreUnavailable) as error:
        url = _text(getattr(settings, f"{server}_url"))
        name = f"MODELKILN_{server.upper()}_URL" if url else f"the {server}"
        place = addresses.shown(url) if url else settings.data_dir
        raise SettingsError(f"{name}: cannot use {place}: {reason(error)}") from None


def _text(url: SecretStr | None) -> str | None:
    return url.get_secret_value() if url else None
