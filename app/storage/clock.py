"""The time, by the database server's clock: leases must not depend on each machine's own."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import AwareDatetime, Field

Time = Annotated[
    AwareDatetime, Field(gt=datetime(1970, 1, 1, tzinfo=UTC), lt=datetime(9999, 1, 1, tzinfo=UTC))
]
"""A moment that a request names, within what both databases can store."""

_ahead = timedelta()


def now() -> datetime:
    return datetime.now(UTC) + _ahead


def set_by(answer: datetime, asked_at: datetime) -> None:
    """`answer` is the server's time, just read. A slow answer is a stale one, and is ignored."""
    global _ahead
    if (took := datetime.now(UTC) - asked_at) < timedelta(seconds=0.5):
        _ahead = answer - (asked_at + took / 2)
