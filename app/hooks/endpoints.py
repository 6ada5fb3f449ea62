"""/v1/hooks and /v1/deliveries"""

from __future__ import annotations

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Query, Request

from app.hooks import service
from app.hooks.intake import Intake, prove
from app.hooks.schemas import (
    Delivery,
    DeliveryFilter,
    DeliveryPage,
    Hook,
    HookList,
    NewHook,
    Receipt,
)
from app.keys.gate import TheCaller, TheKeyring
from app.senders.configuration import HookSettings
from app.web.dependencies import BaseUrl, TheBackend
from app.web.problems import documented
from app.web.signatures import Rotation

router = APIRouter(tags=["hooks"])
signed = APIRouter(tags=["hooks"])
"""Its caller has a hook's secret, and no key."""

_ANY_OBJECT = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}


@signed.post(
    "/hooks/{id}/deliveries",
    status_code=202,
    responses=documented(401, 413, 422, 429, 503),
    openapi_extra=_ANY_OBJECT,
)
async def deliver(id: str, request: Request, backend: TheBackend, keyring: TheKeyring) -> Receipt:
    """Receives a delivery from a hook's sender. This is the hook's own URL, and takes no key.

    The sender proves itself with the hook's secret. A `standard` hook takes a `StandardDelivery`,
    and the other kinds take their sender's own body. A wrong signature, or a timestamp that is more
    than 5 minutes off, gets 401 and is not stored. A signed delivery that is malformed gets 422,
    and its id can be used again.
    """
    intake: Intake = request.app.state.intake
    body = await request.body()
    key = await to_thread.run_sync(prove, backend, id, request.headers, body)
    keyring.requests.take(f"hook {id}")

    def take() -> Receipt:
        row, repeated = intake.store(id, key, body)
        told = {"id": row.id, "status": row.status, "reason": row.reason, "repeated": repeated}
        jobs = service.jobs_of(backend, row.id, since=row.begun_at)
        return Receipt.model_validate(told | {"jobs": jobs})

    return await to_thread.run_sync(take, limiter=intake.threads)


@router.post("/hooks", status_code=201)
def create_hook(wanted: NewHook, backend: TheBackend, caller: TheCaller, base: BaseUrl) -> Hook:
    """Creates a hook. Give the `url` in the reply to the sender.

    Whoever has the hook's secret, or can publish to what it watches, can run code on the workers,
    because a model file is code. That code runs confined.
    """
    return Hook.of(service.create(backend, caller, wanted), base)


@router.get("/hooks")
def list_hooks(backend: TheBackend, caller: TheCaller, base: BaseUrl) -> HookList:
    """Lists hooks, newest first."""
    return HookList(items=[Hook.of(row, base) for row in service.hooks(backend, caller)])


@router.get("/hooks/{id}", responses=documented(404))
def get_hook(id: str, backend: TheBackend, caller: TheCaller, base: BaseUrl) -> Hook:
    """Returns one hook."""
    return Hook.of(service.get(backend, caller, id), base)


@router.patch("/hooks/{id}", responses=documented(404))
def change_hook(
    id: str, changes: HookSettings, backend: TheBackend, caller: TheCaller, base: BaseUrl
) -> Hook:
    """Replaces the settings that the body names, and keeps the hook's URL.

    A null removes a setting. If the hook has a `token`, a new `endpoint` needs that token again.
    """
    return Hook.of(service.change(backend, caller, id, changes), base)


@router.post("/hooks/{id}/secret", responses=documented(404))
def rotate_hook_secret(
    id: str, rotation: Rotation, backend: TheBackend, caller: TheCaller, base: BaseUrl
) -> Hook:
    """Replaces a hook's secret. During the overlap, both secrets are accepted."""
    return Hook.of(service.rotate(backend, caller, id, rotation), base)


@router.delete("/hooks/{id}", status_code=204, responses=documented(404))
def delete_hook(id: str, backend: TheBackend, caller: TheCaller) -> None:
    """Deletes a hook with its deliveries.

    Its jobs stay, but those whose download has not started fail.
    """
    service.delete(backend, caller, id)


@router.get("/deliveries")
def list_deliveries(
    wanted: Annotated[DeliveryFilter, Query()], backend: TheBackend, caller: TheCaller
) -> DeliveryPage:
    """Lists the deliveries that hooks have received, newest first."""
    return service.deliveries(backend, caller, wanted)


@router.get("/deliveries/{id}", responses=documented(404))
def get_delivery(id: str, backend: TheBackend, caller: TheCaller) -> Delivery:
    """Returns one delivery, with its jobs and downloads."""
    return service.delivery(backend, caller, id)


@router.post("/deliveries/{id}/retry", status_code=202, responses=documented(404, 409))
def retry_delivery(id: str, backend: TheBackend, caller: TheCaller) -> Delivery:
    """Handles a delivery again with the hook's present settings, which makes new jobs.

    It gets 409 while a worker is handling the delivery.
    """
    service.replay(backend, caller, id)
    return service.delivery(backend, caller, id)
