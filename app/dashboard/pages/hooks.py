"""Inbound hooks, and what they have received."""

from __future__ import annotations

import json
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.callbacks import service as callbacks
from app.dashboard import access, rotations
from app.dashboard.access import TheViewer, Viewer
from app.dashboard.forms import Form, Posted
from app.dashboard.once import Done, once
from app.dashboard.replies import page_links, render
from app.hooks import service
from app.hooks.schemas import MOST_REFUSALS, DeliveryFilter, Hook, NewHook
from app.jobs import service as jobs
from app.keys import service as keys
from app.senders import KINDS
from app.senders.configuration import HookSettings
from app.storage import tables
from app.storage.backend import Backend
from app.web.dependencies import BaseUrl, TheBackend

router = APIRouter()

_LINES = ("project", "kind", "name", "secret", "endpoint", "token", "pattern")
_FIELDS = (*_LINES, "spec")
_JOBS_SHOWN = 100


@router.get("/hooks")
def list_hooks(request: Request, backend: TheBackend, viewer: TheViewer, base: BaseUrl) -> Response:
    hooks = [Hook.of(row, base) for row in service.hooks(backend, viewer.caller)]
    subscriptions = callbacks.subscriptions(backend, viewer.caller)
    return render(request, "webhooks/index.html", hooks=hooks, subscriptions=subscriptions)


@router.get("/hooks/new", dependencies=[access.FOR_ADMINS])
def describe_hook(request: Request, backend: TheBackend, viewer: TheViewer) -> Response:
    return _new_hook_page(request, backend, viewer, Form({"project": viewer.caller.project}))


@router.post("/hooks/new")
def create_hook(request: Request, backend: TheBackend, viewer: TheViewer, form: Posted) -> Response:
    def create() -> Done:
        fields = form.document("more", _FIELDS) | form.given(*_LINES)
        wanted = NewHook.model_validate(fields | {"spec": form.document("spec")})
        hook = service.create(backend, viewer.caller, wanted)
        return Done(f"/hooks/{hook.id}", "The hook has been created. Give its URL to the sender.")

    with form.checked(_FIELDS, "more"):
        return once(request, form, create)
    return _new_hook_page(request, backend, viewer, form)


@router.get("/hooks/{hook_id}")
def show_hook(
    request: Request, hook_id: str, backend: TheBackend, viewer: TheViewer, base: BaseUrl
) -> Response:
    return _hook_page(request, service.get(backend, viewer.caller, hook_id), base, Form())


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
    apply = partial(service.rotate, backend, viewer.caller, hook.id)
    done = rotations.rotate(request, form, hook, f"/hooks/{hook.id}", apply)
    return done or _hook_page(request, hook, base, form)


@router.post("/hooks/{hook_id}/delete")
def delete_hook(
    request: Request, hook_id: str, backend: TheBackend, viewer: TheViewer, form: Posted
) -> Response:
    def delete() -> Done:
        service.delete(backend, viewer.caller, hook_id)
        return Done("/hooks", "The hook has been deleted.")

    return once(request, form, delete)


@router.get("/deliveries")
def list_deliveries(
    request: Request,
    wanted: Annotated[DeliveryFilter, Query()],
    backend: TheBackend,
    viewer: TheViewer,
    base: BaseUrl,
) -> Response:
    page = service.deliveries(backend, viewer.caller, wanted)
    hooks = {row.id: Hook.of(row, base) for row in service.hooks(backend, viewer.caller)}
    refusing = [
        hook
        for hook in hooks.values()
        if hook.refused
        and wanted.hook in (None, hook.id)
        and wanted.project in (None, hook.project)
    ]
    about = {"hooks": hooks, "refusing": refusing, "most_refusals": MOST_REFUSALS}
    links = page_links(request, wanted, page.next)
    return render(request, "webhooks/deliveries.html", 200, deliveries=page.items, **about, **links)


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


@router.post("/deliveries/{delivery_id}/retry")
def send_again(
    request: Request, delivery_id: str, backend: TheBackend, viewer: TheViewer, form: Posted
) -> Response:
    def replay() -> Done:
        service.replay(backend, viewer.caller, delivery_id)
        return Done(f"/deliveries/{delivery_id}", "The delivery is being handled again.")

    return once(request, form, replay)


def _new_hook_page(request: Request, backend: Backend, viewer: Viewer, form: Form) -> Response:
    choices = {"kinds": list(KINDS), "projects": keys.projects(backend, viewer.caller)}
    return render(request, "webhooks/new_hook.html", form.status, form=form, **choices)


def _hook_page(request: Request, row: tables.Hook, base: str, form: Form) -> Response:
    hook, changeable = Hook.of(row, base), HookSettings.model_fields.keys() - {"name"}
    settings = hook.model_dump(mode="json", include=changeable, exclude_unset=True)
    return render(
        request,
        "webhooks/hook.html",
        form.status,
        hook=hook,
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
        form=form,
        overlaps=rotations.OVERLAPS,
        overlap=rotations.overlap_of(row),
        most_refusals=MOST_REFUSALS,
    )
