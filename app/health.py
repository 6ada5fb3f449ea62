"""What a load balancer and Prometheus ask. None of it needs a key, and none names a project."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from app import metrics, problems
from app.backend import Backend
from app.database import upsert
from app.dependencies import TheBackend
from app.outages import OUTAGES
from app.tables import Fact, now

router = APIRouter(tags=["health"])

_FRESH_SECONDS = 1


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Readiness(Health):
    checks: dict[str, Literal["ok", "down"]] = Field(description="By dependency.")


class Prober:
    """Each look writes to the servers, so requests that come together share one."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._turn = backend, threading.Lock()
        self._found: dict[str, bool] = {}
        self._stale_at = 0.0

    def look(self) -> dict[str, bool]:
        backend = self._backend
        with self._turn:
            if time.monotonic() > self._stale_at:
                self._found = {
                    "database": _works(self._write),
                    "store": _works(backend.blobs.store.check),
                    "disk": os.access(backend.scratch.path, os.W_OK),
                    "broker": backend.doorbell.fault() is None,
                }
                self._stale_at = time.monotonic() + _FRESH_SECONDS
            return self._found

    def _write(self) -> None:
        with self._backend.database.writing() as session:
            upsert(session, Fact, name="probed at", value=now().isoformat())


def _works(check: Callable[[], None]) -> bool:
    try:
        check()
    except OUTAGES:
        return False
    return True


@router.get("/healthz")
async def get_health() -> Health:
    """200 while the process is up."""
    return Health()


@router.get("/readyz", responses=problems.documented(503))
def get_readiness(request: Request) -> Readiness:
    """200 when a job would be accepted. That needs neither a worker nor the broker."""
    found = request.app.state.prober.look()
    if down := [name for name, works in found.items() if not works and name != "broker"]:
        raise problems.unavailable(f"Down or full: {', '.join(down)}.")
    return Readiness(checks={name: "ok" if works else "down" for name, works in found.items()})


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}} | problems.documented(503),
)
def get_metrics(backend: TheBackend) -> Response:
    """For Prometheus. Every API process gives the figures of the whole service."""
    return Response(metrics.text(backend), media_type=metrics.MEDIA_TYPE)
