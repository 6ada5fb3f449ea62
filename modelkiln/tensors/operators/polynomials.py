"""Orthogonal polynomials by their recurrences."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from modelkiln.tensors import arrays
from modelkiln.tensors.iteration import repeat
from modelkiln.tensors.operators.registry import RULES
from modelkiln.tensors.tensor import Operand, Tensor, as_tensor, float_type, where

Step = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From x, a degree, and the values at that degree and the one before, to the next value."""


def _polynomial(first: tuple[int, int], step: Step, x: Operand, degree: Operand) -> Tensor:
    """`first` is the slope and the offset of the one of degree 1."""
    dtype = float_type(x, degree)
    x, degree = arrays.broadcast(as_tensor(x, dtype), RULES["trunc"](as_tensor(degree, dtype)))

    def raise_degree(iteration: Tensor, value: Tensor, before: Tensor) -> list[Tensor]:
        reached = iteration.to(dtype) + 1
        return [where(reached < degree, step(x, reached, value, before), value), value]

    needed = arrays.flat(where(abs(degree) < math.inf, degree, 0.0))
    iterations = arrays.reduce("ReduceMax", arrays.pad(needed, [(0, 1)], 1.0), None) - 1
    start = [x * first[0] + first[1], arrays.full(x.shape, 1, dtype)]
    value, _ = repeat(iterations, start, raise_degree)
    return where(degree > 0, value, degree.equals(0), dtype)


def _chebyshev(x: Tensor, _: Tensor, value: Tensor, before: Tensor) -> Tensor:
    return 2 * x * value - before


def _shifted(kind: str, x: Operand, degree: Operand) -> Tensor:
    result: Tensor = RULES[f"special_chebyshev_polynomial_{kind}"](2 * x - 1, degree)
    return result


_FAMILIES: dict[str, tuple[tuple[int, int], Step]] = {
    "chebyshev_polynomial_t": ((1, 0), _chebyshev),
    "chebyshev_polynomial_u": ((2, 0), _chebyshev),
    "chebyshev_polynomial_v": ((2, -1), _chebyshev),
    "chebyshev_polynomial_w": ((2, 1), _chebyshev),
    "hermite_polynomial_h": ((2, 0), lambda x, n, a, b: 2 * (x * a - n * b)),
    "hermite_polynomial_he": ((1, 0), lambda x, n, a, b: x * a - n * b),
    "laguerre_polynomial_l": ((-1, 1), lambda x, n, a, b: ((2 * n + 1 - x) * a - n * b) / (n + 1)),
    "legendre_polynomial_p": ((1, 0), lambda x, n, a, b: ((2 * n + 1) * x * a - n * b) / (n + 1)),
}
RULES |= {f"special_{name}": partial(_polynomial, *family) for name, family in _FAMILIES.items()}
RULES |= {f"special_shifted_chebyshev_polynomial_{k}": partial(_shifted, k) for k in "tuvw"}
