"""A negative zero that a Where selects, where its sign can decide a quotient's or an angle's.

ONNX Runtime gives +0 for a -0 on the side that is taken where the condition holds.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from modelkiln.numerics.registry import MOVES, Rewrite, Subject, corrects
from modelkiln.repairs.lifted import Call
from modelkiln.tensors.tensor import Tensor, where

_KEEP_THE_SIGN = {*MOVES, "Slice", "Gather", "Concat", "Where", "Mul", "Neg", "Div"}


@corrects("Where")
def selected_zero(subject: Subject) -> Rewrite | None:
    def rewrite(call: Call) -> Tensor:
        condition, x, other = call[0], call[1], call[2]
        is_lost = condition & (1 / x).equals(-math.inf) & x.equals(0)
        factor = where(is_lost, 0.0, 1.0, x.dtype)
        return where(is_lost, -1.0, where(condition, x, other)) * factor

    if not subject.dtype(1).is_floating_point() or not _reaches_a_divisor(subject.node):
        return None
    bounds = subject.bounds(1)
    may_be_negative = bounds.low < 0 or (bounds.high == 0 and subject.numbers(1) is None)
    return rewrite if 0 in bounds and may_be_negative and not _is_a_guard(subject) else None


def _is_a_guard(subject: Subject) -> bool:
    """Whether it is where(x != 0, x, ...), which selects no zero."""
    negation = subject.input(0).producer()
    if negation is None or negation.op_type != "Not":
        return False
    tests = negation.predecessors()
    return any(test.op_type == "Equal" and subject.input(1) in test.inputs for test in tests)


def _reaches_a_divisor(start: ir.Node) -> bool:
    waiting, seen = [start], {start}
    while waiting:
        for user, index in waiting.pop().outputs[0].uses():
            if (user.op_type, index) in (("Div", 1), ("Reciprocal", 0)):
                return True
            if user.op_type in _KEEP_THE_SIGN and user not in seen:
                seen.add(user)
                waiting.append(user)
    return False
