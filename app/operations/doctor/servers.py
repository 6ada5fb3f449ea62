"""The database, the store and the broker, each asked even if another is down."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from sqlalchemy import func, select, text

from app import addresses
from app.operations import rows
from app.operations.doctor import fleet
from app.operations.doctor.findings import Finding
from app.settings import Settings, SettingsError
from app.storage import ownership, secret_keys
from app.storage.backend import blaming, database_of, doorbell_of, store_of
from app.storage.database import Database
from app.storage.stores import Store, key_of
from app.storage.tables import Blob

_MOST_FILES_ASKED = 10_000
_SKEW_NOTICED, _SKEW_REFUSED = 5, 300


def examine(settings: Settings) -> Iterator[Finding]:
    database = database_of(settings)
    try:
        yield (state := _of_database(settings, database))
        usable = database if state.status == "ok" else None
        yield from _of_store(settings, usable)
        yield _of_broker(settings)
        if usable is None:
            for check in ("clock", "workers"):
                yield Finding(check, "skipped", "It needs the database.")
            return
        with blaming("database", settings):
            yield _of_clock(usable)
            with usable.reading() as session:
                findings = fleet.examine(session)
        yield from findings
    except SettingsError as error:
        yield Finding(
            "database", "fault", str(error), "It failed during the checks. Run them again."
        )
    finally:
        database.close()


def _of_database(settings: Settings, database: Database) -> Finding:
    file = database.engine.url.database or ""
    place = file if database.is_embedded else _place(settings, "database")
    if database.is_embedded and not os.access(file, os.F_OK):
        fix = "`modelkiln serve` makes it. If a service runs here, give its --data-dir."
        return Finding("database", "warning", f"There is no {file} yet.", fix)
    try:
        with blaming("database", settings):
            revision = database.revision()
            writable = _is_writable(database)
    except SettingsError as error:
        return Finding("database", "fault", str(error), "Start it, or correct the setting.")
    if not writable:
        fix = "Name the primary server, or let this user write."
        return Finding("database", "fault", f"{place} is read-only.", fix)
    try:
        with blaming("database", settings):
            is_current = database.is_current()
    except SettingsError as error:
        return Finding("database", "fault", f"{place}: {error}", "Upgrade modelkiln here.")
    if revision is None:
        return Finding("database", "fault", f"{place} is empty.", "Run: modelkiln migrate")
    if not is_current:
        detail = f"{place} has the schema {revision}, of an earlier modelkiln."
        return Finding("database", "fault", detail, "Back it up, then run: modelkiln migrate")
    return Finding("database", "ok", f"{place} has the current schema, {revision}.")


def _is_writable(database: Database) -> bool:
    if database.is_embedded:
        return os.access(str(database.engine.url.database), os.W_OK)
    with database.reading() as session:
        return bool(session.scalar(text("SHOW transaction_read_only")) == "off")


def _of_store(settings: Settings, database: Database | None) -> Iterator[Finding]:
    place = _place(settings, "storage") or str(settings.data_dir / "blobs")
    if not settings.storage_url and not os.access(place, os.F_OK):
        if database and _mark(settings, database):
            yield _not_the_apis(place)
        else:
            yield Finding("store", "skipped", f"There is no {place} yet.")
        return
    mark = database and _mark(settings, database)
    try:
        with blaming("storage", settings):
            (store := store_of(settings)).check()
            is_ours = bool(mark and store.has(mark))
            if database and (shared := _of_sharing(place, store, database, is_ours=is_ours)):
                yield shared
            elif mark and not is_ours:
                yield _not_the_apis(place)
            else:
                whose = ", and is the API's" if mark else ""
                yield Finding("store", "ok", f"{place} can be read and written{whose}.")
                if database:
                    yield _of_files(store, database)
                    yield from _of_secret_key(settings, store, database)
    except SettingsError as error:
        fix = "Start it, or correct the setting. For a new one: modelkiln migrate --create-bucket"
        yield Finding("store", "fault", str(error), fix)


def _mark(settings: Settings, database: Database) -> str | None:
    with blaming("database", settings), database.reading() as session:
        return ownership.mark_in(session)


def _of_sharing(place: str, store: Store, database: Database, *, is_ours: bool) -> Finding | None:
    with database.reading() as session:
        ours = ownership.own_marks(session)
    if not (others := ownership.other_marks(store, ours)):
        return None
    if is_ours:
        detail, fix = f"{place}: {ownership.SHARED}", ownership.how_to_part(others)
    else:
        detail = f"{place} belongs to another database."
        fix = f"Name this service's own, or an empty one. If that one is gone, remove {others[0]}."
    return Finding("store", "fault", detail, fix)


def _of_secret_key(settings: Settings, store: Store, database: Database) -> Iterator[Finding]:
    with database.reading() as session:
        fingerprint = secret_keys.fingerprint_in(session)
    try:
        if fingerprint:
            secret_keys.load(fingerprint, settings, store)
            yield Finding("secrets", "ok", "Their key is there. A backup needs a copy of it.")
    except SettingsError as error:
        yield Finding("secrets", "fault", str(error), "No API or worker starts here until then.")


def _not_the_apis(place: str) -> Finding:
    fix = "Set the API's MODELKILN_STORAGE_URL. If the store was emptied, restore a backup."
    return Finding("store", "fault", f"{place} is not where the API keeps its files.", fix)


def _of_files(store: Store, database: Database) -> Finding:
    used = select(Blob.sha256).where(rows.is_in_use())
    with database.reading() as session:
        total = session.scalar(select(func.count()).select_from(used.subquery()))
        asked = session.scalars(used.order_by(func.random()).limit(_MOST_FILES_ASKED)).all()
    with ThreadPoolExecutor(16) as threads:
        answers = threads.map(store.has, map(key_of, asked))
        absent = [sha256 for sha256, has in zip(asked, answers, strict=True) if not has]
    with database.reading() as session:  # their jobs may have been deleted meanwhile
        lost = session.scalars(used.where(Blob.sha256.in_(absent)).order_by(Blob.sha256)).all()
    among = f"{total} files in use"
    among = among if len(asked) == total else f"{len(asked)} picked at random from {among}"
    if not lost:
        return Finding("files", "ok", f"The store has all {among}.")
    detail = f"The store lacks {len(lost)} of the {among}, such as {key_of(lost[0])}."
    return Finding(
        "files", "fault", detail, "Copy them from a backup's blobs/, or delete their jobs."
    )


def _of_broker(settings: Settings) -> Finding:
    place = _place(settings, "broker") or str(settings.data_dir / "queue")
    if not settings.broker_url and not os.access(place, os.F_OK):
        return Finding("broker", "skipped", f"There is no {place} yet.")
    if fault := doorbell_of(settings).fault():
        fix = "Start it, or correct MODELKILN_BROKER_URL. Jobs wait until then."
        return Finding("broker", "fault", f"Cannot use {place}: {fault}", fix)
    return Finding("broker", "ok", f"{place} takes messages.")


def _of_clock(database: Database) -> Finding:
    if database.is_embedded:
        return Finding("clock", "ok", "There is one machine, and so one clock.")
    database.set_clock()
    with database.reading() as session:
        before, theirs = datetime.now(UTC), session.execute(select(func.now())).scalar_one()
    after = datetime.now(UTC)
    skew = max((theirs - after).total_seconds(), (before - theirs).total_seconds())
    if skew < _SKEW_NOTICED:
        return Finding("clock", "ok", f"It is within {_SKEW_NOTICED} s of the database's.")
    detail = f"It is {skew:.0f} s {'behind' if theirs > after else 'ahead of'} the database's."
    fix = "Run NTP on both. Jobs are ordered by this clock, and signatures expire by it."
    return Finding("clock", "warning" if skew < _SKEW_REFUSED else "fault", detail, fix)


def _place(settings: Settings, server: str) -> str | None:
    url = getattr(settings, f"{server}_url")
    return addresses.shown(url.get_secret_value()) if url else None
