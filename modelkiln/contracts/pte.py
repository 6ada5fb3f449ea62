"""What a report says of an ExecuTorch program."""

from __future__ import annotations

from modelkiln.contracts.places import Frozen


class Pte(Frozen):
    pass
