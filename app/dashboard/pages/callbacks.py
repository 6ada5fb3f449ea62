"""Subscriptions, and the callbacks that have been sent."""

from __future__ import annotations

import json
from functools import partial
from typing import Annotated, get_args

from fastapi import APIRouter, Query, Request, Response

from app.callbacks import service
from app.callbacks.outbox import with_links
from app.callbacks.schemas import Callback, CallbackFilter, Ending, NewSubscription, Subscription
from app.dashboard import access, rotations
from app.dashboard.access import TheViewer, Viewer
from app.dashboard.forms import Form, Posted
from app.dashboard.once import Done, once
from app.dashboard.replies import page_links, render
from app.keys import service as keys
from app.storage import tables
from app.storage.backend import Backend
from app.web.dependencies import TheBackend

router = APIRouter()

_ENDINGS = get_args(Ending)


@router.get("/subscriptions/new", dependencies=[access.FOR_ADMINS])
def describe_subscription(request: Request, backend: TheBackend, viewer: TheViewer) -> Response:
    values = {"project": viewer.caller.project}
    return _new_subscription_page(request, backend, viewer, Form(values))


@router.post("/subscriptions/new")
def subscribe(request: Request, backend: TheBackend, viewer: TheViewer, form: Posted) -> Response:
    def create() -> Done:
        chosen = list(form.given("statuses").values()) or _ENDINGS
        fields = form.given("project", "url", "secret") | {"statuses": chosen}
        row = service.subscribe(backend, viewer.caller, NewSubscription.model_validate(fields))
        return Done(f"/subscriptions/{row.id}", "The subscription has been created.")

    with form.checked(["project", "url", "secret", "statuses"]):
        return once(request, form, create)
    return _new_subscription_page(request, backend, viewer, form)


@router.get("/subscriptions/{subscription_id}")
def show_subscription(
    request: Request, subscription_id: str, backend: TheBackend, viewer: TheViewer
) -> Response:
    row = service.subscription(backend, viewer.caller, subscription_id)
    return _subscription_page(request, row, Form())


@router.post("/subscriptions/{subscription_id}/secret")
def rotate_secret(
    request: Request, subscription_id: str, backend: TheBackend, viewer: TheViewer, form: Posted
) -> Response:
    row = service.subscription(backend, viewer.caller, subscription_id)
    apply = partial(service.rotate, backend, viewer.caller, row.id)
    done = rotations.rotate(request, form, row, f"/subscriptions/{row.id}", apply)
    return done or _subscription_page(request, row, form)


@router.post("/subscriptions/{subscription_id}/delete")
def unsubscribe(
    request: Request, subscription_id: str, backend: TheBackend, viewer: TheViewer, form: Posted
) -> Response:
    def delete() -> Done:
        service.unsubscribe(backend, viewer.caller, subscription_id)
        return Done("/hooks", "The subscription has been deleted.")

    return once(request, form, delete)


@router.get("/callbacks")
def list_callbacks(
    request: Request,
    wanted: Annotated[CallbackFilter, Query()],
    backend: TheBackend,
    viewer: TheViewer,
) -> Response:
    page = service.page(backend, viewer.caller, wanted)
    links = page_links(request, wanted, page.next)
    return render(request, "webhooks/callbacks.html", callbacks=page.items, **links)


@router.get("/callbacks/{callback_id}")
def show_callback(
    request: Request, callback_id: str, backend: TheBackend, viewer: TheViewer
) -> Response:
    callback = Callback.model_validate(service.get(backend, viewer.caller, callback_id))
    body = json.dumps(
        with_links(callback.event, backend.public_url()), indent=2, ensure_ascii=False
    )
    return render(request, "webhooks/callback.html", callback=callback, body=body)


@router.post("/callbacks/{callback_id}/retry")
def send_again(
    request: Request, callback_id: str, backend: TheBackend, viewer: TheViewer, form: Posted
) -> Response:
    def send() -> Done:
        service.send_again(backend, viewer.caller, callback_id)
        return Done(f"/callbacks/{callback_id}", "The callback is being sent again.")

    return once(request, form, send)


def _new_subscription_page(
    request: Request, backend: Backend, viewer: Viewer, form: Form
) -> Response:
    choices = {"endings": _ENDINGS, "projects": keys.projects(backend, viewer.caller)}
    return render(request, "webhooks/new_subscription.html", form.status, form=form, **choices)


def _subscription_page(request: Request, row: tables.Subscription, form: Form) -> Response:
    return render(
        request,
        "webhooks/subscription.html",
        form.status,
        subscription=Subscription.model_validate(row),
        form=form,
        overlaps=rotations.OVERLAPS,
        overlap=rotations.overlap_of(row),
    )
