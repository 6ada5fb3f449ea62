"""The results of branches and loops."""

from __future__ import annotations

from modelkiln.graph.bounds import loops
from modelkiln.graph.bounds.interval import ANYTHING, Interval, hull
from modelkiln.graph.bounds.rules.call import Call, rule


@rule("If")
def _branch(call: Call) -> Interval:
    sides = [name for name, truth in (("then_branch", 1), ("else_branch", 0)) if truth in call[0]]
    return hull(*(call.of(call.attribute(side).outputs[call.index]) for side in sides))


@rule("Loop", "Scan")
def _loop(call: Call) -> Interval:
    if not loops.is_loop(call.node):
        return ANYTHING
    result = call.attribute("body").outputs[call.index + (call.op == "Loop")]
    first = [
        start for start, _, _ in loops.carried(call.node)[call.index : call.index + 1] if start
    ]
    return hull(*call.analysis.known(result, *first))
