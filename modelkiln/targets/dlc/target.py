"""The `dlc` target."""

from __future__ import annotations

from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal
from modelkiln.targets.base import Target


def DlcTarget() -> Target:  # noqa: N802
    raise Refusal(Code.TARGET_MISSING, "The target dlc is not installed.", "Choose another.")
