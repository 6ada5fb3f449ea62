"""What stands before every route that needs a key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from anyio import to_thread
from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from app.keys.callers import Caller, Role
from app.keys.keyring import Keyring
from app.web.dependencies import from_state
from app.web.problems import ApiError

_bearer = HTTPBearer(auto_error=False, scheme_name="key")


@dataclass(frozen=True)
class Needs:
    """The roles that a group of routes asks for."""

    to_read: Role
    to_change: Role

    def check(self, request: Request, caller: Caller) -> None:
        caller.require(self.to_read if request.method in ("GET", "HEAD") else self.to_change)


def address_of(request: Request) -> str | None:
    return request.client.host if request.client else None


def refused(detail: str = "The key is wrong, has expired or was revoked.") -> ApiError:
    return ApiError(401, detail, headers={"WWW-Authenticate": "Bearer"})


async def check_again(keyring: Keyring, caller: Caller) -> None:
    """After a wait, during which the key may have ended."""
    if await to_thread.run_sync(keyring.find, caller.key_digest) is None:
        raise refused()


TheKeyring = Annotated[Keyring, from_state("keyring")]


def _authenticate(
    request: Request,
    keyring: TheKeyring,
    given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
) -> Caller:
    if given is None:
        raise refused("Send the header Authorization: Bearer KEY.")
    if (caller := keyring.sign_in(given.credentials, address_of(request))) is None:
        raise refused()
    return keyring.admit(caller, address_of(request))


TheCaller = Annotated[Caller, Depends(_authenticate)]
