"""The native code that an operator has installed on a worker."""

from __future__ import annotations

from modelkiln.contracts.places import Frozen


class Plugin(Frozen):
    pass
