"""Rules about padding."""

from modelkiln.repairs.rule import Rule

RULES: tuple[Rule, ...] = ()
