"""Sizes that depend on the data. docs/padding.md has the idea, and propagation.py the pass."""

from modelkiln.repairs.padding.assumed_iteration_limit import AssumedIterationLimit
from modelkiln.repairs.padding.iteration_limit import IterationLimit
from modelkiln.repairs.padding.loop_in_branch import LoopInBranch
from modelkiln.repairs.padding.rules import (
    HiddenCounts,
    HiddenCountsUnasked,
    PaddedOutputs,
    PaddedOutputsUnasked,
)
from modelkiln.repairs.rule import Rule

__all__ = [
    "RULES",
    "AssumedIterationLimit",
    "HiddenCounts",
    "HiddenCountsUnasked",
    "IterationLimit",
    "LoopInBranch",
    "PaddedOutputs",
    "PaddedOutputsUnasked",
]  # fmt: skip

RULES: tuple[Rule, ...] = (
    HiddenCounts(),
    PaddedOutputs(),
    IterationLimit(),
    AssumedIterationLimit(),
    LoopInBranch(),
    HiddenCountsUnasked(),
    PaddedOutputsUnasked(),
)
