"""The tables of repairs: those that targets share, and each target's own."""

from modelkiln.repairs.registry import SHARED, rules_in
from modelkiln.repairs.rule import Rule
from modelkiln.targets.repair_trials import RULES

PAGE = "repairs.md"


def tables() -> dict[str, list[list[str]]]:
    headings = ["Order", "Code", "Does", "Targets", "Notes"]
    shared = [_row(rule, ", ".join(rule.targets or ["any"])) for rule in rules_in(SHARED)]
    own = [
        [*_row(rule, target), ", ".join(getattr(rule, "operators", ()))]
        for target, rules in RULES.items()
        for rule in rules
        if not type(rule).__module__.startswith(SHARED)
    ]
    return {"shared rules": [headings, *shared], "own rules": [[*headings, "Operators"], *own]}


def _row(rule: Rule, targets: str) -> list[str]:
    notes = {"unasked": rule.preempts, "rounds": not rule.exact, "`all`": rule.changes_interface}
    said = ", ".join(note for note, holds in notes.items() if holds)
    return [str(rule.order), f"`{rule.code}`", rule.summary, targets, said]
