"""Keys, and the audit log."""

from __future__ import annotations

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.dashboard import access
from app.dashboard.access import TheViewer, Viewer
from app.dashboard.replies import go_to, page_links, render
from app.dashboard.typed_fields import Posted, Typed
from app.keys import service
from app.keys.schemas import AuditFilter, IssuedKey, NewKey
from app.storage.backend import Backend
from app.storage.clock import now
from app.web.dependencies import TheBackend
from app.web.problems import invalid

router = APIRouter()

_DAYS = {"30": "in 30 days", "90": "in 90 days", "365": "in a year", "never": "never"}


@router.get("/keys")
def list_keys(request: Request, backend: TheBackend, viewer: TheViewer) -> Response:
    return _keys_page(request, backend, viewer, Typed())


@router.post("/keys")
def create_key(request: Request, backend: TheBackend, viewer: TheViewer, form: Posted) -> Response:
    with form.checked(["project", "role", "days"], "name"):
        if (days := form.values.get("days")) not in _DAYS:
            raise invalid("days", "choose when it expires")
        until = None if days == "never" else now() + timedelta(days=int(str(days)))
        fields = form.given("project", "role", "name") | {"expires_at": until}
        issued = service.create(backend, viewer.caller, NewKey.model_validate(fields))
        return _keys_page(request, backend, viewer, Typed(), issued)
    return _keys_page(request, backend, viewer, form)


@router.post("/keys/{key_id}/revoke", dependencies=[access.CONFIRMED])
def revoke_key(key_id: str, backend: TheBackend, viewer: TheViewer) -> Response:
    service.revoke(backend, viewer.caller, key_id)
    return go_to("/keys")


@router.get("/audit")
def show_audit_log(
    request: Request,
    wanted: Annotated[AuditFilter, Query()],
    backend: TheBackend,
    viewer: TheViewer,
) -> Response:
    page = service.audit_page(backend, viewer.caller, wanted)
    names = {key.id: key.name for key in service.keys(backend, viewer.caller)}
    links = page_links("/audit", wanted, page.next)
    return render(request, "audit.html", entries=page.items, names=names, **links)


def _keys_page(
    request: Request, backend: Backend, viewer: Viewer, form: Typed, issued: IssuedKey | None = None
) -> Response:
    keys = [(key, service.is_valid(key)) for key in service.keys(backend, viewer.caller)]
    status = 422 if form.errors else 200
    return render(request, "keys.html", status, keys=keys, form=form, issued=issued, days=_DAYS)
