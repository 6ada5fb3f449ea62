"""Turns a key into the caller that it stands for, within the limits on requests and on guesses."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from ipaddress import IPv6Address, IPv6Network
from typing import cast

from sqlalchemy import select, update

from app.keys.callers import Caller, Role, digest_of, operator
from app.keys.rates import Rate
from app.keys.service import is_valid
from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.outages import OUTAGES
from app.storage.tables import Key

log = logging.getLogger(__name__)

_USE_NOTED_EVERY = timedelta(minutes=10)


class Keyring:
    """Keys are looked up by their hash, so the time that it takes tells nothing about one."""

    def __init__(self, backend: Backend, admin_key: str) -> None:
        self._database, self._operator = backend.database, operator(admin_key)
        self._operators_places: set[str] = set()
        most, wrong = backend.settings.max_requests, backend.settings.max_failed_sign_ins
        self.requests = Rate(
            most, 60, f"Past the limit of {most:,} requests a minute (MODELKILN_MAX_REQUESTS)."
        )
        self._failures = Rate(
            wrong,
            600,
            f"Past the limit of {wrong:,} wrong keys from one address in 10 minutes "
            "(MODELKILN_MAX_FAILED_SIGN_INS).",
        )

    def find(self, key_digest: str) -> Caller | None:
        if key_digest == self._operator.key_digest:
            return self._operator
        with self._database.reading() as session:
            key = session.scalar(select(Key).filter_by(digest=key_digest))
        if key is None or not is_valid(key):
            return None
        if key.used_at is None or key.used_at < now() - _USE_NOTED_EVERY:
            with suppress(*OUTAGES), self._database.writing() as session:
                session.execute(update(Key).filter_by(id=key.id).values(used_at=now()))
        return Caller(key.project, key_digest, cast("Role", key.role), key.id)

    def sign_in(self, key: str, address: str | None) -> Caller | None:
        """Wrong keys lock an address out, but not its neighbours behind the same router.

        The keys that we make cannot be guessed, and always work. The operator's may be a poor one,
        so it works from a locked address only if it has worked there before.
        """
        caller, place = self.find(digest_of(key)), _place(address)
        if caller is None:
            self._failures.take(place)
            log.warning("Refused a key from %s.", address)
        elif caller.is_operator and place not in self._operators_places:
            self._failures.check(place)
            self._operators_places.add(place)
        return caller

    def admit(self, caller: Caller, address: str | None) -> Caller:
        """Counts one request."""
        if not caller.is_operator:
            self.requests.take(caller.actor)
        return replace(caller, address=address)


def _place(address: str | None) -> str:
    """One machine commonly has a whole /64 of IPv6."""
    with suppress(ValueError):
        if (six := IPv6Address(address)).ipv4_mapped is None:
            return str(IPv6Network((int(six), 64), strict=False))
    return str(address)
