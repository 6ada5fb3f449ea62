"""Which database a store belongs to. A service deletes the files that its own rows do not need.

The database holds the name of a mark, and its store holds a file of that name. A copy of the
database made with `pg_dump` has the same mark and is not noticed, whereas `modelkiln restore` gives
its copy a new one.
"""

from __future__ import annotations

import re
from collections.abc import Set

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.storage.clock import now
from app.storage.database import Database, fact, upsert
from app.storage.outages import StoreUnavailable
from app.storage.stores import Store, key_of
from app.storage.tables import Fact, Upload, new_id

FACTS = _LEFT, _CHOSEN, _LOCK = "store", "mark", "store claimed at"
SHARED = "Another database has also marked this store, so no file is deleted from it."
_MARK = re.compile("mark-[0-9a-f]{24}")


def mark_in(session: Session) -> str | None:
    """None until the database has claimed a store."""
    return fact(session, _LEFT)


def own_marks(session: Session) -> set[str | None]:
    return {fact(session, _LEFT), fact(session, _CHOSEN)}


def other_marks(store: Store, ours: Set[str | None]) -> list[str]:
    return sorted(n for n in store.names("mark-") if _MARK.fullmatch(n) and n not in ours)


def refuse_anothers(session: Session, store: Store) -> None:
    if others := other_marks(store, own_marks(session)):
        raise StoreUnavailable(
            "it belongs to another database, and each service would delete the other's files. "
            f"Name an empty one. If that database is gone for good, remove {others[0]} from it."
        )


def how_to_part(others: list[str]) -> str:
    return f"Move that service to a store of its own, if it still runs. Then remove {others[0]}."


def lock(session: Session) -> None:
    upsert(session, Fact, name=_LOCK, value=now().isoformat())


def claim(database: Database, store: Store) -> None:
    """Leaves the database's mark in the store, unless the store is another's or the wrong one."""
    # The name is committed first, or a start that is cut short would leave a stranger's mark.
    with database.writing() as session:
        lock(session)
        mark = mark_in(session) or fact(session, _CHOSEN) or f"mark-{new_id()}"
        upsert(session, Fact, name=_CHOSEN, value=mark)
    with database.writing() as session:
        lock(session)
        if not (mark_in(session) and store.has(mark)):
            refuse_anothers(session, store)
            if mark_in(session):
                _refuse_one_without_our_files(session, store, mark)
            store.write(mark, b"modelkiln\n")
            if other_marks(store, {mark}):  # two services have started at the same moment
                store.remove(mark)
                raise StoreUnavailable("another database has just claimed it. Name an empty one.")
        upsert(session, Fact, name=_LEFT, value=mark)


def _refuse_one_without_our_files(session: Session, store: Store, mark: str) -> None:
    """One that the files were copied to, without the mark, is the same store."""
    newest = select(Upload.sha256).where(Upload.sha256.is_not(None)).order_by(Upload.id.desc())
    some = session.scalars(newest.limit(5)).all()
    if some and not any(store.has(key_of(str(sha256))) for sha256 in some):
        raise not_ours(mark)


def not_ours(mark: str) -> StoreUnavailable:
    return StoreUnavailable(
        "it does not have this database's files. If they are lost for good, "
        f"put an empty file named {mark} in it."
    )
