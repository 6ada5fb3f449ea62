"""Takes a delivery: proves it, stores it once, and asks no other server."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from app import errands, signing
from app.backend import Backend
from app.hooks import planning
from app.hooks.configuration import HookSettings
from app.hooks.senders import KINDS
from app.hooks.senders.base import Ignored
from app.hooks.senders.proofs import unproved
from app.problems import ApiError
from app.tables import Delivery, Hook
from modelkiln.contracts.parsing import SpecError

log = logging.getLogger(__name__)


def receive(
    backend: Backend, hook_id: str, headers: Mapping[str, str], body: bytes
) -> tuple[Delivery, bool]:
    """Gives the delivery, and whether it had come before."""
    with backend.database.reading() as session:
        hook = _hook(session, hook_id)
    try:
        proof = KINDS[hook.kind].verify(headers, body, signing.valid_secrets(hook))
    except ApiError as error:
        log.warning("hook %s: refused a delivery. %s", hook.id, error.detail)
        raise
    key, fault = hashlib.sha256(proof.encode()).hexdigest(), None
    with backend.database.writing() as session:
        hook = _hook(session, hook_id, lock=True)
        if earlier := session.scalar(select(Delivery).filter_by(hook_id=hook.id, key=key)):
            return earlier, True
        delivery = Delivery(project=hook.project, hook_id=hook.id, lane=hook.id, key=key, body=body)
        session.add(delivery)
        session.flush()
        try:
            _take(backend, session, hook, delivery)
        except Ignored as ignored:
            planning.close(delivery, "ignored", str(ignored))
        except SpecError as error:
            # Without its key, so that the sender can mend the body and use the same id.
            delivery.key, fault = None, error
            planning.close(delivery, "rejected", str(error))
    planning.say(delivery)
    if fault:
        raise fault
    return delivery, False


def _hook(session: Session, hook_id: str, *, lock: bool = False) -> Hook:
    if (hook := session.get(Hook, hook_id, with_for_update=lock)) is None:
        raise unproved("There is no hook at this address.")
    return hook


def _take(backend: Backend, session: Session, hook: Hook, delivery: Delivery) -> None:
    event = KINDS[hook.kind].read(HookSettings.of(hook), delivery.body)
    delivery.subject = event.name
    event.check_wanted()
    if not event.NEEDS_LOOKUP:
        planning.add_jobs(session, delivery, event.models(backend.guard))
        errands.end(delivery, "accepted")
