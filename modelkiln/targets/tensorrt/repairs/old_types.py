"""A step on a type that a release does not take for it is the same step on a type that it does.

Booleans are moved and compared as int32. Integers are ordered or raised to a power as float32,
which is declined unless their bounds show that none is rounded.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.contracts.releases import Release, release_of
from modelkiln.graph.call import NodeCall
from modelkiln.numerics.sums import EXACT_IN_FLOATS
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets import width
from modelkiln.targets.releases import forms, table
from modelkiln.targets.tensorrt.repairs.old_release import ForOldRelease

Type = ir.DataType
_INTEGERS = (Type.INT32, Type.INT64)
_DATA_OPERANDS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ReduceMax", "ReduceMin"), (0,)),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK", "Relu", "Sign", "Cast"), (0,)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), (0, 2)),
    **dict.fromkeys(("Equal", "Pow"), (0, 1)),
    "Where": (1, 2),
}


class OldTypes(ForOldRelease):
    code = "older-types"
    summary = (
        "A step now computes in another type, since the named release does not support it on its "
        "own type."
    )
    order = 2510
    operators = tuple(_DATA_OPERANDS)

    def survey(self, context: Context) -> None:
        if (name := context.spec.tensorrt_release) and release_of(name).major == 8:
            width.note(context)

    def is_lacking(self, node: ir.Node, context: Context, release: Release) -> bool:
        if dtype := table.lacking_type(node, context, release):
            return dtype == Type.BOOL or dtype in _INTEGERS
        return node.op_type in ("Cast", "Pow") and bool(forms.refused_form(node, context, release))

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value]:
        call = NodeCall(node)
        x = call.input(_DATA_OPERANDS[call.op][0])
        if call.op == "Cast":
            return [_cast(g, x, Type(call.attribute("to")))]
        if call.op == "Relu":
            return [g.Max(x, 0)]
        if call.op == "Sign":
            return [g.Min(g.Max(x, -1), 1)]
        if call.op == "Pow" and g.dtype(x) in _INTEGERS:
            return [_whole_power(g, call)]
        if g.dtype(x) in _INTEGERS and g.context.bounds.of(x).magnitude > EXACT_IN_FLOATS:
            raise RepairDeclined(
                "Its integers may pass 16,777,216, where float32 rounds them. Give the inputs a "
                "`low` and a `high` that rule that out."
            )
        other = {Type.BOOL: Type.INT32, **dict.fromkeys(_INTEGERS, Type.FLOAT)}
        wide = other.get(g.dtype(x), g.dtype(x))
        inputs = [
            g.cast(value, wide) if value and at in _DATA_OPERANDS[call.op] else value
            for at, value in enumerate(node.inputs)
        ]
        pairs = zip(g.like(node, inputs), node.outputs, strict=True)
        return [_cast(g, new, g.dtype(old)) for new, old in pairs]


def _cast(g: Emitter, x: ir.Value, dtype: Type) -> ir.Value:
    if g.dtype(x) == dtype:
        return x
    if Type.UINT8 in (g.dtype(x), dtype):
        x = g.cast(x, Type.FLOAT)
    return g.Not(g.Equal(x, 0)) if dtype == Type.BOOL else g.cast(x, dtype)


def _whole_power(g: Emitter, call: NodeCall) -> ir.Value:
    """Squares and multiplies, since floats would round."""
    x, exponent = call.input(0), call.ints(1)
    if not exponent or len(exponent) > 1 or exponent[0] < 1 or exponent[0] % 1:
        raise RepairDeclined("It raises integers to a power that is not a constant whole number.")
    result = x
    for digit in f"{int(exponent[0]):b}"[1:]:
        result = g.Mul(result, result)
        result = g.Mul(result, x) if digit == "1" else result
    return result
