"""Signing in, by a one-time link or by a key, and signing out.

`app.keys.sessions` says how long a link and a session last. A session also ends with its key.
"""

from __future__ import annotations

import re
import secrets
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from app.dashboard import access
from app.dashboard.access import AnyViewer, TheViewer
from app.dashboard.forms import Form, Posted
from app.dashboard.replies import go_to, render
from app.keys import sessions
from app.keys.callers import Caller
from app.keys.gate import TheKeyring, address_of
from app.storage.backend import Backend
from app.web.dependencies import TheBackend

router = APIRouter()

_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/login")
def show_sign_in(
    request: Request,
    backend: TheBackend,
    keyring: TheKeyring,
    viewer: AnyViewer,
    token: str = "",
    wanted: Annotated[str, Query(alias="next")] = "",
) -> Response:
    if token and (caller := sessions.spend(backend.database, keyring, token, "link")):
        return _start(request, backend, caller, wanted)
    if viewer:
        return go_to(request, _own(wanted))
    return _form(request, wanted, spent=bool(token))


@router.post("/login")
def sign_in(
    request: Request,
    backend: TheBackend,
    keyring: TheKeyring,
    form: Annotated[dict[str, str], Depends(access.small_form)],
) -> Response:
    access.check_csrf(request.cookies.get(access.cookie_name(request, "form")), form.get("csrf"))
    if caller := keyring.sign_in(form.get("key", "").strip(), address_of(request)):
        return _start(request, backend, caller, form.get("next", ""))
    return _form(request, form.get("next", ""), error="this key is not valid")


@router.post("/logout")
def sign_out(
    request: Request, backend: TheBackend, keyring: TheKeyring, viewer: TheViewer, _: Posted
) -> Response:
    sessions.spend(backend.database, keyring, viewer.token, "session")
    response = go_to(request, "/login")
    access.set_cookie(request, response, "session", None)
    return response


def _form(request: Request, wanted: str, error: str = "", *, spent: bool = False) -> Response:
    """With no session yet, the form is tied to a cookie of its own."""
    cookie = request.cookies.get(access.cookie_name(request, "form")) or secrets.token_urlsafe(32)
    status, csrf = 401 if error or spent else 200, access.csrf_of(cookie)
    form = Form({"next": wanted}, {"key": error} if error else {})
    lifetimes = {
        "link_minutes": int(sessions.LIFETIMES["link"].total_seconds()) // 60,
        "session_days": sessions.LIFETIMES["session"].days,
    }
    response = render(
        request, "login.html", status, token=csrf, form=form, spent=spent, **lifetimes
    )
    access.set_cookie(request, response, "form", cookie)
    return response


def _start(request: Request, backend: Backend, caller: Caller, wanted: str) -> Response:
    response = go_to(request, _own(wanted))
    token = sessions.issue(
        backend.database, replace(caller, address=address_of(request)), "session"
    )
    access.set_cookie(request, response, "session", token)
    return response


def _own(wanted: str) -> str:
    return wanted if _OWN_PATH.fullmatch(wanted) else "/"
