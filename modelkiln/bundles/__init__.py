"""Archives for deploying a result."""

from __future__ import annotations

from modelkiln.validation.stage import Outcome


def make(outcome: Outcome) -> None:
    """Publishes the bundles that the spec asks for."""
