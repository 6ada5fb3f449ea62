"""The keys, and the forms that make and revoke one."""

from __future__ import annotations

from datetime import timedelta

from fastapi import APIRouter, Request, Response

from app.dashboard.access import TheViewer, Viewer
from app.dashboard.forms import Form, Posted
from app.dashboard.once import Done, fingerprint, once
from app.dashboard.replies import link, render
from app.keys import service
from app.keys.schemas import IssuedKey, NewKey
from app.storage.backend import Backend
from app.storage.clock import now
from app.web.dependencies import TheBackend
from app.web.problems import invalid

router = APIRouter()

_DAYS = {"30": "in 30 days", "90": "in 90 days", "365": "in a year", "never": "never"}
_SHOWN_FOR_MINUTES = 10


@router.get("/keys")
def list_keys(request: Request, backend: TheBackend, viewer: TheViewer, new: str = "") -> Response:
    secret, issued = _secret(viewer, new), None
    key = service.with_secret(backend, secret) if new else None
    if (
        key
        and service.is_valid(key)
        and now() - key.created_at < timedelta(minutes=_SHOWN_FOR_MINUTES)
    ):
        issued = IssuedKey(**key.model_dump(), key=secret)
    form = Form({"project": viewer.caller.project, "role": "submit", "days": "90"})
    return _keys_page(request, backend, viewer, form, issued)


@router.post("/keys")
def create_key(request: Request, backend: TheBackend, viewer: TheViewer, form: Posted) -> Response:
    def create() -> Done:
        if (days := form.shown("days")) not in _DAYS:
            raise invalid("days", "choose when it expires")
        until = None if days == "never" else now() + timedelta(days=int(days))
        wanted = NewKey.model_validate(
            form.given("project", "role", "name") | {"expires_at": until}
        )
        seed = fingerprint(request, form)
        service.create(backend, viewer.caller, wanted, _secret(viewer, seed))
        return Done(link("/keys", new=seed))

    with form.checked(["name", "project", "role", "days"]):
        return once(request, form, create)
    return _keys_page(request, backend, viewer, form)


@router.post("/keys/{key_id}/revoke")
def revoke_key(
    request: Request, key_id: str, backend: TheBackend, viewer: TheViewer, form: Posted
) -> Response:
    def revoke() -> Done:
        service.revoke(backend, viewer.caller, key_id)
        return Done("/keys", "The key has been revoked.")

    return once(request, form, revoke)


def _secret(viewer: Viewer, seed: str) -> str:
    """Derived from the session, so that a reload can show it although it is stored nowhere."""
    return f"mk_{viewer.signature(f'key {seed}')}"


def _keys_page(
    request: Request, backend: Backend, viewer: Viewer, form: Form, issued: IssuedKey | None = None
) -> Response:
    keys = [(key, service.is_valid(key)) for key in service.keys(backend, viewer.caller)]
    about = {"issued": issued, "days": _DAYS, "minutes": _SHOWN_FOR_MINUTES}
    return render(request, "keys.html", form.status, keys=keys, form=form, **about)
