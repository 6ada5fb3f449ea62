"""The admin's side of hooks and their deliveries."""

from __future__ import annotations

from datetime import datetime

from sqlalchemy import select

from app.hooks import schemas
from app.hooks.deliveries import start_over
from app.keys import audit
from app.keys.callers import Caller, newest_first, owned, project_for, within_reach
from app.pools.offer import Offer
from app.senders import KINDS
from app.senders.configuration import HookSettings
from app.storage.backend import Backend
from app.storage.tables import Delivery, Download, Hook, Job
from app.web.problems import ApiError, invalid
from app.web.signatures import Rotation


def create(backend: Backend, caller: Caller, wanted: schemas.NewHook) -> Hook:
    secret = wanted.secret.get_secret_value()
    KINDS[wanted.kind].check_secret(secret)
    _check(backend, wanted.kind, wanted)
    with backend.database.writing() as session:
        project = project_for(session, caller, wanted.project)
        hook = Hook(project=project, kind=wanted.kind, secret=secret, settings=wanted.revealed())
        session.add(hook)
        audit.note(session, caller, "create", hook)
    return hook


def change(backend: Backend, caller: Caller, hook_id: str, changes: HookSettings) -> Hook:
    """Replaces the settings that `changes` names. One that is null is removed."""
    named = changes.model_fields_set
    with backend.database.writing() as session:
        hook = owned(session, Hook, hook_id, caller)
        old = HookSettings.of(hook)
        new = old.model_copy(update={name: getattr(changes, name) for name in named})
        # Otherwise a token could be read back, by pointing the hook at a server of one's own.
        if old.token and new.endpoint != old.endpoint and "token" not in named:
            raise invalid("token", "must be given again when the endpoint changes")
        _check(backend, hook.kind, new)
        hook.settings = new.revealed()
        audit.note(session, caller, "change", hook)
    return hook


def _check(backend: Backend, kind: str, settings: HookSettings) -> None:
    KINDS[kind].check_settings(settings)
    with backend.database.reading() as session:
        Offer(session).require_served(settings.spec, "spec.")
    addresses = {
        "endpoint": settings.endpoint,
        "s3.endpoint": settings.s3.endpoint if settings.s3 else None,
        "spec.callback.url": settings.spec.callback.url if settings.spec.callback else None,
    }
    for field, url in addresses.items():
        if url and (objection := backend.guard.policy.objection(url)):
            raise invalid(field, objection)


def rotate(backend: Backend, caller: Caller, hook_id: str, rotation: Rotation) -> Hook:
    with backend.database.writing() as session:
        hook = owned(session, Hook, hook_id, caller)
        KINDS[hook.kind].check_secret(rotation.secret.get_secret_value())
        if rotation.secret.get_secret_value() != hook.secret:
            hook.refusals, hook.refusal, hook.refused_at = 0, None, None
        rotation.apply(hook)
        audit.note(session, caller, "rotate", hook)
    return hook


def hooks(backend: Backend, caller: Caller) -> list[Hook]:
    query = select(Hook).where(within_reach(Hook, caller)).order_by(Hook.id.desc())
    with backend.database.reading() as session:
        return list(session.scalars(query))


def get(backend: Backend, caller: Caller, hook_id: str) -> Hook:
    with backend.database.reading() as session:
        return owned(session, Hook, hook_id, caller)


def delete(backend: Backend, caller: Caller, hook_id: str) -> None:
    with backend.database.writing(urgent=True) as session:
        audit.note(session, caller, "delete", hook := owned(session, Hook, hook_id, caller))
        session.delete(hook)


def deliveries(
    backend: Backend, caller: Caller, wanted: schemas.DeliveryFilter
) -> schemas.DeliveryPage:
    equal = {"project": wanted.project, "hook_id": wanted.hook, "status": wanted.status}
    rows, cursor = newest_first(backend, Delivery, caller, wanted, **equal)
    items = [schemas.DeliverySummary.model_validate(row) for row in rows]
    return schemas.DeliveryPage(items=items, next=cursor)


def delivery(backend: Backend, caller: Caller, delivery_id: str) -> schemas.Delivery:
    with backend.database.reading() as session:
        found = schemas.Delivery.model_validate(owned(session, Delivery, delivery_id, caller))
        rows = session.scalars(select(Download).filter_by(delivery_id=found.id).order_by("id"))
        found.downloads = [schemas.Download.model_validate(row) for row in rows]
    found.jobs = jobs_of(backend, delivery_id)
    return found


def jobs_of(backend: Backend, delivery_id: str, since: datetime | None = None) -> list[str]:
    query = select(Job.id).filter_by(delivery_id=delivery_id).order_by(Job.id)
    query = query.where(Job.created_at >= since) if since else query
    with backend.database.reading() as session:
        return list(session.scalars(query))


def replay(backend: Backend, caller: Caller, delivery_id: str) -> None:
    with backend.database.writing() as session:
        row = owned(session, Delivery, delivery_id, caller)
        if row.status == "running":
            raise ApiError(409, "A worker has the delivery right now.")
        start_over(row)
        audit.note(session, caller, "retry", row)
