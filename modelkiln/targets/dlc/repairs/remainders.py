"""fmod(a, b) = |a| - floor(|a| / |b|) * |b|, with the sign of a.

Near a multiple of b, the rounding of that product decides between 0 and almost b. So both factors
are split in halves whose products are exact. A quotient past 2**24 takes further steps.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from modelkiln.repairs.rule import Context, Emitter
from modelkiln.targets.dlc.repairs.fixed import FixedRule, given, is_float

_HALF = 2.0**12
_BITS_A_STEP = 21
_MOST_STEPS = 3
_LARGEST_SPLIT = 1e38


class FloatRemainder(FixedRule):
    code = "float-remainder"
    summary = "A remainder of floats became a quotient and exact products."
    order = 2160
    exact = False
    operators = ("Mod",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return is_float(given(node))

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        a, b = given(node), given(node, 1)
        top, bottom = g.context.bounds.of(a), g.context.bounds.of(b)
        rest, divisor = g.Abs(a), g.Abs(b)
        divisor = g.Min(divisor, _LARGEST_SPLIT) if bottom.may_be_infinite else divisor
        least = max(bottom.low, -bottom.high, 0)
        bits = math.log2(max(top.magnitude / least, 2)) if least else math.inf
        halves = _halves(g, divisor)
        for _ in range(math.ceil(min(bits / _BITS_A_STEP, _MOST_STEPS))):
            for factor in _halves(g, g.Floor(g.Div(rest, divisor))):
                for half in halves:
                    rest = g.Sub(rest, g.Mul(factor, half))
        # A quotient that was rounded up to a whole number leaves a rest below zero.
        rest = g.Add(rest, g.Mul(g.cast(g.Less(rest, 0), g.dtype(a)), divisor))
        return g.Mul(rest, g.Sign(a))


def _halves(g: Emitter, x: ir.Value) -> list[ir.Value]:
    """Veltkamp's split into two floats of 12 bits, scaled so that a float16 does not overflow."""
    small = g.Mul(x, 1 / _HALF)
    both = g.Mul(small, _HALF + 1)
    high = g.Mul(g.Sub(both, g.Sub(both, small)), _HALF)
    return [high, g.Sub(x, high)]
