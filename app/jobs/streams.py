"""A job's events, as server-sent events.

FastAPI's own streams cannot answer 204, and write `id` last where released ones write it first.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence

import anyio
from fastapi import Response
from fastapi.responses import StreamingResponse

from app.jobs import history
from app.jobs.schemas import UNFINISHED
from app.jobs.watcher import Watcher
from app.storage.backend import Backend
from app.storage.outages import OUTAGES
from app.storage.tables import Job, JobEvent

EVENTS = "text/event-stream"
_KEEP_ALIVE_SECONDS = 15


def reply(
    backend: Backend, watcher: Watcher, job: Job, last: int, still_allowed: Callable[[], bool]
) -> Response:
    if job.status not in UNFINISHED and last >= job.last_event:
        return Response(status_code=204)  # the only reply that stops a browser from reconnecting
    job_id = job.id

    def look(after: int) -> tuple[Sequence[JobEvent], bool]:
        """The next events, and whether there will be none beyond them."""
        try:
            with backend.database.reading() as session:
                if (row := session.get(Job, job_id)) is None:
                    return [], True
                events = history.events_after(session, row, after)
                all_sent = not events or events[-1].number >= row.last_event
                over = all_sent and row.status not in UNFINISHED
            # Asked after the read, so that nothing written since the key ended is sent.
            return (events, over) if still_allowed() else ([], True)
        except OUTAGES:
            return [], False

    async def stream(after: int) -> AsyncIterator[str]:
        while True:
            events, over = await anyio.to_thread.run_sync(look, after)
            text = "".join(f"id: {e.number}\nevent: {e.type}\ndata: {e.data}\n\n" for e in events)
            if text or not over:
                yield text or ": still here\n\n"
            if over or watcher.closed:
                return
            after = events[-1].number if events else after
            if len(events) < history.EVENTS_A_PAGE:
                await watcher.wait(job_id, _KEEP_ALIVE_SECONDS, after)

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(stream(last), headers=headers, media_type=EVENTS)
