"""Who is looking at a page, what they may see, and whether a form is really theirs.

A page is opened only by the session's cookie, of which the database holds only a hash. The cookie
does not open `/v1`, and a bearer key does not open a page. Each form carries a token that is tied
to the session, and a post from another origin is refused.
"""

from __future__ import annotations

import hmac
import re
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, Request, Response

from app.jobs import service
from app.keys import sessions
from app.keys.callers import Caller
from app.keys.gate import Needs, TheKeyring, address_of
from app.storage.tables import Job
from app.web.dependencies import TheBackend
from app.web.problems import ApiError

_STALE_FORM = "The form is out of date, or came from another site. Load its page and try again."


@dataclass(frozen=True)
class Viewer:
    caller: Caller
    token: str

    @property
    def csrf(self) -> str:
        return csrf_of(self.token)

    def signature(self, text: str) -> str:
        """Only this session can make it, since the database has only a hash of the token."""
        message = f"signed {text}".encode(errors="replace")
        return hmac.new(self.token.encode(errors="replace"), message, "sha256").hexdigest()


def csrf_of(cookie: str) -> str:
    return hmac.new(cookie.encode(errors="replace"), b"csrf", "sha256").hexdigest()


def root_of(request: Request) -> str:
    """Gives what each of the dashboard's addresses starts with."""
    return str(request.app.state.backend.settings.path_prefix)


def cookie_name(request: Request, purpose: str = "session") -> str:
    """Two services on one host, at two ports or paths, would otherwise sign each other out."""
    port = request.headers.get("host", "").rpartition(":")[2]
    name = f"modelkiln_{purpose}" + (f"_{port}" if port.isascii() and port.isdigit() else "")
    return name + re.sub(r"\W", "_", root_of(request))


def set_cookie(request: Request, response: Response, purpose: str, value: str | None) -> None:
    """Sets one of the dashboard's cookies, or deletes it if `value` is None.

    It is marked `Secure` if MODELKILN_PUBLIC_URL starts with `https`, or if the request came by
    HTTPS, which a trusted proxy says in `X-Forwarded-Proto`.
    """
    public_url = request.app.state.backend.settings.public_url or ""
    response.set_cookie(
        cookie_name(request, purpose),
        value or "",
        max_age=int(sessions.LIFETIMES["session"].total_seconds()) if value else 0,
        path=root_of(request) or "/",
        httponly=True,
        samesite="lax",  # "strict" would sign out whoever follows a link to a job from a chat
        secure=request.url.scheme == "https" or public_url.lower().startswith("https:"),
    )


def recognise(request: Request, backend: TheBackend, keyring: TheKeyring) -> Viewer | None:
    request.state.viewer = None
    # The browser's own word, which also covers another port of this host. SameSite does not.
    origin = request.headers.get("sec-fetch-site", "same-origin")
    if request.method == "POST" and origin != "same-origin":
        raise ApiError(403, _STALE_FORM)
    token = request.cookies.get(cookie_name(request))
    if token and (caller := sessions.caller_of(backend.database, keyring, token)):
        viewer = request.state.viewer = Viewer(keyring.admit(caller, address_of(request)), token)
        return viewer
    return None


AnyViewer = Annotated[Viewer | None, Depends(recognise)]


async def admit(viewer: AnyViewer) -> Viewer:
    if viewer is None:
        raise ApiError(
            401, "You are signed out. Sign in again in another tab, and then reload this page."
        )
    return viewer


TheViewer = Annotated[Viewer, Depends(admit)]


def guard(needs: Needs) -> Any:
    async def check(request: Request, viewer: TheViewer) -> None:
        needs.check(request, viewer.caller)

    return Depends(check)


FOR_ADMINS = guard(Needs("admin", "admin"))


def check_csrf(cookie: str | None, given: str | None) -> None:
    sent = (given or "").encode(errors="replace")
    if not (cookie and hmac.compare_digest(csrf_of(cookie).encode(), sent)):
        raise ApiError(403, _STALE_FORM)


async def small_form(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


def _job(job_id: str, backend: TheBackend, viewer: TheViewer) -> Job:
    return service.get(backend, job_id, viewer.caller)


TheJob = Annotated[Job, Depends(_job)]
"""The job that the address names. One outside the caller's project is not found."""
