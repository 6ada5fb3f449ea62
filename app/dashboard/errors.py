"""An error as a page."""

from __future__ import annotations

from contextlib import suppress
from http import HTTPStatus

from anyio import to_thread
from fastapi import Request, Response

from app.callbacks.service import CALLBACKS_KEPT_FOR
from app.dashboard.replies import go_to, is_scripted, link, render
from app.keys import service as keys
from app.keys.callers import NoSuchRow
from app.storage.outages import OUTAGES
from app.web.prefix import own_path
from app.web.problems import ApiError

# Why a link that once worked may not, and the list to go on from.
_GONE = {
    "job": ("It may have been deleted, by hand or because of its age.", "jobs"),
    "upload": (
        "An uploaded file is deleted with its last job, or after a day if no job uses it.",
        "jobs",
    ),
    "hook": ("It may have been deleted.", "hooks"),
    "subscription": ("It may have been deleted.", "hooks"),
    "delivery": ("It may have been deleted with its hook, or because of its age.", "deliveries"),
    "callback": (
        f"A callback is deleted after {CALLBACKS_KEPT_FOR.days} days, or with its subscription.",
        "callbacks",
    ),
}


async def page(request: Request, error: ApiError) -> Response | None:
    """None where the reader is a program, which gets a problem document."""
    path, ours = own_path(request.scope), hasattr(request.state, "viewer")
    if path.startswith("/v1/") or is_scripted(request):
        return None
    if not ours and "text/html" not in request.headers.get("accept", ""):
        return None
    if error.status == 401:
        wanted = f"{path}?{request.url.query}".removesuffix("?")
        back = request.method == "GET" and wanted != "/"
        return go_to(request, link("/login", next=back and wanted))
    if isinstance(error, NoSuchRow) and error.kind in _GONE:
        return await to_thread.run_sync(_gone, request, error)
    title = HTTPStatus(error.status).phrase.capitalize()
    detail = "There is no page at this address." if error.detail == "Not Found" else error.detail
    response = render(request, "error.html", error.status, title=title, detail=detail)
    response.headers.update(error.headers or {})
    return response


def _gone(request: Request, error: NoSuchRow) -> Response:
    deletion, (why, listing) = None, _GONE[error.kind]
    with suppress(*OUTAGES):
        backend, caller = request.app.state.backend, request.state.viewer.caller
        deletion = keys.deletion_of(backend, caller, error.row_id)
    about = {"kind": error.kind, "deletion": deletion, "why": why, "listing": listing}
    return render(request, "gone.html", 404, **about)
