"""Functions that torch's exporters write as their definitions, which lose every digit in a tail.

log1p becomes Log(1 + x), expm1 Exp(x) - 1, erfc 1 - Erf(x), and logsigmoid Log(Sigmoid(x)). Each
node remembers the operator that it came from, so the pair is replaced by the lifter's rule for it.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph.origins import OPERATOR
from modelkiln.numerics.registry import Rewrite, Subject, corrects, is_constant
from modelkiln.tensors.operators import RULES

_PAIRS = {
    "log1p": ("Log", "Add"),
    "expm1": ("Sub", "Exp"),
    "erfc": ("Sub", "Erf"),
    "log_sigmoid": ("Log", "Sigmoid"),
}


def _operator(node: ir.Node) -> str:
    name = node.metadata_props.get(OPERATOR, "")
    return name.removeprefix("aten::").removeprefix("special_").removesuffix("_")


@corrects("Log", "Sub")
def by_definition(subject: Subject) -> Rewrite | None:
    outer, name = subject.node, _operator(subject.node)
    if name not in _PAIRS:
        return None
    if any(user.op_type == "Where" and _operator(user) == name for user in outer.successors()):
        return None  # it is the part of the lifter's own rule that serves the middle
    arguments = [
        value
        for inner in outer.predecessors()
        if (outer.op_type, inner.op_type) == _PAIRS[name] and _operator(inner) == name
        for value in inner.inputs
        if value and not is_constant(value)
    ]
    return (lambda call: RULES[name](call.lift(arguments[0]))) if arguments else None
