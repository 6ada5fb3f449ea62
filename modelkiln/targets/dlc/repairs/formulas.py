"""Functions that QNN lacks, or has only in float16, written with those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir

from modelkiln.repairs.lifted import attribute, operand
from modelkiln.repairs.rule import Context, Emitter
from modelkiln.targets.dlc.repairs.fixed import FixedRule, ValueRule, given, is_float
from modelkiln.targets.dlc.repairs.non_finite import KeptNan, nan_where

Attribute = Callable[[str, Any], Any]
# Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# A minimax fit of atanh(erf(4u)) / u in u², for u up to 1. erf is then within 2.4e-7 of itself.
_ERF_TERMS = (4.5135169, 6.57724599, -0.197306981, -10.1437105, 22.9154167, -23.6415099, 9.41398316)
_FAR = 250
"""From here on, asinh and acosh grow as the logarithm does. Its square still fits a float16."""
_SELU = 1.6732632423543772, 1.0507009873554805


def _polynomial(g: Emitter, x: ir.Value, terms: Sequence[float]) -> ir.Value:
    """terms[0] + terms[1] * x + ..."""
    total = g.Add(g.Mul(x, terms[-1]), terms[-2])
    for term in reversed(terms[:-2]):
        total = g.Add(g.Mul(total, x), term)
    return total


def _erfc(g: Emitter, positive: ir.Value) -> ir.Value:
    t = g.Reciprocal(g.Add(g.Mul(positive, _ERFC_SCALE), 1))
    return g.Mul(g.Mul(_polynomial(g, t, _ERFC_TERMS), t), g.Exp(g.Neg(g.Mul(positive, positive))))


def _erf(g: Emitter, x: ir.Value) -> ir.Value:
    u = g.Clip(g.Mul(x, 0.25), -1, 1)
    return g.Tanh(g.Mul(u, _polynomial(g, g.Mul(u, u), _ERF_TERMS)))


def _gelu(g: Emitter, x: ir.Value, of: Attribute) -> ir.Value:
    if of("approximate", "none") == "tanh":
        factor = 2 * math.sqrt(2 / math.pi)
        inner = g.Mul(x, _polynomial(g, g.Mul(x, x), [factor, 0.044715 * factor]))
        return g.Mul(x, g.Sigmoid(inner))
    magnitude = g.Min(g.Abs(x), 10)  # beyond it the tail is 0, and infinity times that is NaN
    tail = _erfc(g, g.Mul(magnitude, math.sqrt(0.5)))
    return g.Sub(g.Relu(x), g.Mul(g.Mul(magnitude, 0.5), tail))


def _elu(g: Emitter, x: ir.Value, alpha: float, inner: float = 1) -> ir.Value:
    """exp(x) - 1 = tanh(x / 2) * (exp(x) + 1), which loses nothing near zero."""
    below = g.Mul(g.Min(x, 0), inner)
    rise = g.Mul(g.Tanh(g.Mul(below, 0.5)), g.Add(g.Exp(below), 1))
    return g.Add(g.Relu(x), g.Mul(rise, alpha))


def _log1p(g: Emitter, x: ir.Value) -> ir.Value:
    """Of a finite number that is not negative. The second term is what 1 + x rounded away."""
    whole = g.Add(x, 1)
    return g.Add(g.Log(whole), g.Mul(g.Sub(x, g.Sub(whole, 1)), g.Reciprocal(whole)))


def _softplus(g: Emitter, x: ir.Value) -> ir.Value:
    return g.Add(g.Relu(x), _log1p(g, g.Exp(g.Neg(g.Abs(x)))))


def _cosh(g: Emitter, x: ir.Value) -> ir.Value:
    """Halved in the exponent, since exp(x) overflows before cosh does."""
    return g.Add(g.Exp(g.Sub(x, math.log(2))), g.Exp(g.Sub(-math.log(2), x)))


def _atan(g: Emitter, x: ir.Value) -> ir.Value:
    """Three halvings of the angle bring it to where its series is short."""
    x = g.Clip(x, -1e8, 1e8)
    for _ in range(3):
        x = g.Div(x, g.Add(g.Sqrt(g.Add(g.Mul(x, x), 1)), 1))
    terms = [8 * (-1) ** n / (2 * n + 1) for n in range(5)]
    return g.Mul(x, _polynomial(g, g.Mul(x, x), terms))


def _asin(g: Emitter, x: ir.Value) -> ir.Value:
    cosine = g.Sqrt(g.Mul(g.Sub(1, x), g.Add(x, 1)))
    return g.Mul(_atan(g, g.Div(x, g.Add(cosine, 1))), 2)


def _asinh(g: Emitter, x: ir.Value) -> ir.Value:
    near = g.Min(size := g.Abs(x), _FAR)
    square = g.Mul(near, near)
    rise = g.Add(near, g.Div(square, g.Add(g.Sqrt(g.Add(square, 1)), 1)))
    return g.Mul(g.Sign(x), g.Add(_log1p(g, rise), _beyond(g, size)))


def _acosh(g: Emitter, x: ir.Value) -> ir.Value:
    above = g.Sub(g.Clip(x, 1, _FAR), 1)
    rise = g.Add(above, g.Sqrt(g.Mul(above, g.Add(above, 2))))
    return g.Add(_log1p(g, rise), _beyond(g, x))


def _beyond(g: Emitter, x: ir.Value) -> ir.Value:
    return g.Log(g.Mul(g.Max(x, _FAR), 1 / _FAR))


def _atanh(g: Emitter, x: ir.Value) -> ir.Value:
    """Half of log(1 + |x|) - log(1 - |x|). Near zero, x takes the place of what was rounded."""
    size = g.Abs(x)
    above, below = g.Add(size, 1), g.Sub(1, size)
    lost = g.Sub(g.Mul(size, 2), g.Sub(above, below))
    return g.Mul(g.Mul(g.Sign(x), 0.5), g.Add(g.Sub(g.Log(above), g.Log(below)), lost))


def _round(g: Emitter, x: ir.Value) -> ir.Value:
    """To the even one at a tie."""
    low = g.Floor(x)
    rest, is_odd = g.Sub(x, low), g.Greater(low, g.Mul(g.Floor(g.Mul(low, 0.5)), 2))
    goes_up = g.Or(g.Greater(rest, 0.5), g.And(g.Equal(rest, 0.5), is_odd))
    return g.Add(low, g.cast(goes_up, g.dtype(x)))


def _is_infinite(g: Emitter, x: ir.Value, of: Attribute) -> ir.Value:
    largest = g.dtype(x).max
    above = g.Greater(x, largest if of("detect_positive", 1) else math.inf)
    return g.Or(above, g.Less(x, -largest if of("detect_negative", 1) else -math.inf))


_FORMULAS: dict[str, Callable[[Emitter, ir.Value, Attribute], ir.Value]] = {
    "Acos": lambda g, x, of: g.Sub(math.pi / 2, _asin(g, x)),
    "Acosh": lambda g, x, of: _acosh(g, x),
    "Asin": lambda g, x, of: _asin(g, x),
    "Asinh": lambda g, x, of: _asinh(g, x),
    "Atan": lambda g, x, of: _atan(g, x),
    "Atanh": lambda g, x, of: _atanh(g, x),
    "Celu": lambda g, x, of: _elu(g, x, of("alpha", 1.0), 1 / of("alpha", 1.0)),
    "Cosh": lambda g, x, of: _cosh(g, x),
    "Elu": lambda g, x, of: _elu(g, x, of("alpha", 1.0)),
    "Erf": lambda g, x, of: _erf(g, x),
    "Gelu": _gelu,
    "HardSigmoid": lambda g, x, of: g.Clip(
        g.Add(g.Mul(x, of("alpha", 0.2)), of("beta", 0.5)), 0, 1
    ),
    "IsInf": _is_infinite,
    "Mish": lambda g, x, of: g.Mul(x, g.Tanh(g.Softplus(x))),
    "Round": lambda g, x, of: _round(g, x),
    "Selu": lambda g, x, of: g.Mul(_elu(g, x, of("alpha", _SELU[0])), of("gamma", _SELU[1])),
    "Sinh": lambda g, x, of: g.Mul(g.Tanh(x), _cosh(g, x)),
    "Softsign": lambda g, x, of: g.Div(x, g.Add(g.Abs(x), 1)),
    "ThresholdedRelu": lambda g, x, of: g.Where(g.Greater(x, of("alpha", 1.0)), x, 0),
}
_DOMAINS = dict.fromkeys(("Acos", "Asin", "Atanh"), (-1.0, 1.0))
_DOMAINS |= {"Acosh": (1, math.inf), "Gelu": (float(ir.DataType.FLOAT.min), math.inf)}
"""Outside these, a function gives NaN."""
_TAKE_NAN = ("IsInf", "ThresholdedRelu")


class Formula(FixedRule):
    code = "formula"
    summary = "A function such as GELU or atan was written out in simpler ones."
    order = 2140
    exact = False
    operators = tuple(_FORMULAS)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return is_float(given(node))

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        KeptNan.exempt(g)
        x, op, bounds = given(node), node.op_type, g.context.bounds.of(given(node))
        result = _FORMULAS[op](g, x, lambda *asked: attribute(node, *asked))
        low, high = _DOMAINS.get(op, (-math.inf, math.inf))
        faults = [g.IsNaN(x)] if bounds.nan and op not in _TAKE_NAN else []
        faults += [g.Less(x, low)] if bounds.least < low else []
        faults += [g.Greater(x, high)] if bounds.most > high else []
        return nan_where(g, reduce(g.Or, faults), result) if faults else result


class SoftplusTail(ValueRule):
    code = "softplus-tail"
    summary = "A softplus was written out, so that it keeps its smallest values."
    order = 2230
    fault = (
        "QNN loses the digits of a softplus whose input is below -8, which is harmless only inside "
        "a Mish."
    )
    exact = False
    operators = ("Softplus",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        result = node.outputs[0]
        is_mish = {user.op_type for user in result.consumers()} == {"Tanh"}
        return (result.is_graph_output() or not is_mish) and context.bounds.of(
            given(node)
        ).least < -8

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        KeptNan.exempt(g)  # the exponential passes a NaN on
        return _softplus(g, given(node))


class ComputedClip(FixedRule):
    code = "computed-clip"
    summary = "A clamp whose bounds are computed became a maximum and a minimum."
    order = 2150
    operators = ("Clip",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return any(bound and not bound.is_initializer() for bound in node.inputs[1:])

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        return clamped(g, node)


def clamped(g: Emitter, node: ir.Node) -> ir.Value:
    """Computes a Clip node as a maximum and a minimum."""
    x = given(node)
    for op, bound in (("Max", operand(node, 1)), ("Min", operand(node, 2))):
        x = x if bound is None else g.op(op, x, bound)
    return x
