"""The rules that serve TensorRT, in the order in which they are tried. Other targets choose."""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.contracts.spec import RepairLevel
from modelkiln.repairs import operators, padding, structure
from modelkiln.repairs.rule import Rule

RULES: tuple[Rule, ...] = (
    *sorted(
        (*structure.RULES, *padding.RULES, structure.UNROLLING),
        key=lambda rule: rule.changes_interface,
    ),
    # Later, since padding passes more easily through an operator than through what it becomes.
    *operators.RULES,
    structure.LAST_RESORT,
)


def allowed(level: RepairLevel, rules: Sequence[Rule] = RULES) -> list[Rule]:
    if level == "none":
        return []
    return [rule for rule in rules if level == "all" or not rule.changes_interface]
