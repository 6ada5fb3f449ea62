"""The repair rules, and the differences that some of them answer."""

from modelkiln.repairs.rule import Rule
from modelkiln.targets.repair_trials import RULES
from scripts.tables.markdown import table

PAGE = "reference/repairs.md"


def text() -> str:
    faults = {
        (target, f"`{rule.code}`", rule.fault): None
        for target, rules in RULES.items()
        for rule in rules
        if rule.fault
    }
    return f"""
# Repairs

When a target refuses a step, the job rewrites it, checks the result against your model, and builds
again. The [spec's](spec.md) `repairs` says which rewrites are allowed, and the report lists those
that were made.

A *preemptive* rule is applied before the first build. One that *rounds* may round floats in another
way, and one marked `all` changes the inputs or outputs, so it needs `"repairs": "all"`. A code
has a row for each of its rules.

{table(["Code", "What it does", "Targets", "Notes"], _rows())}

## Where a target computes something else

A target takes these steps without an error, and gives other results on some values. Each is
rewritten wherever such a value can occur, and with `"repairs": "none"` it fails the job.

{table(["Target", "Repair", "Why it is needed"], faults)}
"""


def _rows() -> list[list[str]]:
    targets: dict[tuple[str, str, str], dict[str, None]] = {}
    for target, rules in RULES.items():
        for rule in rules:
            targets.setdefault((rule.code, rule.summary, _notes(rule)), {})[target] = None
    return [
        [f"`{code}`", summary, ", ".join(names), notes]
        for (code, summary, notes), names in sorted(targets.items())
    ]


def _notes(rule: Rule) -> str:
    notes = {"preemptive": rule.preempts, "rounds": not rule.exact, "`all`": rule.changes_interface}
    return ", ".join(note for note, holds in notes.items() if holds)
