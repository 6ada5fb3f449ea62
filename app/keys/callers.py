"""Turns a request's key into the caller that it stands for."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy import ColumnElement, select, true
from sqlalchemy.orm import Session

from app.problems import ApiError
from app.tables import DEFAULT_PROJECT, InProject

_Row = TypeVar("_Row", bound=InProject)

_bearer = HTTPBearer(auto_error=False, scheme_name="key")


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Caller:
    project: str
    """Where what it submits goes."""
    key_digest: str
    spans_projects: bool = False


def operator(admin_key: str) -> Caller:
    return Caller(DEFAULT_PROJECT, digest_of(admin_key), spans_projects=True)


def within_reach(table: type[InProject], caller: Caller | None) -> ColumnElement[bool]:
    """The rows that the caller may know of. With no caller, all of them."""
    return true() if caller is None or caller.spans_projects else table.project == caller.project


def owned(session: Session, table: type[_Row], row_id: str, caller: Caller | None) -> _Row:
    """A session that writes gets the row's lock too."""
    query = select(table).filter_by(id=row_id).where(within_reach(table, caller))
    if (
        row := session.scalar(query.with_for_update() if session.info.get("writes") else query)
    ) is None:
        raise ApiError(404, f"There is no such {table.__name__.lower()}.")
    return row


class Keyring:
    """Keys are looked up by their hash, so the time that it takes tells nothing about one."""

    def __init__(self, *callers: Caller) -> None:
        self._callers = {caller.key_digest: caller for caller in callers}

    def find(self, key_digest: str) -> Caller | None:
        return self._callers.get(key_digest)


async def _keyring(request: Request) -> Keyring:
    keyring: Keyring = request.app.state.keyring
    return keyring


TheKeyring = Annotated[Keyring, Depends(_keyring)]


async def authenticate(
    keyring: TheKeyring, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Caller:
    if given is None or (caller := keyring.find(digest_of(given.credentials))) is None:
        detail = "The key is not valid." if given else "Send the header Authorization: Bearer KEY."
        raise ApiError(401, detail, headers={"WWW-Authenticate": "Bearer"})
    return caller


TheCaller = Annotated[Caller, Depends(authenticate)]
