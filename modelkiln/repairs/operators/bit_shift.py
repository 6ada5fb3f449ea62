"""For unsigned integers of w bits, x >> s = x div 2^s and x << s = (x mod 2^(w - s)) * 2^s.

A shift by w or more gives 0. A uint64 is held in an int64, whose sign is its top bit. It never
declines.
"""

from __future__ import annotations

import torch

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.operators.bitwise import signed
from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import Tensor, binary, constant, where

_LEAST = -(2**63)


class BitShift(LiftedRule):
    code = "bit-shift"
    summary = "A bit shift became a product or a quotient with a power of two."
    order = 1070
    targets = ("tensorrt", "dlc")
    operators = ("BitShift",)

    def compute(self, call: Call) -> Tensor:
        x, bits = signed(given := call[0]), signed(call[1])
        width = 8 * given.dtype.itemsize

        def power(exponent: Tensor) -> Tensor:
            powers = constant((2 ** torch.arange(min(width + 1, 63))).to(x.dtype))
            return arrays.take(powers, 0, arrays.clamp(exponent, 0, min(width, 62)))

        if width < 64 and call.attribute("direction") == "RIGHT":
            result = binary("Div", x, power(bits))
        elif width < 64:
            result = binary("Mod", x, power(width - bits)) * power(bits)
        else:
            top = where(x < 0, 1, 0, x.dtype)
            rest = x - top * _LEAST
            if call.attribute("direction") == "RIGHT":
                result = where(bits < 63, binary("Div", rest, power(bits)), 0)
                result = result + top * power(63 - bits)
            else:
                top = binary("Mod", binary("Div", rest, power(63 - bits)), 2)
                result = binary("Mod", rest, power(63 - bits)) * power(bits) + top * _LEAST
            result = where(bits.equals(0), x, result)
        return where((bits >= 0) & (bits < width), result, 0).to(given.dtype)
