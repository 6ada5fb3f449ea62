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
    """Have a URL called whenever a job of one project ends."""
    return Subscription.model_validate(service.subscribe(backend, caller, wanted))


@router.get("/subscriptions")
def list_subscriptions(backend: TheBackend, caller: TheCaller) -> SubscriptionList:
    """Subscriptions, newest first."""
    return SubscriptionList(items=service.subscriptions(backend, caller))


@router.post("/subscriptions/{id}/secret", responses=documented(404))
def rotate_subscription_secret(
    id: str, rotation: Rotation, backend: TheBackend, caller: TheCaller
) -> Subscription:
    """Replace the secret. During the overlap, callbacks are signed with both."""
    return Subscription.model_validate(service.rotate(backend, caller, id, rotation))


@router.delete("/subscriptions/{id}", status_code=204, responses=documented(404))
def delete_subscription(id: str, backend: TheBackend, caller: TheCaller) -> None:
    """Delete a subscription with its callbacks, sent or not."""
    service.unsubscribe(backend, caller, id)


@router.get("/callbacks")
def list_callbacks(
    wanted: Annotated[CallbackFilter, Query()], backend: TheBackend, caller: TheCaller
) -> CallbackPage:
    """Callbacks, newest first."""
    return service.page(backend, caller, wanted)


@router.get("/callbacks/{id}", responses=documented(404))
def get_callback(id: str, backend: TheBackend, caller: TheCaller) -> Callback:
    """One callback, with the reply to each attempt."""
    return Callback.model_validate(service.get(backend, caller, id))


@router.post("/callbacks/{id}/retry", status_code=202, responses=documented(404, 409))
def retry_callback(id: str, backend: TheBackend, caller: TheCaller) -> Callback:
    """Send a callback again now, with the same `webhook-id`."""
    return Callback.model_validate(service.send_again(backend, caller, id))
