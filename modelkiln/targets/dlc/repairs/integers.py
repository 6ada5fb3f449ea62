"""Steps on integers and booleans that QNN lacks, or gets wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from modelkiln.graph.inference import constant
from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets import width
from modelkiln.targets.dlc.repairs.fixed import (
    BOOL,
    INT32,
    INT64,
    FixedRule,
    ValueRule,
    elements_at,
    given,
    is_float,
    is_rounded,
    places,
    setting,
    shape,
    size,
)
from modelkiln.targets.dlc.repairs.formulas import clamped
from modelkiln.targets.dlc.repairs.non_finite import KeptNan

_OF_MAGNITUDES = "modelkiln.of_magnitudes"
_OF_WHOLE_NUMBERS = "modelkiln.of_whole_numbers"
_IN_RANGE = "modelkiln.in_range"
_BITWISE = ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
_DATA = {
    **dict.fromkeys(("Transpose", "Gather", "GatherND", "Trilu", "BitwiseNot"), (0,)),
    **dict.fromkeys(("Pad", "ScatterElements"), (0, 2)),
    **dict.fromkeys(("Equal", *_BITWISE[:3]), (0, 1)),
    "Where": (1, 2),
}
"""Which inputs have the type of the data."""
_LACKING = {
    INT64: ("Transpose", "Gather", "GatherND", *_BITWISE),
    BOOL: ("GatherND", "Pad", "ScatterElements", "Equal", "Where", "Trilu"),
}
_HIGHEST_POWER = 32


def _cast_within_range(g: Emitter, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    if (result := g.cast(x, dtype)) is not x:
        g.mark(result, _IN_RANGE)
    return result


class InInt32(FixedRule):
    code = "in-int32"
    summary = "A step on int64 or on booleans now computes in int32, as QNN stores such tensors."
    order = 2930  # late, since most other rules write such steps
    operators: ClassVar[tuple[str, ...]] = (*_DATA, "Cast")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        if node.op_type == "Cast":
            return node.outputs[0].dtype == INT64 and given(node).dtype not in (INT32, INT64)
        dtype = given(node, _DATA[node.op_type][0]).dtype
        return dtype is not None and node.op_type in _LACKING.get(dtype, ())

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        if node.op_type == "Cast":
            return g.cast(g.cast(given(node), INT32), INT64)
        data = _DATA[node.op_type]
        inputs = [g.cast(v, INT32) if v and n in data else v for n, v in enumerate(node.inputs)]
        return _cast_within_range(g, g.like(node, inputs)[0], g.dtype(node.outputs[0]))


class BitsInInt32(InInt32):
    """Before they become arithmetic, which for int64 has factors past 32 bits."""

    order = 1050
    operators = _BITWISE


class NearestInt32(ValueRule):
    """Serves the open end of a clamp, and what a repair fills its padding with.

    Any other constant past 32 bits makes `width` refuse the graph. The extremes' neighbours stay
    their neighbours.
    """

    code = "nearest-int32"
    summary = "A clamp's limit or a fill value past 32 bits became the nearest int32."
    order = 2280
    fault = "QNN keeps the low 32 bits of a constant, so that the greatest int64 is -1."
    operators = (*width.CLAMPS, "Where", "Equal", "Pad", "Concat", "Expand")

    def survey(self, context: Context) -> None:
        width.note(context)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        fixed = (v for v in node.inputs if v and v.dtype == INT64 and constant(v) is not None)
        return not all(
            context.bounds.of(value).is_within(width.LEAST, width.MOST) for value in fixed
        )

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value]:
        def nearest(value: ir.Value | None) -> ir.Value | None:
            if value is None or value.dtype != INT64 or (array := constant(value)) is None:
                return value
            inward = (array == INT64.min + 1).astype(int) - (array == INT64.max - 1)
            return g.const(array.clip(width.LEAST, width.MOST) + inward, INT64)

        return g.like(node, [*map(nearest, node.inputs)])


class LargeConstant(ValueRule):
    code = "large-constant"
    summary = (
        "A clamp or a concatenation with an integer past 2**24 became steps that do not round it."
    )
    order = 2290
    fault = "QNN stores the limits of a clamp, and a constant in a concatenation, as float32."
    operators = ("Clip", "Concat")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        fixed = [value for value in node.inputs if value and constant(value) is not None]
        return len(fixed) < len(node.inputs) and any(is_rounded(v, context.bounds) for v in fixed)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        if node.op_type == "Clip":
            return clamped(g, node)
        axis, computed, known = attribute(node, "axis"), [], []
        for value in filter(None, node.inputs):
            array, zeros = constant(value), np.zeros(shape(value), g.dtype(value).numpy())
            computed.append(value if array is None else zeros)
            known.append(zeros if array is None else array)
        return g.Add(g.Concat(*computed, axis=axis), np.concatenate(known, axis))


class IntegerDivision(FixedRule):
    code = "integer-division"
    summary = (
        "A quotient or a remainder of integers is found from the quotient of their magnitudes."
    )
    order = 2300
    fault = "QNN does not truncate a quotient towards zero, and rounds a remainder to float32."
    operators = ("Div", "Mod")
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return not is_float(given(node)) and _OF_MAGNITUDES not in node.metadata_props

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        a, b = (g.cast(given(node, index), INT32) for index in (0, 1))
        if node.op_type == "Div":
            result = _quotient(g, a, b)
        else:
            result = _rest(g, a, b, follows_divisor=not attribute(node, "fmod"))
        return _cast_within_range(g, result, g.dtype(given(node)))


def _quotient(g: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    """Its product shows whether QNN rounded it up."""
    top, bottom = g.Abs(a), g.Abs(b)
    g.mark(near := g.Div(top, bottom), _OF_MAGNITUDES)
    quotient = g.Sub(near, g.cast(g.Greater(g.Mul(near, bottom), top), INT32))
    is_negative = g.cast(g.Xor(g.Less(a, 0), g.Less(b, 0)), INT32)
    return g.Mul(quotient, g.Sub(1, g.Mul(is_negative, 2)))


def _rest(g: Emitter, a: ir.Value, b: ir.Value, *, follows_divisor: bool) -> ir.Value:
    rest = g.Sub(a, g.Mul(_quotient(g, a, b), b))
    if not follows_divisor:
        return rest
    differs = g.And(g.Xor(g.Less(rest, 0), g.Less(b, 0)), g.Not(g.Equal(rest, 0)))
    return g.Add(rest, g.Mul(g.cast(differs, INT32), b))


class NarrowingCast(FixedRule):
    code = "narrowing-cast"
    summary = "An integer is compared with zero, or wrapped round, before its type is narrowed."
    order = 2320
    fault = "QNN clamps an integer to the range of `bool` or of 8 or 16 bits, so -1 is false."
    operators = ("Cast",)
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        old, new = given(node).dtype, node.outputs[0].dtype
        if old is None or new is None or not old.is_integer() or _IN_RANGE in node.metadata_props:
            return False
        if new == BOOL:
            return old.is_signed()
        is_narrow = new.is_integer() and new.bitwidth < 32
        return is_narrow and bool(old.min < new.min or old.max > new.max)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, dtype = g.cast(given(node), INT32), g.dtype(node.outputs[0])
        if dtype == BOOL:
            return g.Not(g.Equal(x, 0))
        span = g.const(2**dtype.bitwidth, INT32)
        x = _rest(g, x, span, follows_divisor=True)
        if dtype.is_signed():
            x = g.Sub(x, g.Mul(g.cast(g.Greater(x, dtype.max), INT32), span))
        return _cast_within_range(g, x, dtype)


class Truncation(FixedRule):
    code = "truncation"
    summary = "Floats are now truncated towards zero before they are cast to integers."
    order = 2310
    fault = "QNN may round a float to the nearest integer in a cast, instead of truncating it."
    operators = ("Cast",)
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        kind, maker = node.outputs[0].dtype, given(node).producer()
        is_whole = _OF_WHOLE_NUMBERS in node.metadata_props or (
            maker is not None and maker.op_type in ("Floor", "Ceil", "Round")
        )
        return is_float(given(node)) and kind is not None and kind.is_integer() and not is_whole

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        KeptNan.exempt(g)  # a NaN has no integer
        x = given(node)
        whole = g.Sub(g.Floor(g.Relu(x)), g.Floor(g.Relu(g.Neg(x))))
        g.mark(result := g.cast(whole, g.dtype(node.outputs[0])), _OF_WHOLE_NUMBERS)
        return result


class Arithmetic(FixedRule):
    code = "arithmetic"
    summary = "A negation, sign or power of integers was written out."
    order = 2170
    exact = False
    operators = ("Neg", "Pow", "Sign")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return not all(is_float(v) for v in node.inputs if v)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value | Sequence[ir.Value]:
        x, dtype = given(node), g.dtype(given(node))
        if node.op_type == "Neg":
            return g.Mul(x, -1)
        if node.op_type == "Sign":
            return g.cast(g.Sub(g.cast(g.Greater(x, 0), INT32), g.cast(g.Less(x, 0), INT32)), dtype)
        if is_float(x):
            return g.Pow(x, g.cast(given(node, 1), dtype))
        power = constant(given(node, 1))
        if power is None or power.size != 1 or power.item() not in range(1, _HIGHEST_POWER + 1):
            raise RepairDeclined(
                "The exponent of these integers is not a single constant from 1 to "
                f"{_HIGHEST_POWER}."
            )
        result = x
        for _ in range(int(power.item()) - 1):
            result = g.Mul(result, x)
        return result


class IntegerPadding(FixedRule):
    code = "integer-padding"
    summary = "A Pad of integers became a gather."
    order = 2350
    operators = ("Pad",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return (
            given(node).dtype in (INT32, INT64)
            and attribute(node, "mode", "constant") == "constant"
        )

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, pads, fill, axes = given(node), setting(node, 1), setting(node, 2), setting(node, 3)
        assert pads is not None
        sources = places(shape(x))
        named = range(sources.ndim) if axes is None else axes.tolist()
        for axis, (before, after) in zip(named, pads.reshape(2, -1).T.tolist(), strict=True):
            kept = range(max(-before, 0), sources.shape[axis] + min(after, 0))
            ends = [(0, 0)] * sources.ndim
            ends[axis] = max(before, 0), max(after, 0)
            sources = np.pad(sources.take(kept, axis), ends, constant_values=size(x))
        both = [g.cast(x, INT32), g.const([0 if fill is None else fill.item()], INT32)]
        return g.cast(elements_at(g, both, g.const(sources)), g.dtype(x))
