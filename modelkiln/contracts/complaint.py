"""What a builder or a runtime says against a graph, in its own words."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

# Names and sizes, which change when the graph is cut.
_INCIDENTAL = re.compile(r"\[[^\[\]]*\]|'[^' ]*'|\S*[\d_/:]\S*")


@dataclass(frozen=True)
class Complaint:
    phase: Literal["parse", "build", "load", "run", "abort"]
    reason: str
    detail: str | None = None
    op: str | None = None
    node: str | None = None

    @property
    def signature(self) -> str:
        """Equal for two complaints of the same fault."""
        reason = re.sub(r"(?i)(input|tensor):? \S+", r"\1", self.reason)
        words = re.findall(r"[A-Za-z]{2,}", _INCIDENTAL.sub("", reason))
        return f"{self.phase} {self.op} {' '.join(words[:16])}"


class GraphRejected(Exception):
    """Carries a builder's complaints to its target, which explains them in a TargetRefusal."""

    def __init__(self, *complaints: Complaint) -> None:
        super().__init__(complaints[0].reason)
        self.complaints = list(complaints)
