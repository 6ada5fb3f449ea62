"""Inbound hooks, and what they have received."""

from __future__ import annotations

import json
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.callbacks import service as callbacks
from app.dashboard import access
from app.dashboard.access import TheViewer
from app.dashboard.replies import go_to, page_links, render
from app.dashboard.typed_fields import OVERLAPS, Posted, Typed
from app.hooks import service
from app.hooks.schemas import DeliveryFilter, Hook, NewHook
from app.jobs import service as jobs
from app.senders import KINDS
from app.storage import tables
from app.web.dependencies import BaseUrl, TheBackend

router = APIRouter()

_LINES = ("kind", "name", "secret", "endpoint", "token", "pattern")
_JOBS_SHOWN = 100


@router.get("/hooks")
def list_hooks(request: Request, backend: TheBackend, viewer: TheViewer, base: BaseUrl) -> Response:
    hooks = [Hook.of(row, base) for row in service.hooks(backend, viewer.caller)]
    subscriptions = callbacks.subscriptions(backend, viewer.caller)
    return render(request, "webhooks/index.html", hooks=hooks, subscriptions=subscriptions)


@router.get("/hooks/new", dependencies=[access.FOR_ADMINS])
def describe_hook(request: Request) -> Response:
    return render(request, "webhooks/new_hook.html", form=Typed(), kinds=list(KINDS))


@router.post("/hooks/new")
def create_hook(request: Request, backend: TheBackend, viewer: TheViewer, form: Posted) -> Response:
    with form.checked([*_LINES, "spec"], "more"):
        fields = form.document("more") | form.given(*_LINES) | {"spec": form.document("spec")}
        hook = service.create(backend, viewer.caller, NewHook.model_validate(fields))
        return go_to(f"/hooks/{hook.id}")
    return render(request, "webhooks/new_hook.html", 422, form=form, kinds=list(KINDS))


@router.get("/hooks/{hook_id}")
def show_hook(
    request: Request, hook_id: str, backend: TheBackend, viewer: TheViewer, base: BaseUrl
) -> Response:
    return _hook_page(request, service.get(backend, viewer.caller, hook_id), base, Typed())


@router.post("/hooks/{hook_id}/secret")
def rotate_secret(
    request: Request,
    hook_id: str,
    backend: TheBackend,
    viewer: TheViewer,
    base: BaseUrl,
    form: Posted,
) -> Response:
    hook = service.get(backend, viewer.caller, hook_id)
    with form.checked([], "secret"):
        service.rotate(backend, viewer.caller, hook.id, form.rotation())
        return go_to(f"/hooks/{hook.id}")
    return _hook_page(request, hook, base, form)


@router.post("/hooks/{hook_id}/delete", dependencies=[access.CONFIRMED])
def delete_hook(hook_id: str, backend: TheBackend, viewer: TheViewer) -> Response:
    service.delete(backend, viewer.caller, hook_id)
    return go_to("/hooks")


@router.get("/deliveries")
def list_deliveries(
    request: Request,
    wanted: Annotated[DeliveryFilter, Query()],
    backend: TheBackend,
    viewer: TheViewer,
) -> Response:
    page = service.deliveries(backend, viewer.caller, wanted)
    names = {h.id: h.settings["name"] or h.kind for h in service.hooks(backend, viewer.caller)}
    links = page_links("/deliveries", wanted, page.next)
    return render(request, "webhooks/deliveries.html", deliveries=page.items, names=names, **links)


@router.get("/deliveries/{delivery_id}")
def show_delivery(
    request: Request, delivery_id: str, backend: TheBackend, viewer: TheViewer, base: BaseUrl
) -> Response:
    delivery = service.delivery(backend, viewer.caller, delivery_id)
    return render(
        request,
        "webhooks/delivery.html",
        delivery=delivery,
        hook=Hook.of(service.get(backend, viewer.caller, delivery.hook_id), base),
        jobs=[jobs.get(backend, job_id) for job_id in delivery.jobs[-_JOBS_SHOWN:]],
    )


@router.post("/deliveries/{delivery_id}/retry", dependencies=[access.CONFIRMED])
def send_again(delivery_id: str, backend: TheBackend, viewer: TheViewer) -> Response:
    service.replay(backend, viewer.caller, delivery_id)
    return go_to(f"/deliveries/{delivery_id}")


def _hook_page(request: Request, row: tables.Hook, base: str, form: Typed) -> Response:
    hook = Hook.of(row, base)
    own = {"id", "kind", "url", "name", "hidden", "old_secret_until", "created_at"}
    settings = hook.model_dump(mode="json", exclude=own, exclude_unset=True)
    return render(
        request,
        "webhooks/hook.html",
        422 if form.errors else 200,
        hook=hook,
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
        form=form,
        overlaps=OVERLAPS,
    )
