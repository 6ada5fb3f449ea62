"""Functions that QNN lacks, or has only in float16, written with those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from modelkiln.repairs.operators.lifted import attribute, operand
from modelkiln.repairs.rule import Emitter
from modelkiln.targets.dlc.repairs.fixed import FixedRule, given, is_float

Attribute = Callable[[str, Any], Any]
# Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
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


def _gelu(g: Emitter, x: ir.Value, of: Attribute) -> ir.Value:
    if of("approximate", "none") == "tanh":
        factor = 2 * math.sqrt(2 / math.pi)
        inner = g.Mul(x, _polynomial(g, g.Mul(x, x), [factor, 0.044715 * factor]))
        return g.Mul(x, g.Sigmoid(inner))
    magnitude = g.Min(g.Abs(x), 10)  # beyond it the tail is 0, and infinity times that is NaN
    tail = _erfc(g, g.Mul(magnitude, math.sqrt(0.5)))
    return g.Sub(g.Relu(x), g.Mul(g.Mul(magnitude, 0.5), tail))


def _elu(g: Emitter, x: ir.Value, alpha: float, inner: float = 1) -> ir.Value:
    return g.Add(g.Relu(x), g.Mul(g.Sub(g.Exp(g.Mul(g.Min(x, 0), inner)), 1), alpha))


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
    return g.Mul(g.Sign(x), g.Log(g.Add(g.Abs(x), g.Sqrt(g.Add(g.Mul(x, x), 1)))))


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
    "Acosh": lambda g, x, of: g.Log(g.Add(x, g.Sqrt(g.Mul(g.Sub(x, 1), g.Add(x, 1))))),
    "Asin": lambda g, x, of: _asin(g, x),
    "Asinh": lambda g, x, of: _asinh(g, x),
    "Atan": lambda g, x, of: _atan(g, x),
    "Atanh": lambda g, x, of: g.Mul(g.Log(g.Div(g.Add(x, 1), g.Sub(1, x))), 0.5),
    "Celu": lambda g, x, of: _elu(g, x, of("alpha", 1.0), 1 / of("alpha", 1.0)),
    "Cosh": lambda g, x, of: g.Mul(g.Add(g.Exp(x), g.Exp(g.Neg(x))), 0.5),
    "Elu": lambda g, x, of: _elu(g, x, of("alpha", 1.0)),
    "Erf": lambda g, x, of: g.Mul(g.Sign(x), g.Sub(1, _erfc(g, g.Abs(x)))),
    "Gelu": _gelu,
    "HardSigmoid": lambda g, x, of: g.Clip(
        g.Add(g.Mul(x, of("alpha", 0.2)), of("beta", 0.5)), 0, 1
    ),
    "IsInf": _is_infinite,
    "Round": lambda g, x, of: _round(g, x),
    "Selu": lambda g, x, of: g.Mul(_elu(g, x, of("alpha", _SELU[0])), of("gamma", _SELU[1])),
    "Sinh": lambda g, x, of: g.Mul(g.Sub(g.Exp(x), g.Exp(g.Neg(x))), 0.5),
    "Softsign": lambda g, x, of: g.Div(x, g.Add(g.Abs(x), 1)),
    "ThresholdedRelu": lambda g, x, of: g.Where(g.Greater(x, of("alpha", 1.0)), x, 0),
}


class Formula(FixedRule):
    code = "formula"
    summary = "A function such as GELU or atan was written out in simpler ones."
    exact = False
    operators = tuple(_FORMULAS)

    def is_refused(self, node: ir.Node) -> bool:
        return is_float(given(node))

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        return _FORMULAS[node.op_type](g, given(node), lambda *asked: attribute(node, *asked))


class ComputedClip(FixedRule):
    code = "computed-clip"
    summary = "A clamp whose bounds are computed became a maximum and a minimum."
    operators = ("Clip",)

    def is_refused(self, node: ir.Node) -> bool:
        return any(bound and not bound.is_initializer() for bound in node.inputs[1:])

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x = given(node)
        for op, bound in (("Max", operand(node, 1)), ("Min", operand(node, 2))):
            x = x if bound is None else g.op(op, x, bound)
        return x
