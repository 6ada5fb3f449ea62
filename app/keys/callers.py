"""Turns a request's key into the caller that it stands for."""

from __future__ import annotations

import hmac
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from app.problems import ApiError
from app.tables import DEFAULT_PROJECT

_bearer = HTTPBearer(auto_error=False, scheme_name="key")


@dataclass(frozen=True)
class Caller:
    project: str
    """Where what it submits goes."""


async def authenticate(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Caller:
    expected: str = request.app.state.admin_key
    if given is None or not hmac.compare_digest(given.credentials.encode(), expected.encode()):
        detail = "The key is not valid." if given else "Send the header Authorization: Bearer KEY."
        raise ApiError(401, detail, headers={"WWW-Authenticate": "Bearer"})
    return Caller(DEFAULT_PROJECT)


TheCaller = Annotated[Caller, Depends(authenticate)]
