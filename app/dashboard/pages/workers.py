"""The pools, their queues and their workers."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from app.dashboard.replies import render
from app.pools.endpoints import list_workers
from app.web.dependencies import TheBackend

router = APIRouter()


@router.get("/workers")
def show_workers(request: Request, backend: TheBackend) -> Response:
    fleet = list_workers(backend)
    return render(request, "workers.html", pools=fleet.pools, workers=fleet.items)
