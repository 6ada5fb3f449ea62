"""The pools, their queues and their workers."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from app.dashboard.rendering import render
from app.dependencies import TheBackend
from app.pools.endpoints import list_workers

router = APIRouter()


@router.get("/workers")
def show_workers(request: Request, backend: TheBackend) -> Response:
    fleet = list_workers(backend)
    return render(request, "workers.html", pools=fleet.pools, workers=fleet.items)
