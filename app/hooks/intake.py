"""Takes a delivery: proves it, stores it once, and asks no other server."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from anyio import CapacityLimiter
from sqlalchemy import case, select, update
from sqlalchemy.orm import Session

from app.hooks import deliveries
from app.hooks.schemas import MOST_REFUSALS
from app.senders import KINDS
from app.senders.base import Ignored
from app.senders.configuration import HookSettings
from app.senders.proofs import unproved
from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.outages import OUTAGES
from app.storage.tables import Delivery, Hook
from app.web import signatures
from app.web.problems import ApiError
from modelkiln.contracts.parsing import SpecError

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 64
_REFUSALS_NOTED_EVERY = timedelta(minutes=1)


def prove(backend: Backend, hook_id: str, headers: Mapping[str, str], body: bytes) -> str | None:
    """Checks the delivery's signature, and returns the key that a repeat would have too."""
    with backend.database.reading() as session:
        hook = _hook(session, hook_id)
    try:
        proof = KINDS[hook.kind].verify(headers, body, signatures.valid_secrets(hook))
    except ApiError as error:
        log.warning("hook %s: refused a delivery. %s", hook.id, error.detail)
        _count_refusal(backend, hook, error.detail)
        raise
    return proof and hashlib.sha256(proof.encode()).hexdigest()


def _count_refusal(backend: Backend, hook: Hook, cause: str) -> None:
    """Anyone who knows the URL can cause one, so past the bound they are seldom written."""
    is_full = hook.refusals >= MOST_REFUSALS
    if is_full and hook.refused_at and now() - hook.refused_at < _REFUSALS_NOTED_EVERY:
        return
    count = case((Hook.refusals < MOST_REFUSALS, Hook.refusals + 1), else_=MOST_REFUSALS)
    noted = update(Hook).filter_by(id=hook.id).values(refusals=count, refusal=cause)
    with suppress(*OUTAGES), backend.database.writing() as session:
        session.execute(noted.values(refused_at=now()))


@dataclass
class _Arrival:
    hook_id: str
    key: str | None
    body: bytes
    outcome: tuple[Delivery, bool] | Exception | None = None


class Intake:
    """Stores all the deliveries that are waiting in one transaction.

    SQLite's writers do not queue but retry, so in a burst one each would starve some for seconds.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._waiting: deque[_Arrival] = deque()
        self.threads = CapacityLimiter(_MOST_AT_ONCE)
        """Apart from the API's own, which a burst must not use up."""

    def store(self, hook_id: str, key: str | None, body: bytes) -> tuple[Delivery, bool]:
        """Once it is committed, gives the delivery, and whether it had come before."""
        self._waiting.append(arrival := _Arrival(hook_id, key, body))
        with self._lock:
            while arrival.outcome is None:
                self._store_all([self._waiting.popleft() for _ in range(len(self._waiting))])
        if isinstance(arrival.outcome, Exception):
            raise arrival.outcome
        return arrival.outcome

    def _store_all(self, arrivals: list[_Arrival]) -> None:
        try:
            with self._backend.database.writing() as session:
                for arrival in arrivals:
                    try:
                        with session.begin_nested():
                            arrival.outcome = _store(self._backend, session, arrival)
                    except Exception as error:
                        arrival.outcome = error
        except Exception as error:
            for arrival in arrivals:
                arrival.outcome = error


def _store(
    backend: Backend, session: Session, arrival: _Arrival
) -> tuple[Delivery, bool] | SpecError:
    hook, key, fault = _hook(session, arrival.hook_id, lock=True), arrival.key, None
    repeats = select(Delivery).filter_by(hook_id=hook.id, key=key)
    if (delivery := session.scalar(repeats) if key else None) is None:
        session.add(
            delivery := Delivery(project=hook.project, hook_id=hook.id, lane=hook.id, key=key)
        )
    elif delivery.status == "failed":
        deliveries.start_over(delivery)
    else:
        return delivery, True
    delivery.body = arrival.body
    session.flush()
    try:
        _take(backend, session, hook, delivery)
    except Ignored as ignored:
        deliveries.close(delivery, "ignored", str(ignored))
    except SpecError as error:
        # Without its key, so that the sender can fix the body and use the same id.
        delivery.key, fault = None, error
        deliveries.close(delivery, "rejected", str(error))
    deliveries.say(delivery)
    return fault or (delivery, False)


def _hook(session: Session, hook_id: str, *, lock: bool = False) -> Hook:
    # This kind of lock lets a worker, which may hold the project's, write the hook's deliveries.
    how = {"key_share": True} if lock else None
    if (hook := session.get(Hook, hook_id, with_for_update=how)) is None:
        raise unproved("There is no hook at this address.")
    return hook


def _take(backend: Backend, session: Session, hook: Hook, delivery: Delivery) -> None:
    event = KINDS[hook.kind].read(HookSettings.of(hook), delivery.body)
    delivery.subject = event.name
    event.check_wanted()
    if not (event.NEEDS_LOOKUP or deliveries.joins_the_waiting(session, delivery)):
        deliveries.accept(backend, session, delivery, event.models(backend.guard))
