"""The three servers that the API and the workers share.

The database is the source of truth. The store holds the files, and the broker only wakes workers.
The same code runs on SQLite with two folders, and on PostgreSQL, S3 and Redis. In the data
directory, losing `queue/` loses nothing, and losing `timing/` costs only build time.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Self
from urllib.request import getproxies

from pydantic import SecretStr
from sqlalchemy import URL
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from app import addresses
from app.outgoing.guard import Guard
from app.outgoing.policy import Policy
from app.settings import Settings, SettingsError
from app.storage import ownership, secret_keys
from app.storage.blobs import Blobs
from app.storage.broker import Doorbell
from app.storage.database import Database, fact, upsert
from app.storage.encryption import SecretKey, use_key
from app.storage.outages import StoreRefuses, StoreUnavailable, reason
from app.storage.reserve import Reserve
from app.storage.scratch import Scratch
from app.storage.stores import Store
from app.storage.stores.folder import FolderStore
from app.storage.tables import Fact

log = logging.getLogger(__name__)


class Backend:
    """The open database, store and broker. A wrong URL raises SettingsError at the start."""

    def __init__(self, settings: Settings, *, migrate: bool = True) -> None:
        root = settings.data_dir
        self.settings = settings
        self.lease = timedelta(seconds=settings.lease_seconds)
        self.guard = Guard(
            Policy(settings.allowed_hosts),
            settings.stall_seconds,
            proxies=getproxies(),
            ca_file=settings.ca_file,
        )
        self.reserve = reserve_of(settings)
        self.secret_key = cache(self._load_secret_key)
        with self.reserve.lent(), ExitStack() as cleanup:
            try:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.scratch = cleanup.enter_context(closing(Scratch(root / "scratch")))
            except OSError as error:
                message = f"cannot use the data directory {root}: {error.strerror}"
                raise SettingsError(message) from None
            self.database = cleanup.enter_context(closing(database_of(settings)))
            use_key(self.database.engine, self.secret_key)
            with blaming("database", settings):
                if migrate:
                    upgrade(self.database, settings)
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
        """Tries the store and the broker. One that has worked at this URL before may be down."""
        with blaming("storage", self.settings):
            self._check_the_store()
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

    def _check_the_store(self) -> None:
        """A store of ours that is full must not stop the start, or nothing could be deleted."""
        try:
            self.blobs.store.check()
        except StoreUnavailable as error:
            if isinstance(error, StoreRefuses) or not self.shares_the_store():
                raise
            log.warning("The store takes no files: %s", reason(error))

    def announce(self, url: str) -> None:
        """The API claims its store, and tells the workers where it listens."""
        self.claim_the_store()
        with blaming("database", self.settings):
            self._tell("url", self.settings.public_url or url)

    def claim_the_store(self) -> None:
        """Marks the store as this database's, and makes the secret key the first time."""
        store = self.blobs.store
        with blaming("database", self.settings), blaming("storage", self.settings):
            ownership.claim(self.database, store)
            with self.database.writing() as session:
                ownership.lock(session)
                secret_keys.load_or_make(session, self.settings, store)
                others = ownership.other_marks(store, ownership.own_marks(session))
            self.secret_key()
        if isinstance(store, FolderStore):
            store.make_private()
        if others:
            log.warning("%s %s", ownership.SHARED, ownership.how_to_part(others))

    def check_secret_key(self) -> None:
        """Raises SettingsError if the database has one, and this process lacks it."""
        if (fingerprint := self._ask(secret_keys.FACT)) and (
            self.secret_key().fingerprint != fingerprint
        ):
            self.secret_key.cache_clear()  # the old one was lost, and its secrets were given up
            self.secret_key()

    def _load_secret_key(self) -> SecretKey:
        return secret_keys.load(self._ask(secret_keys.FACT), self.settings, self.blobs.store)

    def has_space(self) -> bool:
        return self.scratch.has_space() and self.reserve.has_space()

    def mind_the_disk(self) -> None:
        self.reserve.keep()
        if self.reserve.has_space():
            self.database.checkpoint()
        else:
            self.database.shrink()

    def shares_the_store(self) -> bool | None:
        """Whether this process sees the API's files. None if no API has started yet."""
        with self.database.reading() as session:
            mark = ownership.mark_in(session)
        return None if mark is None else self.blobs.store.has(mark)

    def public_url(self) -> str:
        return self.settings.public_url or self._ask("url") or ""

    def _tell(self, name: str, value: str) -> None:
        with self.database.writing() as session:
            upsert(session, Fact, name=name, value=value)

    def _ask(self, name: str) -> str | None:
        with self.database.reading() as session:
            return fact(session, name)


def database_of(settings: Settings) -> Database:
    return Database(_database_url(settings), settings.lease_seconds, reserve_of(settings))


def _database_url(settings: Settings) -> URL:
    if text := _text(settings.database_url):
        return addresses.database(text)
    return URL.create("sqlite", database=str(settings.data_dir / "modelkiln.db"))


def reserve_of(settings: Settings) -> Reserve:
    url = _database_url(settings)
    is_a_file = url.get_backend_name() == "sqlite"
    return Reserve(Path(str(url.database)).parent if is_a_file else settings.data_dir)


def upgrade(database: Database, settings: Settings) -> None:
    def secret_key(session: Session) -> SecretKey:
        """A key that was put in the wrong store would be lost, and every secret with it."""
        with blaming("storage", settings):
            store = store_of(settings)
            if (mark := ownership.mark_in(session)) is None:
                ownership.refuse_anothers(session, store)
            elif not store.has(mark):
                raise ownership.not_ours(mark)
            return secret_keys.load_or_make(session, settings, store)

    database.migrate(secret_key)


def store_of(settings: Settings) -> Store:
    if not (text := _text(settings.storage_url)):
        (store := FolderStore(settings.data_dir / "blobs")).create()
        return store
    if isinstance(place := addresses.storage(text), Path):
        return FolderStore(place)
    from app.storage.stores.s3 import S3Store  # boto3 takes a while to import

    return S3Store(place, settings.ca_file)


def doorbell_of(settings: Settings) -> Doorbell:
    return Doorbell(_text(settings.broker_url) or settings.data_dir / "queue")


@contextmanager
def blaming(server: str, settings: Settings) -> Iterator[None]:
    """Turns the error of `database` or `storage` into one line about its setting."""
    its_error = StoreUnavailable if server == "storage" else DBAPIError
    try:
        yield
    except its_error as error:
        url = _text(getattr(settings, f"{server}_url"))
        name = f"MODELKILN_{server.upper()}_URL" if url else f"the {server}"
        place = addresses.shown(url) if url else settings.data_dir
        raise SettingsError(f"{name}: cannot use {place}: {reason(error)}") from None


def _text(url: SecretStr | None) -> str | None:
    return url.get_secret_value() if url else None
