"""The jobs with one name or label, over time."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.dashboard import comparison, trends
from app.dashboard.access import TheViewer
from app.dashboard.replies import page_links, render
from app.histories import service
from app.histories.schemas import Change, HistoryFilter
from app.storage.tables import Job
from app.web.dependencies import TheBackend

router = APIRouter()


@router.get("/history")
def show_history(
    request: Request,
    wanted: Annotated[HistoryFilter, Query()],
    backend: TheBackend,
    viewer: TheViewer,
) -> Response:
    page, sides = service.page(backend, viewer.caller, wanted), []
    breaks = [change for change in page.changes if change.kind == "broke"]
    with backend.database.reading() as session:
        pair = [session.get(Job, i) for i in (breaks[0].previous, breaks[0].job)] if breaks else []
        if all(pair):  # either may just have been deleted
            sides = [comparison.Side.of(session, job) for job in pair if job]
    return render(
        request,
        "history.html",
        wanted=wanted,
        project=wanted.project or viewer.caller.project,
        checkpoints=page.items,
        changes={change.job: change for change in page.changes},
        breaks=breaks,
        sides=sides,
        recovery=_recovery(page.changes, breaks[0]) if breaks else None,
        causes=comparison.causes(*sides) if sides else {},
        timeline=trends.timeline(page.items[::-1]),
        **page_links(request, wanted, page.next),
    )


def _recovery(changes: list[Change], broke: Change) -> Change | None:
    """Gives the first success after a break, of the same target and precision."""
    later = (change for change in reversed(changes) if change.job > broke.job)
    alike = (c for c in later if (c.target, c.precision) == (broke.target, broke.precision))
    return next(alike, None)
