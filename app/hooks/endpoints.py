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
    """The hook's own URL. It takes no key: a delivery is signed in its sender's way."""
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
    """Make a URL at which another system announces models."""
    return Hook.of(service.create(backend, caller, wanted), base)


@router.get("/hooks")
def list_hooks(backend: TheBackend, caller: TheCaller, base: BaseUrl) -> HookList:
    """Hooks, newest first."""
    return HookList(items=[Hook.of(row, base) for row in service.hooks(backend, caller)])


@router.get("/hooks/{id}", responses=documented(404))
def get_hook(id: str, backend: TheBackend, caller: TheCaller, base: BaseUrl) -> Hook:
    """One hook."""
    return Hook.of(service.get(backend, caller, id), base)


@router.patch("/hooks/{id}", responses=documented(404))
def change_hook(
    id: str, changes: HookSettings, backend: TheBackend, caller: TheCaller, base: BaseUrl
) -> Hook:
    """Replace the settings that the body names, and keep the URL."""
    return Hook.of(service.change(backend, caller, id, changes), base)


@router.post("/hooks/{id}/secret", responses=documented(404))
def rotate_hook_secret(
    id: str, rotation: Rotation, backend: TheBackend, caller: TheCaller, base: BaseUrl
) -> Hook:
    """Replace the secret. During the overlap, both are accepted."""
    return Hook.of(service.rotate(backend, caller, id, rotation), base)


@router.delete("/hooks/{id}", status_code=204, responses=documented(404))
def delete_hook(id: str, backend: TheBackend, caller: TheCaller) -> None:
    """Delete a hook with its deliveries. Its jobs stay."""
    service.delete(backend, caller, id)


@router.get("/deliveries")
def list_deliveries(
    wanted: Annotated[DeliveryFilter, Query()], backend: TheBackend, caller: TheCaller
) -> DeliveryPage:
    """What the hooks have received, newest first."""
    return service.deliveries(backend, caller, wanted)


@router.get("/deliveries/{id}", responses=documented(404))
def get_delivery(id: str, backend: TheBackend, caller: TheCaller) -> Delivery:
    """One delivery, with its jobs and downloads."""
    return service.delivery(backend, caller, id)


@router.post("/deliveries/{id}/retry", status_code=202, responses=documented(404, 409))
def retry_delivery(id: str, backend: TheBackend, caller: TheCaller) -> Delivery:
    """Handle a delivery again, with the hook's present settings. It makes new jobs."""
    service.replay(backend, caller, id)
    return service.delivery(backend, caller, id)
