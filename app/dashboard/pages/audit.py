"""The audit log."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from app.dashboard.access import TheViewer
from app.dashboard.forms import Form
from app.dashboard.replies import page_links, render
from app.keys import service
from app.keys.schemas import AuditFilter, AuditPage
from app.web.dependencies import TheBackend

router = APIRouter()

_FILTERS = ("name", "actor", "action", "project", "subject", "cursor", "limit")
_VERBS = {
    "job": ("create", "cancel", "delete"),
    "upload": ("create", "delete"),
    "key": ("create", "revoke"),
    "hook": ("create", "change", "rotate", "delete"),
    "subscription": ("create", "rotate", "delete"),
    "delivery": ("retry",),
    "callback": ("retry",),
    "project": ("create",),
    "dashboard": ("sign_in",),
}
_PAGES = {
    "job": "jobs",
    "hook": "hooks",
    "subscription": "subscriptions",
    "delivery": "deliveries",
    "callback": "callbacks",
}


@router.get("/audit")
def show_audit_log(request: Request, backend: TheBackend, viewer: TheViewer) -> Response:
    form, caller = Form.of_query(request, *_FILTERS), viewer.caller
    wanted, page = AuditFilter.model_validate({}), AuditPage(items=[], next=None)
    with form.checked(_FILTERS):
        wanted = AuditFilter.model_validate(form.given(*_FILTERS))
        page = service.audit_page(backend, caller, wanted)
    keys = {key.id: f"{key.name or 'key'} ({key.id[-6:]})" for key in service.keys(backend, caller)}
    return render(
        request,
        "audit.html",
        form.status,
        form=form,
        entries=page.items,
        actors={"operator": "operator", "command line": "command line"} | keys,
        actions=[f"{kind}.{verb}" for kind, verbs in _VERBS.items() for verb in verbs],
        projects=service.projects(backend, caller),
        pages=_PAGES,
        **page_links(request, wanted, page.next),
    )
