"""The database's tables. Any change here needs a revision in migrations/."""

from __future__ import annotations

import secrets
import time
import zlib
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    ForeignKey,
    Index,
    LargeBinary,
    MetaData,
    String,
    TypeDecorator,
    UniqueConstraint,
    false,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from app.storage.clock import now
from app.storage.encryption import EncryptedBytes, EncryptedJson, EncryptedText

DEFAULT_PROJECT = "default"
DEFAULT_POOL = "default"
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]


def new_id() -> str:
    """Ids sort by time, so they serve as the cursor of a list."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"


class UtcTime(TypeDecorator[datetime]):
    """SQLite drops the time zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class PlainText(TypeDecorator[str]):
    """PostgreSQL takes no NUL, and neither database takes half a surrogate pair."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


class CompressedText(TypeDecorator[str]):
    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else zlib.compress(value.encode(), 3)

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        return None if value is None else zlib.decompress(value).decode()


class Table(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: PlainText,
        datetime: UtcTime,
        dict[str, Any]: JSON(none_as_null=True),
        list[Any]: JSON,
    }


def _only_on(dialect: str, *columns: str, **options: Any) -> Index:
    """A B-tree of PostgreSQL takes rows of up to 2,704 bytes, and a name or label can be longer."""
    return Index(None, *columns, info={"dialect": dialect}, **options)


class Fact(Table):
    """What one process tells all the others."""

    __tablename__ = "facts"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class Tally(Table):
    """Amounts to add to the metrics' counters. They outlive the jobs that they came from."""

    __tablename__ = "tallies"

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    amounts: Mapped[dict[str, Any]]


class Worker(Table):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    pool: Mapped[str]
    host: Mapped[str]
    version: Mapped[str]
    slots: Mapped[int]
    machine: Mapped[dict[str, Any]]
    started_at: Mapped[datetime] = mapped_column(default=now)
    seen_at: Mapped[datetime]
    live_until: Mapped[datetime]
    trouble: Mapped[str | None]
    """Why it took no work when it was last seen. It is not live meanwhile."""
    operator_only: Mapped[bool] = mapped_column(server_default=false())
    """It cannot confine models, so it takes only the operator's."""


class Project(Table):
    __tablename__ = "projects"

    name: Mapped[str] = mapped_column(primary_key=True)
    stored_bytes: Mapped[int | None] = mapped_column(BigInteger)
    """What it had at `counted_at`, and what it has uploaded since."""
    counted_at: Mapped[datetime | None]


class Blob(Table):
    """A file in the store. Projects share it, and reach it only through rows of their own."""

    __tablename__ = "blobs"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    size: Mapped[int] = mapped_column(BigInteger)


class BlobHold(Table):
    """Keeps a blob that no row refers to yet. It expires, in case its holder dies."""

    __tablename__ = "blob_holds"

    holder: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(ForeignKey("blobs.sha256"), primary_key=True, index=True)
    until: Mapped[datetime]


class InProject(Table):
    __abstract__ = True

    project: Mapped[str] = mapped_column(ForeignKey("projects.name"))


class Key(InProject):
    """Only a hash of it is kept. One that has ended stays, for the audit log to name."""

    __tablename__ = "keys"

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    digest: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str]
    name: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=now)
    expires_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]
    used_at: Mapped[datetime | None]


class AuditEntry(InProject):
    __tablename__ = "audit_log"
    __table_args__ = (Index(None, "project", "id"), Index(None, "subject"))

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    at: Mapped[datetime] = mapped_column(default=now)
    actor: Mapped[str]
    address: Mapped[str | None]
    action: Mapped[str]
    subject: Mapped[str | None]
    subject_name: Mapped[str | None]
    """What it was called at the time, so that the entry can be read once it has been deleted."""


class SignIn(InProject):
    """A browser's session, or a link that starts one. Only a hash of its token is kept."""

    __tablename__ = "sign_ins"

    digest: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    key_digest: Mapped[str]
    """The key that it acts as. It ends when that key is no longer valid."""
    expires_at: Mapped[datetime]


class FormPost(Table):
    """A form that a session has sent, so that sending it again does nothing twice."""

    __tablename__ = "form_posts"

    sign_in: Mapped[str] = mapped_column(
        ForeignKey("sign_ins.digest", ondelete="CASCADE"), primary_key=True
    )
    digest: Mapped[str] = mapped_column(primary_key=True)
    outcome: Mapped[list[Any] | None] = mapped_column(JSON(none_as_null=True))
    """The page that it led to and its notice. Empty while a request is at work on it."""


