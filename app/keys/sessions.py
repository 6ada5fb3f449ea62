"""Tokens that stand for a caller in a browser: one-time links, and the sessions that they start."""

from __future__ import annotations

import secrets
from datetime import timedelta
from typing import Literal

from sqlalchemy import ColumnElement, delete, select

from app.keys import audit
from app.keys.callers import Caller, digest_of
from app.keys.keyring import Keyring
from app.storage.clock import now
from app.storage.database import Database
from app.storage.tables import SignIn

Kind = Literal["link", "session"]

LIFETIMES: dict[Kind, timedelta] = {"link": timedelta(hours=1), "session": timedelta(days=14)}


def issue(database: Database, caller: Caller, kind: Kind) -> str:
    token = secrets.token_urlsafe(32)
    row = SignIn(
        digest=digest_of(token),
        kind=kind,
        project=caller.project,
        key_digest=caller.key_digest,
        expires_at=now() + LIFETIMES[kind],
    )
    with database.writing(urgent=True) as session:
        session.execute(delete(SignIn).where(SignIn.expires_at <= now()))
        session.add(row)
        if kind == "session":
            audit.add(session, caller, "dashboard.sign_in", caller.project)
    return token


def link(database: Database, caller: Caller, base_url: str) -> str:
    return f"{base_url}/login?token={issue(database, caller, 'link')}"


def caller_of(database: Database, keyring: Keyring, token: str) -> Caller | None:
    """Who a session acts as. The key is looked up each time, so the session ends with it."""
    with database.reading() as session:
        key_digest = session.scalar(select(SignIn.key_digest).where(_valid(token, "session")))
    return keyring.find(key_digest) if key_digest else None


def spend(database: Database, keyring: Keyring, token: str, kind: Kind) -> Caller | None:
    """Ends a token, and gives the caller that it stood for. Of two at once, one gets None."""
    removal = delete(SignIn).where(_valid(token, kind)).returning(SignIn.key_digest)
    with database.writing(urgent=True) as session:
        key_digest = session.scalar(removal)
    return keyring.find(key_digest) if key_digest else None


def _valid(token: str, kind: Kind) -> ColumnElement[bool]:
    return (SignIn.digest == digest_of(token)) & (SignIn.kind == kind) & (SignIn.expires_at > now())
