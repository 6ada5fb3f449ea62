"""The repairs that only QNN needs."""

from modelkiln.repairs.registry import rules_in

RULES = rules_in(__name__)
WRONG_ON_SOME_VALUES = [rule for rule in RULES if rule.fault]
"""The test inputs may have none of those values, so what these match is never left in a file."""
