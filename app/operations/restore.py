"""Fills empty servers from a backup: the files first, then every row in one transaction."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.orm import Session

from app.histories import changes
from app.jobs import attempts
from app.operations import rows, schema, stored_secrets
from app.operations.backup_folder import (
    BackupError,
    BackupFolder,
    Manifest,
    Outcome,
    checked_copy,
    refuse_losses,
    transfer,
)
from app.settings import Settings
from app.storage import ownership, secret_keys
from app.storage.backend import Backend, blaming
from app.storage.database import Database, upsert
from app.storage.encryption import SecretKey, use_key
from app.storage.leases import requeue
from app.storage.stores import Missing, key_of
from app.storage.tables import (
    DEFAULT_PROJECT,
    Fact,
    FormPost,
    Job,
    Project,
    SignIn,
    Table,
    Work,
    Worker,
)

# Starting an API or a worker writes to these, and the service is still empty.
_WRITTEN_AT_START = (Project, Fact, Worker, SignIn, FormPost)
_OF_THE_OLD_SERVERS = sa.or_(
    Fact.name.in_((*ownership.FACTS, secret_keys.FACT, changes.LOCK, "url", "probed at")),
    Fact.name.like("broker %"),
)


def restore(
    settings: Settings,
    path: Path,
    key: SecretKey | None = None,
    *,
    skip_lost: bool = False,
    forget_secrets: bool = False,
) -> Outcome:
    """The secrets are decrypted with the backup's `key`, and encrypted with the new service's."""
    folder = BackupFolder(path)
    with folder.reading() as manifest:
        with schema.as_found(settings) as found, found.reading() as session:
            _require_empty(session)  # before a service that is in use could be migrated
        with Backend(settings) as backend, ExitStack() as stack:
            store = backend.blobs.store
            with blaming("storage", settings):
                store.check()
            if manifest.service and store.has(manifest.service):
                raise BackupError(
                    "this is the store of the service that was backed up, and each would delete "
                    "the other's files. Name an empty bucket, prefix or data directory. If that "
                    f"service is gone for good, remove {manifest.service} from the store."
                )
            backend.claim_the_store()
            saved = stack.enter_context(_rows_of(folder, manifest, backend))
            with saved.writing() as session:
                if forget_secrets:
                    stored_secrets.forget(session)
                if stored_secrets.exist(session):
                    its_key = _key_of(session, backend, key)
                    use_key(saved.engine, lambda: its_key)
                _settle(session)
                blobs = rows.used_blobs(session)
                jobs = session.scalar(sa.select(sa.func.count(Job.id))) or 0
            copied, lost = transfer(
                blobs,
                folder.files,
                store,
                through=backend.scratch.path,
                is_there=lambda sha256: store.has(key_of(sha256)),
            )
            if not skip_lost:
                refuse_losses(lost, "the backup")
            with saved.reading() as source, backend.database.writing() as target:
                backend.database.allow_pause(target, rows.NO_LIMIT)
                _fill(source, target)
    return Outcome(manifest.taken_at, jobs, blobs, copied, lost)


@contextmanager
def _rows_of(folder: BackupFolder, manifest: Manifest, backend: Backend) -> Iterator[Database]:
    """A copy of the backup's database, with this release's schema."""
    named = (manifest.database, manifest.database_bytes)
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(checked_copy(folder.files, *named, backend.scratch.path))
        except Missing:
            file = folder.files.local(key_of(manifest.database))
            raise BackupError(f"the backup's database, {file}, is lost or damaged.") from None
        yield stack.enter_context(rows.migrated_file(copy.path, backend.secret_key))


def _key_of(saved: Session, backend: Backend, given: SecretKey | None) -> SecretKey:
    fingerprint = str(secret_keys.fingerprint_in(saved))
    if given and given.fingerprint == fingerprint:
        return given
    if found := secret_keys.find(fingerprint, backend.settings, backend.blobs.store):
        return found
    fault = "--secret-key is not their key" if given else "their key was not given"
    raise BackupError(
        f"the secrets of the backup's hooks and callbacks are encrypted, and {fault}. Add "
        "--secret-key FILE, with what `modelkiln secret-key` printed for the old service, or with "
        f"{secret_keys.file_name(fingerprint)} from its store. To restore everything but hooks, "
        "subscriptions and callbacks, add --forget-secrets."
    )


def _require_empty(session: Session) -> None:
    present = sa.inspect(session.connection()).get_table_names()
    looks = {t.name: sa.select(1).select_from(t) for t in rows.tables_but(*_WRITTEN_AT_START)}
    looks[Project.__tablename__] = sa.select(1).where(Project.name != DEFAULT_PROJECT)
    used = [name for name in looks if name in present and session.scalar(looks[name].limit(1))]
    if used:
        raise BackupError(
            f"the database is not empty: it has {', '.join(sorted(used))}. "
            "Name a new database, or a new data directory."
        )


def _settle(session: Session) -> None:
    """No worker, lease or message of the old service is left. Its pools stay known."""
    session.execute(sa.delete(Fact).where(_OF_THE_OLD_SERVERS))
    session.execute(sa.update(Worker).values(live_until=Worker.seen_at))
    for job in session.scalars(sa.select(Job).filter_by(status="running")).all():
        attempts.give_up(session, job, None)
    for table in (mapper.class_ for mapper in Table.registry.mappers):
        if issubclass(table, Work):
            unended = sa.select(table).where(table.status.in_(("queued", "running")))
            for row in session.scalars(unended).all():
                requeue(row)


def _fill(source: Session, target: Session) -> None:
    target.get(Project, DEFAULT_PROJECT, with_for_update=True)  # a second restore waits here
    _require_empty(target)
    for table in _WRITTEN_AT_START:
        for row in source.execute(sa.select(table.__table__)).mappings():
            upsert(target, table, **row)
    rows.copy(rows.tables_but(*_WRITTEN_AT_START), source, target)
