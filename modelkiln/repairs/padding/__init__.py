"""Sizes that depend on the data. docs/padding.md has the idea, and propagation.py the pass."""

from modelkiln.repairs.padding.rules import BothSides, HiddenCounts, PaddedOutputs
from modelkiln.repairs.rule import Rule

RULES: tuple[Rule, ...] = (HiddenCounts(), PaddedOutputs(), BothSides())
