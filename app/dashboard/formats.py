"""Numbers as people read them."""

from __future__ import annotations

from collections.abc import Sequence

from app.storage.clock import now
from app.storage.tables import Job


def count(amount: int, noun: str = "", plural: str = "") -> str:
    word = noun if amount == 1 or not noun else plural or f"{noun}s"
    return f"{amount:,} {word}".rstrip()


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def elapsed(job: Job) -> str:
    if job.started_at is None or job.status == "queued":
        return ""
    return duration(max(((job.ended_at or now()) - job.started_at).total_seconds(), 0))


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 999.5 or unit == "GB":
            break
        amount /= 1000
    return f"{amount:.3g} {unit}"


def shape(sizes: Sequence[int | None]) -> str:
    """As the form and the command line take it."""
    return "x".join("?" if size is None else str(size) for size in sizes) or "scalar"


def number(value: float) -> str:
    return f"{value:.2g}".replace("e-0", "e-").replace("e+0", "e")


def share(value: float) -> str:
    return "<0.01%" if 0 < value < 1e-4 else f"{value * 100:.{2 if value < 0.1 else 3}g}%"
