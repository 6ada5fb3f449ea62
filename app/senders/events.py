"""From a stored delivery back to its event."""

from __future__ import annotations

from sqlalchemy.orm import Session

from app.senders import KINDS
from app.senders.base import Event
from app.senders.configuration import HookSettings
from app.storage.tables import Delivery, Hook


def event_of(session: Session, delivery_id: str) -> Event:
    """Reads a stored delivery again, with the hook's settings as they are now."""
    delivery = session.get_one(Delivery, delivery_id)
    hook = session.get_one(Hook, delivery.hook_id)
    return KINDS[hook.kind].read(HookSettings.of(hook), delivery.body)


def outcome_url(session: Session, delivery_id: str | None) -> str | None:
    """Where the sender wants to hear how the delivery's job ended, if it does."""
    if delivery_id is None or (delivery := session.get(Delivery, delivery_id)) is None:
        return None
    if not KINDS[session.get_one(Hook, delivery.hook_id).kind].WRITES_BACK:
        return None
    return event_of(session, delivery_id).outcome_url
