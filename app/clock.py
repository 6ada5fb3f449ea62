"""The time, by the database server's clock: leases must not depend on each machine's own."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

_ahead = timedelta()


def now() -> datetime:
    return datetime.now(UTC) + _ahead


def set_by(answer: datetime, asked_at: datetime) -> None:
    """`answer` is the server's time, just read. A slow answer is a stale one, and is ignored."""
    global _ahead
    if (took := datetime.now(UTC) - asked_at) < timedelta(seconds=0.5):
        _ahead = answer - (asked_at + took / 2)
