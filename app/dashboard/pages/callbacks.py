"""Subscriptions, and the callbacks that have been sent."""

from __future__ import annotations

import json
from typing import Annotated, get_args

from fastapi import APIRouter, Query, Request, Response

from app.callbacks import service
from app.callbacks.outbox import with_links
from app.callbacks.schemas import Callback, CallbackFilter, Ending, NewSubscription, Subscription
from app.dashboard import access
from app.dashboard.access import TheViewer
from app.dashboard.replies import go_to, page_links, render
from app.dashboard.typed_fields import OVERLAPS, Posted, Typed
from app.storage import tables
from app.web.dependencies import TheBackend

router = APIRouter()

_ENDINGS = get_args(Ending)


@router.get("/subscriptions/new", dependencies=[access.FOR_ADMINS])
def describe_subscription(request: Request) -> Response:
    return render(request, "webhooks/new_subscription.html", form=Typed(), endings=_ENDINGS)


@router.post("/subscriptions/new")
def subscribe(request: Request, backend: TheBackend, viewer: TheViewer, form: Posted) -> Response:
    with form.checked(["secret", "statuses"], "url"):
        chosen = list(form.given("statuses").values()) or _ENDINGS
        wanted = NewSubscription.model_validate(form.given("url", "secret") | {"statuses": chosen})
        return go_to(f"/subscriptions/{service.subscribe(backend, viewer.caller, wanted).id}")
    return render(request, "webhooks/new_subscription.html", 422, form=form, endings=_ENDINGS)


@router.get("/subscriptions/{subscription_id}")
def show_subscription(
    request: Request, subscription_id: str, backend: TheBackend, viewer: TheViewer
) -> Response:
    row = service.subscription(backend, viewer.caller, subscription_id)
    return _subscription_page(request, row, Typed())


@router.post("/subscriptions/{subscription_id}/secret")
def rotate_secret(
    request: Request, subscription_id: str, backend: TheBackend, viewer: TheViewer, form: Posted
) -> Response:
    row = service.subscription(backend, viewer.caller, subscription_id)
    with form.checked([], "secret"):
        service.rotate(backend, viewer.caller, row.id, form.rotation())
        return go_to(f"/subscriptions/{row.id}")
    return _subscription_page(request, row, form)


@router.post("/subscriptions/{subscription_id}/delete", dependencies=[access.CONFIRMED])
def unsubscribe(subscription_id: str, backend: TheBackend, viewer: TheViewer) -> Response:
    service.unsubscribe(backend, viewer.caller, subscription_id)
    return go_to("/hooks")


@router.get("/callbacks")
def list_callbacks(
    request: Request,
    wanted: Annotated[CallbackFilter, Query()],
    backend: TheBackend,
    viewer: TheViewer,
) -> Response:
    page = service.page(backend, viewer.caller, wanted)
    links = page_links("/callbacks", wanted, page.next)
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


@router.post("/callbacks/{callback_id}/retry", dependencies=[access.CONFIRMED])
def send_again(callback_id: str, backend: TheBackend, viewer: TheViewer) -> Response:
    service.send_again(backend, viewer.caller, callback_id)
    return go_to(f"/callbacks/{callback_id}")


def _subscription_page(request: Request, row: tables.Subscription, form: Typed) -> Response:
    return render(
        request,
        "webhooks/subscription.html",
        422 if form.errors else 200,
        subscription=Subscription.model_validate(row),
        form=form,
        overlaps=OVERLAPS,
    )
