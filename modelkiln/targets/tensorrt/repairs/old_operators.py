"""An operator that an old release lacks is its definition, in operators that every release has.

Each keeps infinities and NaNs as the operator does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from modelkiln.graph.call import NodeCall
from modelkiln.repairs.rule import Emitter, RepairDeclined
from modelkiln.targets.tensorrt.repairs.old_release import ForOldRelease

Type = ir.DataType


def _standardised(
    g: Emitter, call: NodeCall, x: ir.Value, axes: Sequence[int], *, centre: bool = True
) -> ir.Value:
    """In float32 at least, since the squares overflow a float16."""
    dtype = g.dtype(x)
    x = g.cast(x, dtype if dtype == Type.DOUBLE else Type.FLOAT)
    x = g.Sub(x, g.ReduceMean(x, list(axes))) if centre else x
    variance = g.Add(g.ReduceMean(g.Mul(x, x), list(axes)), call.attribute("epsilon"))
    return g.cast(g.Div(x, g.Sqrt(variance)), dtype)


def _layer_norm(g: Emitter, call: NodeCall, x: ir.Value) -> ir.Value:
    if call.wants(1) or call.wants(2):
        raise RepairDeclined("The graph also uses the mean or the deviation that it gives.")
    axes = range(call.attribute("axis") % g.rank(x), g.rank(x))
    y = _standardised(g, call, x, axes, centre=call.op == "LayerNormalization")
    y = g.Mul(y, call.input(1))
    return g.Add(y, call.input(2)) if call.has(2) else y


def _group_norm(g: Emitter, call: NodeCall, x: ir.Value) -> ir.Value:
    """An instance norm has a group for each channel. Before opset 21, a group has one scale."""
    scale, bias = call.input(1), call.input(2)
    if call.op == "InstanceNormalization":
        y = _standardised(g, call, x, range(2, g.rank(x)))
    else:
        y = _standardised(g, call, g.Reshape(x, [0, call.attribute("num_groups"), -1]), [2])
        if g.context.opset < 21:
            y = g.Add(g.Mul(y, g.Unsqueeze(scale, [1])), g.Unsqueeze(bias, [1]))
            return g.Reshape(y, g.Shape(x))
        y = g.Reshape(y, g.Shape(x))
    column = [-1, *[1] * (g.rank(x) - 2)]
    return g.Add(g.Mul(y, g.Reshape(scale, column)), g.Reshape(bias, column))


def _gelu(g: Emitter, call: NodeCall, x: ir.Value) -> ir.Value:
    """In the form that TensorRT fuses."""
    if call.attribute("approximate") == "tanh":
        cube = g.Mul(g.Mul(g.Mul(x, x), x), 0.044715)
        rise = g.Tanh(g.Mul(g.Add(x, cube), math.sqrt(2 / math.pi)))
    else:
        rise = g.Erf(g.Div(x, math.sqrt(2)))
    return g.Mul(g.Mul(x, 0.5), g.Add(rise, 1))


def _is_infinite(g: Emitter, call: NodeCall, x: ir.Value) -> ir.Value:
    largest = Type.FLOAT.max if g.dtype(x) == Type.DOUBLE else g.dtype(x).max
    above = g.Greater(x, largest if call.attribute("detect_positive") else math.inf)
    return g.Or(above, g.Less(x, -largest if call.attribute("detect_negative") else -math.inf))


def _differ(g: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.Or(g.And(a, g.Not(b)), g.And(g.Not(a), b))


def _remainder(g: Emitter, call: NodeCall, x: ir.Value) -> ir.Value:
    """With `fmod` it has the dividend's sign, and otherwise the divisor's."""
    by = call.input(1)
    whole = g.Div(x, by)
    if g.dtype(x).is_floating_point():
        whole = g.Where(g.Less(whole, 0), g.Ceil(whole), g.Floor(whole))
        return g.Where(g.Equal(whole, 0), x, g.Sub(x, g.Mul(whole, by)))
    # Negated, since ONNX Runtime rewrites 1 / a * b as b / a, for integers too.
    rest = g.Add(x, g.Mul(g.Neg(whole), by))
    if call.attribute("fmod"):
        return rest
    is_opposed = g.And(_differ(g, g.Less(rest, 0), g.Less(by, 0)), g.Not(g.Equal(rest, 0)))
    return g.Where(is_opposed, g.Add(rest, by), rest)


def _triangle(g: Emitter, call: NodeCall, x: ir.Value) -> ir.Value:
    rank = g.rank(x)
    rows, columns = (g.arange(g.dim(x, axis)) for axis in (rank - 2, rank - 1))
    diagonal = g.Sub(columns, g.Unsqueeze(rows, [1]))
    compare = g.GreaterOrEqual if call.attribute("upper") else g.LessOrEqual
    is_kept = compare(diagonal, call.input(1) if call.has(1) else 0)
    return g.And(is_kept, x) if g.dtype(x) == Type.BOOL else g.Where(is_kept, x, 0)


def _places(g: Emitter, count: ir.Value, axis: int, rank: int) -> ir.Value:
    return g.Reshape(g.arange(count), [-1, *[1] * (rank - axis % rank - 1)])


def _one_hot(g: Emitter, call: NodeCall, x: ir.Value) -> ir.Value:
    axis, depth = call.attribute("axis"), g.scalar(g.cast(call.input(1), Type.INT64))
    x = g.cast(x, Type.INT64)
    x = g.Unsqueeze(g.Where(g.Less(x, 0), g.Add(x, depth), x), [axis])
    off, on = (g.Gather(call.input(2), at) for at in (0, 1))
    return g.Where(g.Equal(x, _places(g, depth, axis, g.rank(call.input(0)) + 1)), on, off)


def _hardmax(g: Emitter, call: NodeCall, x: ir.Value) -> ir.Value:
    axis = call.attribute("axis") % g.rank(x)
    places = _places(g, g.dim(x, axis), axis, g.rank(x))
    return g.cast(g.Equal(g.ArgMax(x, axis=axis), places), g.dtype(x))


def _range(g: Emitter, call: NodeCall, start: ir.Value) -> ir.Value:
    count = g.Ceil(g.Div(g.Sub(call.input(1), start), step := call.input(2)))
    places = g.cast(g.arange(g.cast(count, Type.INT64)), g.dtype(start))
    return g.Add(g.Mul(places, step), start)


def _wrapped(g: Emitter, call: NodeCall, x: ir.Value) -> ir.Value:
    rank, pads = g.rank(x), call.input(1)
    axes, fixed = call.ints(3) or list(range(rank)), call.ints(1)
    for at, axis in enumerate(each % rank for each in axes):
        if not fixed or fixed[at] or fixed[at + len(axes)]:
            size = g.scalar(g.dim(x, axis))
            before, after = (g.Gather(pads, place) for place in (at, at + len(axes)))
            places = g.Range(g.Neg(before), g.Add(size, after), 1)
            x = g.Gather(x, g.Mod(places, size), axis=axis)
    return x


_DEFINITIONS: dict[str, Callable[[Emitter, NodeCall, ir.Value], ir.Value]] = {
    "CastLike": lambda g, call, x: g.cast(x, g.dtype(call.input(1))),
    "Gelu": _gelu,
    "GroupNormalization": _group_norm,
    "Hardmax": _hardmax,
    "HardSwish": lambda g, call, x: g.Mul(x, g.HardSigmoid(x, alpha=1 / 6, beta=0.5)),
    "InstanceNormalization": _group_norm,
    "IsInf": _is_infinite,
    "LayerNormalization": _layer_norm,
    "Mish": lambda g, call, x: g.Mul(x, g.Tanh(g.Softplus(x))),
    "Mod": _remainder,
    "OneHot": _one_hot,
    "Pad": _wrapped,
    "Range": _range,
    "Reciprocal": lambda g, call, x: g.Div(1, x),
    "RMSNormalization": _layer_norm,
    "Swish": lambda g, call, x: g.Mul(x, g.Sigmoid(g.Mul(x, call.attribute("alpha")))),
    "Trilu": _triangle,
    "Xor": lambda g, call, x: _differ(g, x, call.input(1)),
}


class OldOperators(ForOldRelease):
    code = "older-operators"
    summary = "An operator that the named release lacks was written out in older ones."
    order = 2500
    exact = False
    operators = tuple(_DEFINITIONS)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        call = NodeCall(node)
        return _DEFINITIONS[call.op](g, call, call.input(0))
