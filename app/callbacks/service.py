"""The caller's side of subscriptions and callbacks."""

from __future__ import annotations

from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.callbacks import schemas
from app.keys import audit
from app.keys.callers import Caller, newest_first, owned, project_for, within_reach
from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.tables import Callback, Job, Subscription
from app.web import signatures
from app.web.problems import ApiError, invalid

CALLBACKS_KEPT_FOR = timedelta(days=30)


def subscribe(backend: Backend, caller: Caller, wanted: schemas.NewSubscription) -> Subscription:
    if objection := backend.guard.policy.objection(wanted.url):
        raise invalid("url", objection)
    with backend.database.writing() as session:
        project = project_for(session, caller, wanted.project)
        row = Subscription(project=project, statuses=wanted.statuses, **wanted.revealed())
        session.add(row)
        audit.note(session, caller, "create", row)
    return row


def subscriptions(backend: Backend, caller: Caller) -> list[schemas.Subscription]:
    query = select(Subscription).where(within_reach(Subscription, caller))
    with backend.database.reading() as session:
        rows = session.scalars(query.order_by(Subscription.id.desc()))
        return [schemas.Subscription.model_validate(row) for row in rows]


def subscription(backend: Backend, caller: Caller, subscription_id: str) -> Subscription:
    with backend.database.reading() as session:
        return owned(session, Subscription, subscription_id, caller)


def rotate(
    backend: Backend, caller: Caller, subscription_id: str, rotation: signatures.Rotation
) -> Subscription:
    signatures.check_standard(rotation.secret.get_secret_value())
    with backend.database.writing() as session:
        rotation.apply(row := owned(session, Subscription, subscription_id, caller))
        audit.note(session, caller, "rotate", row)
    return row


def unsubscribe(backend: Backend, caller: Caller, subscription_id: str) -> None:
    with backend.database.writing() as session:
        row = owned(session, Subscription, subscription_id, caller)
        audit.note(session, caller, "delete", row)
        session.delete(row)


def exist_for(session: Session, job: Job) -> bool:
    return session.scalar(select(Callback.id).filter_by(job_id=job.id).limit(1)) is not None


def page(backend: Backend, caller: Caller, wanted: schemas.CallbackFilter) -> schemas.CallbackPage:
    equal = {"job_id": wanted.job, "subscription_id": wanted.subscription, "status": wanted.status}
    rows, cursor = newest_first(backend, Callback, caller, wanted, project=wanted.project, **equal)
    items = [schemas.Callback.model_validate(row) for row in rows]
    return schemas.CallbackPage(items=items, next=cursor)


def get(backend: Backend, caller: Caller, callback_id: str) -> Callback:
    with backend.database.reading() as session:
        return owned(session, Callback, callback_id, caller)


def send_again(backend: Backend, caller: Caller, callback_id: str) -> Callback:
    """Queues the callback again, and switches on its subscription if a 410 had ended that."""
    with backend.database.writing() as session:
        callback = owned(session, Callback, callback_id, caller)
        if callback.status == "running":
            raise ApiError(409, "The callback is being sent right now.")
        background_tasks.start_over(callback)
        audit.note(session, caller, "retry", callback)
        if callback.subscription_id:
            session.get_one(Subscription, callback.subscription_id).active = True
    return callback
