"""/v1/workers"""

from __future__ import annotations

from fastapi import APIRouter

from app.pools import service
from app.pools.schemas import Fleet
from app.web.dependencies import TheBackend

router = APIRouter(tags=["workers"])


@router.get("/workers")
def list_workers(backend: TheBackend) -> Fleet:
    """Lists the workers with their GPUs and targets, and the pools with their queues."""
    with backend.database.reading() as session:
        return service.fleet(session)
