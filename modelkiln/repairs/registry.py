"""Every rule, in the order in which they are tried."""

from __future__ import annotations

from modelkiln.contracts.spec import RepairLevel
from modelkiln.repairs import operators, padding, structure
from modelkiln.repairs.rule import Rule

# Padding passes more easily through one operator than through what that is rewritten into.
RULES: tuple[Rule, ...] = (
    *structure.RULES,
    *padding.RULES,
    *operators.RULES,
    *structure.LAST_RESORTS,
)


def allowed(level: RepairLevel) -> list[Rule]:
    if level == "none":
        return []
    return [rule for rule in RULES if level == "all" or not rule.changes_interface]
