"""Sizes that depend on the data. docs/padding.md has the idea, and propagation.py the pass."""

from modelkiln.repairs.padding.assumed_iteration_limit import AssumedTurnLimit
from modelkiln.repairs.padding.iteration_limit import TurnLimit
from modelkiln.repairs.padding.loop_in_branch import LoopInBranch
from modelkiln.repairs.padding.rules import (
    HiddenCounts,
    HiddenCountsUnasked,
    PaddedOutputs,
    PaddedOutputsUnasked,
)
from modelkiln.repairs.rule import Rule

__all__ = [
    "RULES", "AssumedTurnLimit", "HiddenCounts", "HiddenCountsUnasked", "LoopInBranch",
    "PaddedOutputs", "PaddedOutputsUnasked", "TurnLimit",
]  # fmt: skip

RULES: tuple[Rule, ...] = (
    HiddenCounts(),
    PaddedOutputs(),
    TurnLimit(),
    AssumedTurnLimit(),
    LoopInBranch(),
    HiddenCountsUnasked(),
    PaddedOutputsUnasked(),
)
