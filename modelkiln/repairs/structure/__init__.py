"""Rules about control flow, ranks and types."""

from modelkiln.repairs.rule import Rule
from modelkiln.repairs.structure.wide_transpose import WideTranspose

RULES: tuple[Rule, ...] = (WideTranspose(),)
