"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "skipped", "warning", "fault"]
    """With a fault, something is refused, lost or stuck now."""
    detail: str
    fix: str | None = None
