"""What a report says of a Qualcomm DLC file."""

from __future__ import annotations

from modelkiln.contracts.places import Frozen


class Dlc(Frozen):
    pass
