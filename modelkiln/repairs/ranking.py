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
    """Gives the rules in five groups, and keeps their order within each.

    1. Those that match a named node, or cure a fault at one. The rest still follow, since a builder
       often blames the wrong node.
    2. Those that cure a fault which no TensorRT is known to take.
    3. Those that cure a fault which only some TensorRTs refuse, if their match is not loose.
    4. The others whose match is not loose.
    5. Those whose match is loose. If every complaint names a node, such a rule must match one of
       those nodes, or a branch or a loop around one.

    Faults count only for TensorRT, since the other targets name the nodes that they refuse.
    """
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
