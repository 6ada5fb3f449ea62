"""Rules about operators."""

from modelkiln.repairs.rule import Rule

RULES: tuple[Rule, ...] = ()
