"""What a load balancer and Prometheus ask. None of it needs a key, and none names a project."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from app.storage.backend import Backend
from app.storage.outages import OUTAGES
from app.web import problems

router = APIRouter(tags=["health"])

_FRESH_SECONDS = 1


class Health(BaseModel):
    """The reply of a process that is up."""

    status: Literal["ok"] = "ok"


class Readiness(Health):
    """The reply of a service that accepts jobs."""

    checks: dict[str, Literal["ok", "down"]] = Field(
        description="The state of the `database`, the `store`, the `disk` and the `broker`."
    )


class Prober:
    """Each look writes to the servers, so requests that come together share one."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._found: dict[str, bool] = {}
        self._stale_at = 0.0

    def look(self) -> dict[str, bool]:
        backend = self._backend
        with self._lock:
            if time.monotonic() > self._stale_at:
                self._found = {
                    "database": _works(backend.database.check),
                    "store": _works(backend.blobs.store.check),
                    "disk": backend.has_space(),
                    "broker": backend.doorbell.fault() is None,
                }
                self._stale_at = time.monotonic() + _FRESH_SECONDS
            return self._found


def _works(check: Callable[[], None]) -> bool:
    try:
        check()
    except OUTAGES:
        return False
    return True


@router.get("/healthz")
async def get_health() -> Health:
    """Answers 200 while the process is up."""
    return Health()


@router.get("/readyz", responses=problems.documented(503))
def get_readiness(request: Request) -> Readiness:
    """Answers 200 if a job would be accepted now.

    It tries the database, the store, the disk and the broker. Accepting a job needs neither the
    broker nor a worker.
    """
    found = request.app.state.prober.look()
    if down := [name for name, works in found.items() if not works and name != "broker"]:
        raise problems.unavailable(f"Down or full: {', '.join(down)}.")
    return Readiness(checks={name: "ok" if works else "down" for name, works in found.items()})