class Work(InProject):
    """A row that a worker claims with a lease."""

    __abstract__ = True

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    status: Mapped[str]
    attempt: Mapped[int] = mapped_column(default=0)
    """Counts claims. A worker's writes are taken only while this is the number that it claimed."""
    losses: Mapped[int] = mapped_column(default=0)
    """Counts the claims whose lease ran out."""
    lease_ends_at: Mapped[datetime | None]
    sent_at: Mapped[datetime | None]
    created_at: Mapped[datetime] = mapped_column(default=now)


class Upload(Work):
    __tablename__ = "uploads"
    __table_args__ = (Index(None, "status", "id"),)

    filename: Mapped[str]
    sha256: Mapped[str | None] = mapped_column(ForeignKey("blobs.sha256"), index=True)
    """None while the file is still on its way. Its jobs wait until then."""
    size: Mapped[int | None] = mapped_column(BigInteger)
    standalone: Mapped[bool]
    """False if it came with a job, in which case it goes with its last job."""
    inspection: Mapped[dict[str, Any] | None]
    by_operator: Mapped[bool] = mapped_column(default=False, server_default=false())


class Job(Work):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "status", "id"),
        Index(None, "project", "id"),
        Index(None, "target", "id"),
        Index(None, "failure_code", "id"),
        Index(None, "project", "started_at"),
        Index(None, "ended_at"),
        Index(None, "result_key", "status"),
        Index(None, "recipe_key", "id"),
        _only_on("sqlite", "id", "project", "name"),
        _only_on("sqlite", "name", "id"),
        _only_on("postgresql", "name", postgresql_using="hash"),
        UniqueConstraint("project", "idempotency_key"),
    )

    upload_id: Mapped[str] = mapped_column(ForeignKey("uploads.id"), index=True)
    samples: Mapped[str | None] = mapped_column(ForeignKey("blobs.sha256"), index=True)
    samples_name: Mapped[str | None]
    spec: Mapped[dict[str, Any]]
    name: Mapped[str]
    target: Mapped[str]
    pool: Mapped[str] = mapped_column(default=DEFAULT_POOL)
    worker: Mapped[str | None]
    """The id of the one that has it, or had it last."""
    retry_of: Mapped[str | None]
    idempotency_key: Mapped[str | None]
    request_digest: Mapped[str]
    by_operator: Mapped[bool] = mapped_column(default=False, server_default=false())
    delayed_by: Mapped[str | None]
    """Why its last worker handed it back, until another takes it."""
    stage: Mapped[str | None]
    cancel_requested: Mapped[bool] = mapped_column(default=False)
    last_event: Mapped[int] = mapped_column(default=0)
    report: Mapped[dict[str, Any] | None]
    failure_code: Mapped[str | None]
    started_at: Mapped[datetime | None]
    ended_at: Mapped[datetime | None]
    callback: Mapped[dict[str, Any] | None] = mapped_column(EncryptedJson)
    """The spec's, with its secret. It is kept apart, since `spec` is shown."""
    delivery_id: Mapped[str | None] = mapped_column(index=True)
    """The delivery that it came of, which may since have been deleted."""
    result_key: Mapped[str | None]
    """Equal for jobs that would give the same result. A worker sets it, since it has a part."""
    recipe_key: Mapped[str | None]
    """The same, but for the model and the samples."""

    @property
    def precision(self) -> str:
        return str(self.spec.get("precision", "fp32"))


class OfJob(InProject):
    __abstract__ = True

    job_id: Mapped[str] = mapped_column(
        ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True, sort_order=-1
    )


class Label(OfJob):
    __tablename__ = "labels"
    __table_args__ = (
        _only_on("sqlite", "key", "value", "job_id"),
        _only_on("postgresql", "value", postgresql_using="hash"),
    )

    key: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class JobEvent(OfJob):
    """One step of a job. A stage's log is its rows of the type `log`, in order."""

    __tablename__ = "events"

    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    attempt: Mapped[int]
    type: Mapped[str]
    stage: Mapped[str | None]
    data: Mapped[str] = mapped_column(CompressedText)
    created_at: Mapped[datetime] = mapped_column(default=now)


