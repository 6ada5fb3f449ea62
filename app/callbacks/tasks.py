"""The worker's side of a callback: one attempt, and what follows from its reply."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import update
from sqlalchemy.orm import Session

from app import logs
from app.callbacks.outbox import with_links
from app.outgoing import urls
from app.outgoing.failures import RequestFailed
from app.senders.events import event_of
from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.background_tasks import Try
from app.storage.clock import now
from app.storage.leases import Lease
from app.storage.tables import Callback, Delivery, Subscription
from app.web import signatures

SECONDS = 15
RETRY_FOR = timedelta(days=1)
GONE = 410
_REPLY_BYTES = 16 * 1024
_REPLY_CHARACTERS = 1000


@dataclass(frozen=True)
class _Message:
    """All of the bodies must be taken for the callback to count as delivered."""

    url: str
    bodies: Sequence[bytes]
    headers: Mapping[str, str]
    secrets: Sequence[str]


def send(lease: Lease[Callback]) -> None:
    backend, callback, start = lease.backend, lease.peek(), now()
    try:
        status, text, wait = _post(backend, _message(backend, callback))
        # A registry's 404 says that the version has been deleted.
        final = (GONE, 404) if callback.delivery_id else (GONE,)
        attempt, again = Try.since(start, status, text), status not in final
    except RequestFailed as failure:
        attempt = Try.since(start, error=" ".join([failure.cause, *failure.hints]))
        again, wait = failure.transient, 0
    with lease.fenced() as (session, row):
        background_tasks.note(row, attempt)
        if attempt.status is not None and 200 <= attempt.status < 300:
            background_tasks.end(row, "succeeded")
        elif again and now() - row.begun_at < RETRY_FOR:
            background_tasks.put_off(row, backend.settings.retry_seconds, wait)
        else:
            background_tasks.end(row, "failed")
            if attempt.status == GONE and row.subscription_id:
                _switch_off(session, row.subscription_id)
    outcome = attempt.error or f"answered {attempt.status}"
    logs.job(row.job_id, f"callback to {row.lane}: {outcome}")


def _message(backend: Backend, callback: Callback) -> _Message:
    event = with_links(callback.event, backend.public_url())
    with backend.database.reading() as session:
        if callback.delivery_id:
            return _for_the_sender(session, callback.delivery_id, event["data"])
        secrets = [str(callback.secret)]
        if callback.subscription_id:
            secrets = signatures.valid_secrets(
                session.get_one(Subscription, callback.subscription_id)
            )
    body = json.dumps(event).encode()
    keys = [secret.removeprefix(signatures.PREFIX) for secret in secrets]
    return _Message(callback.url, [body], signatures.headers(secrets, callback.id, body), keys)


def _for_the_sender(session: Session, delivery_id: str, ending: dict[str, Any]) -> _Message:
    if session.get(Delivery, delivery_id) is None:
        raise RequestFailed("The hook has been deleted.")
    event = event_of(session, delivery_id)
    bodies = [json.dumps(body).encode() for body in event.write_back(ending)]
    headers, token = event.credentials(event.outcome_url), event.settings.token
    secrets = [headers["Authorization"], token.get_secret_value()] if token else []
    return _Message(event.outcome_url, bodies, headers, secrets)


def _post(backend: Backend, message: _Message) -> tuple[int, str, float]:
    url, headers = message.url, {"Content-Type": "application/json", **message.headers}
    for body in message.bodies:
        with backend.guard.open(url, seconds=SECONDS, headers=headers, body=body) as reply:
            try:
                text = reply.start(_REPLY_BYTES).decode(errors="replace")
            except Exception:  # the status is the answer, whatever becomes of the body
                text = ""
        if not reply.ok:
            break
    text = urls.without_secrets(text, url, message.secrets)[:_REPLY_CHARACTERS]
    return reply.status, text.replace("\0", ""), reply.retry_after


def _switch_off(session: Session, subscription_id: str) -> None:
    session.get_one(Subscription, subscription_id).active = False
    waiting = update(Callback).filter_by(subscription_id=subscription_id, status="queued")
    session.execute(waiting.values(status="cancelled", due_at=None))
