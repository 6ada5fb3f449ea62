"""/v1/history"""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query

from app.histories import service
from app.histories.schemas import HistoryFilter, HistoryPage
from app.keys.gate import TheCaller
from app.web.dependencies import TheBackend

router = APIRouter(tags=["jobs"])


@router.get("/history")
def get_history(
    wanted: Annotated[HistoryFilter, Query()], backend: TheBackend, caller: TheCaller
) -> HistoryPage:
    """Returns a model's history: the jobs of a project that share a name or a label.

    The reply also says at which jobs the conversion broke or recovered.
    """
    return service.page(backend, caller, wanted)
