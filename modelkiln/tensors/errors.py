"""The ways in which interpreting a node can end without a value."""

from __future__ import annotations

from typing import Any


class LiftError(Exception):
    site: Any = None
    """The node at fault; the interpreter sets it."""


class CannotLift(LiftError):
    """No faithful graph can be made. The message completes "This cannot be converted: …"."""


class NoRule(CannotLift):
    """The operator, or this use of it, has no lowering."""


class Draws(CannotLift):
    """The operator draws random numbers."""


class NeedsCase(LiftError):
    """The graph's structure depends on a condition, so it must be made once for each outcome."""

    def __init__(self, condition: Any, why: str = "a value here must be known in advance") -> None:
        super().__init__(why)
        self.condition = condition


class Raised(LiftError):
    """The model itself raises on this path, so the converted model need not take it."""
