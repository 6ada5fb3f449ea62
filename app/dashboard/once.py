"""Does what a form asks for once, however often a click, a reload or Back sends it."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import NamedTuple

from fastapi import Request, Response
from sqlalchemy import update

from app.dashboard.access import Viewer
from app.dashboard.forms import Form
from app.dashboard.replies import go_to
from app.keys.callers import digest_of
from app.storage.database import Database, upsert
from app.storage.tables import FormPost
from app.web.problems import ApiError

REPEATED = "This form had already been sent, and nothing was done twice."
_PATIENCE_SECONDS = 20
_PAUSE_SECONDS = 0.05


class Done(NamedTuple):
    page: str
    notice: str = ""


def fingerprint(request: Request, form: Form) -> str:
    """Is equal for the same form with the same values, and gives none of them away."""
    viewer: Viewer = request.state.viewer
    return viewer.signature(json.dumps([request.url.path, form.once, sorted(form.values.items())]))


def once(request: Request, form: Form, act: Callable[[], Done]) -> Response:
    """A repeat leads where the first request led. If `act` raises, the form may be sent again."""
    database: Database = request.app.state.backend.database
    key = {"sign_in": digest_of(request.state.viewer.token), "digest": fingerprint(request, form)}
    if earlier := _claim(database, key):
        return go_to(request, earlier.page, f"{earlier.notice} {REPEATED}")
    done = None
    try:
        done = act()
    finally:
        with database.writing(urgent=True) as session:
            session.execute(update(FormPost).filter_by(**key).values(outcome=done))
    return go_to(request, *done)


def _claim(database: Database, key: dict[str, str]) -> Done | None:
    """Gives the outcome of an earlier request, and waits for one that is still at work."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with database.writing(urgent=True) as session:
            upsert(session, FormPost, **key)
            row = session.get_one(FormPost, key)
            if row.outcome is None:
                row.outcome = []
                return None
            if row.outcome:
                return Done(*row.outcome)
        time.sleep(_PAUSE_SECONDS)
    raise ApiError(
        409,
        "This form was sent before, and that request is still running or was interrupted. "
        "Check whether it took effect before you fill in a new form.",
    )