class Dump(OfJob):
    __tablename__ = "dumps"

    attempt: Mapped[int] = mapped_column(primary_key=True)
    stage: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    round: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str] = mapped_column(CompressedText, deferred=True)


class ArtifactFile(OfJob):
    __tablename__ = "artifacts"

    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(ForeignKey("blobs.sha256"), index=True)


class Signer(InProject):
    """Has a secret, and for a while after a rotation the one before it."""

    __abstract__ = True

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    secret: Mapped[str] = mapped_column(EncryptedText)
    old_secret: Mapped[str | None] = mapped_column(EncryptedText)
    old_secret_until: Mapped[datetime | None]
    created_at: Mapped[datetime] = mapped_column(default=now)


class Subscription(Signer):
    __tablename__ = "subscriptions"

    url: Mapped[str] = mapped_column(EncryptedText)
    statuses: Mapped[list[Any]]
    active: Mapped[bool] = mapped_column(default=True)


class BackgroundTask(Work):
    """Work that waits on another server."""

    __abstract__ = True

    status: Mapped[str] = mapped_column(default="queued")
    lane: Mapped[str]
    """Names that server. One lane gets only some of a worker's threads."""
    due_at: Mapped[datetime | None] = mapped_column(default=now)
    """None once it has ended."""
    begun_at: Mapped[datetime] = mapped_column(default=now)
    failures: Mapped[int] = mapped_column(default=0)
    """Counts from `begun_at`, which sending it again by hand resets."""
    tries: Mapped[list[Any]] = mapped_column(default=list)


class Callback(BackgroundTask):
    __tablename__ = "callbacks"
    __table_args__ = (Index(None, "status", "due_at"),)

    job_id: Mapped[str] = mapped_column(index=True)
    """No foreign key: a job that is deleted just after its end is still told of."""
    subscription_id: Mapped[str | None] = mapped_column(
        ForeignKey("subscriptions.id", ondelete="CASCADE"), index=True
    )
    delivery_id: Mapped[str | None] = mapped_column(index=True)
    """Set if this goes back to a hook's sender, in that sender's own form."""
    url: Mapped[str] = mapped_column(EncryptedText)
    secret: Mapped[str | None] = mapped_column(EncryptedText)
    """A job's own. A subscription's is read at each attempt, so a rotation takes effect."""
    event: Mapped[dict[str, Any]]


class Hook(Signer):
    __tablename__ = "hooks"

    kind: Mapped[str]
    settings: Mapped[dict[str, Any]] = mapped_column(EncryptedJson)
    """A `HookSettings`, with its tokens."""
    refusals: Mapped[int] = mapped_column(default=0, server_default="0")
    """Counts the deliveries that could not prove their sender, since the secret last changed."""
    refusal: Mapped[str | None]
    refused_at: Mapped[datetime | None]


class Delivery(BackgroundTask):
    __tablename__ = "deliveries"
    __table_args__ = (
        Index(None, "status", "due_at"),
        Index(None, "hook_id", "id"),
        UniqueConstraint("hook_id", "key"),
    )

    hook_id: Mapped[str] = mapped_column(ForeignKey("hooks.id", ondelete="CASCADE"))
    key: Mapped[str | None]
    """The same for a repeat of the delivery."""
    subject: Mapped[str | None]
    reason: Mapped[str | None]
    body: Mapped[bytes] = mapped_column(EncryptedBytes, deferred=True)


class Download(BackgroundTask):
    """Brings an upload its file."""

    __tablename__ = "downloads"
    __table_args__ = (Index(None, "status", "due_at"),)

    upload_id: Mapped[str] = mapped_column(ForeignKey("uploads.id", ondelete="CASCADE"), index=True)
    delivery_id: Mapped[str | None] = mapped_column(
        ForeignKey("deliveries.id", ondelete="SET NULL"), index=True
    )
    url: Mapped[str] = mapped_column(EncryptedText)
    sha256: Mapped[str | None]
    """What the sender announced."""


BLOB_USERS = [
    key.parent
    for table in Table.metadata.sorted_tables
    for key in table.foreign_keys
    if key.column.table is Blob.__table__ and table is not BlobHold.__table__
]
"""The columns by which a project's rows refer to blobs."""
