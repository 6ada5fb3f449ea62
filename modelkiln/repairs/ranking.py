"""Puts the rules in the order in which they are tried after a refusal.

A builder's words differ from one release to the next, so only the nodes that it names count, and
the faults that the graph itself shows.
"""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.contracts.complaint import Complaint
from modelkiln.graph import nesting
from modelkiln.repairs.application import first_match
from modelkiln.repairs.conditions import CERTAIN, faults
from modelkiln.repairs.rule import Context, Rule


def ranked(rules: Sequence[Rule], context: Context, complaints: Sequence[Complaint]) -> list[Rule]:
    """Those for a named node come first, and the rest follow: a builder often blames another."""
    names = {complaint.node for complaint in complaints if complaint.node}
    named = [node for node in context.model.graph.all_nodes() if node.name in names]
    found = faults(context) if context.spec.repaired_for == "tensorrt" else []
    anywhere, there = {f.kind for f in found}, {f.kind for f in found if f.node in named}
    exact, loose = ([rule for rule in rules if rule.is_loose is side] for side in (False, True))
    if names and all(complaint.node for complaint in complaints):
        loose = [rule for rule in loose if first_match(rule, context, nesting.with_owners(named))]

    def answers(rule: Rule) -> bool:
        if rule.comes_first or rule.cures & there:
            return True
        return not rule.is_loose and first_match(rule, context, named) is not None

    order = [*filter(answers, rules), *(rule for rule in rules if rule.cures & anywhere & CERTAIN)]
    for group in (exact, loose):
        order += sorted(group, key=lambda rule: not rule.cures & anywhere)
    return list(dict.fromkeys(order))
