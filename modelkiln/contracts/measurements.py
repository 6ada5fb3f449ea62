"""How fast an engine ran, and in how much memory."""

from __future__ import annotations

from modelkiln.contracts.places import Frozen


class Measurements(Frozen):
    pass
