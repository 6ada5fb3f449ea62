"""/v1/subscriptions and /v1/callbacks"""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query

from app.callbacks import service
from app.callbacks.schemas import (
    Callback,
    CallbackFilter,
    CallbackPage,
    NewSubscription,
    Subscription,
    SubscriptionList,
)
from app.keys.gate import TheCaller
from app.web.dependencies import TheBackend
from app.web.problems import documented
from app.web.signatures import Rotation

router = APIRouter(tags=["callbacks"])


@router.post("/subscriptions", status_code=201)
def create_subscription(
    wanted: NewSubscription, backend: TheBackend, caller: TheCaller
) -> Subscription:
    """Subscribes a URL to the end of every job of one project.

    Each callback is a POST of a `CallbackBody`.
    """
    return Subscription.model_validate(service.subscribe(backend, caller, wanted))


@router.get("/subscriptions")
def list_subscriptions(backend: TheBackend, caller: TheCaller) -> SubscriptionList:
    """Lists subscriptions, newest first."""
    return SubscriptionList(items=service.subscriptions(backend, caller))


@router.post("/subscriptions/{id}/secret", responses=documented(404))
def rotate_subscription_secret(
    id: str, rotation: Rotation, backend: TheBackend, caller: TheCaller
) -> Subscription:
    """Replaces a subscription's secret. During the overlap, callbacks are signed with both."""
    return Subscription.model_validate(service.rotate(backend, caller, id, rotation))


@router.delete("/subscriptions/{id}", status_code=204, responses=documented(404))
def delete_subscription(id: str, backend: TheBackend, caller: TheCaller) -> None:
    """Deletes a subscription with its callbacks, whether or not they were sent."""
    service.unsubscribe(backend, caller, id)


@router.get("/callbacks")
def list_callbacks(
    wanted: Annotated[CallbackFilter, Query()], backend: TheBackend, caller: TheCaller
) -> CallbackPage:
    """Lists callbacks, newest first. Those that have ended are kept for 30 days."""
    return service.page(backend, caller, wanted)


@router.get("/callbacks/{id}", responses=documented(404))
def get_callback(id: str, backend: TheBackend, caller: TheCaller) -> Callback:
    """Returns one callback, with the reply to each attempt."""
    return Callback.model_validate(service.get(backend, caller, id))


@router.post("/callbacks/{id}/retry", status_code=202, responses=documented(404, 409))
def retry_callback(id: str, backend: TheBackend, caller: TheCaller) -> Callback:
    """Sends a callback again now, with the same `webhook-id`.

    This also reactivates a subscription that a 410 had ended. It gets 409 while the callback is
    being sent.
    """
    return Callback.model_validate(service.send_again(backend, caller, id))
