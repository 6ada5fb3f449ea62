"""Operators on complex tensors, in terms of their real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.composites import Complex, as_real
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.operators import arithmetic
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.tensor import Tensor, as_tensor, where

MOVES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"}
MOVES |= {"t", "mT", "expand", "repeat", "select", "slice", "narrow", "split", "chunk", "unbind"}
MOVES |= {"flip", "roll", "unfold", "diagonal", "index", "index_select", "gather", "clone"}
MOVES |= {"contiguous", "detach", "alias", "cpu", "resolve_conj", "resolve_neg", "view_as"}
MOVES |= {"split_with_sizes", "_unsafe_view", "expand_as", "reshape_as", "pixel_shuffle"}
"""Operators that only move the elements of their first argument."""

# For the rest: which arguments the operator is linear in, together.
_LINEAR: dict[str, tuple[int, ...]] = dict.fromkeys(
    (*MOVES, "neg", "sum", "mean", "cumsum", "cat", "stack", "tril", "triu"), (0,)
)
_LINEAR |= dict.fromkeys(("zeros_like", "empty_like", "new_zeros", "new_empty", "zero"), (0,))
_LINEAR |= dict.fromkeys(("add", "sub", "rsub", "copy", "fill"), (0, 1))
_LINEAR |= {"where": (1, 2), "index_put": (0, 2), "masked_fill": (0, 2)}
_PRODUCTS = ("mul", "matmul", "mm", "bmm", "mv", "dot")
_TAKE_COMPLEX = ("fft_", "istft", "stft")


def parts(z: Any) -> Sequence[Any]:
    if isinstance(z, Complex):
        return z.parts
    if isinstance(z, list):
        return [list(column) for column in zip(*map(parts, z), strict=True)]
    if isinstance(z, Tensor):
        return z.floating(), arrays.full(z.shape, 0, z.floating().dtype)
    return (z.real, z.imag) if isinstance(z, complex) else (z, 0.0)


def joined(real: Any, imaginary: Any) -> Any:
    if isinstance(real, list):
        return list(map(joined, real, imaginary))
    return Complex(tuple(arrays.broadcast(real, imaginary)))


def product(times: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Complex:
    (a, b), (c, d) = parts(x), parts(y)
    if not isinstance(y, Complex | complex):
        return Complex((times(a, y), times(b, y)))
    if not isinstance(x, Complex | complex):
        return Complex((times(x, c), times(x, d)))
    return Complex((times(a, c) - times(b, d), times(a, d) + times(b, c)))


def conjugate(z: Any) -> Any:
    return Complex((z.parts[0], -z.parts[1])) if isinstance(z, Complex) else z.conjugate()


def _power(z: Any) -> Any:
    real, imaginary = parts(z)
    return real * real + imaginary * imaginary


def _divide(x: Any, y: Any, rounding_mode: None = None) -> Any:
    if isinstance(y, Complex | complex):
        scaled, y = product(arithmetic.mul, x, conjugate(y)), _power(y)
        if isinstance(y, Tensor):  # torch divides each part by a zero as it is
            x = joined(*map(partial(where, y.equals(0)), parts(x), scaled.parts))
        else:
            x = scaled
    return joined(*(arithmetic.div(part, y) for part in parts(x)))


@rule("polar")
def polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex((size * angle.apply("Cos"), size * angle.apply("Sin")))


def _raise_to(z: Complex, exponent: Any) -> Complex:
    if isinstance(exponent, Complex | complex):
        raise NoRule("its exponent is complex")
    if exponent == 2:
        return product(arithmetic.mul, z, z)
    return polar(arithmetic.power(_power(z), exponent / 2), _angle(z) * exponent)


def _angle(z: Any) -> Tensor:
    return arithmetic.atan2(parts(z)[1], parts(z)[0])


def _to(z: Complex, *others: Any, dtype: torch.dtype | None = None, copy: bool = False) -> Any:
    types = [x if isinstance(x, torch.dtype) else getattr(x, "dtype", None) for x in others]
    dtype = next(filter(None, types), dtype or z.dtype)
    return (
        z.map(lambda part: part.to(dtype.to_real())) if dtype.is_complex else z.parts[0].to(dtype)
    )


def _einsum(equation: str, operands: Sequence[Any], path: Any = None) -> Complex:
    if len(operands) != 2:
        raise NoRule("it does not have exactly two complex operands")
    return product(lambda a, b: RULES["einsum"](equation, [a, b]), *operands)


def _pad(z: Complex, amounts: Any, mode: Any = "constant", value: Any = None) -> Any:
    mode, value = (mode, value) if isinstance(mode, str) else ("constant", mode)
    return joined(
        *(
            RULES["pad"](x, amounts, mode, v)
            for x, v in zip(z.parts, parts(value or 0.0), strict=True)
        )
    )


_OWN: dict[str, Callable[..., Any]] = {
    "real": lambda z: z.parts[0],
    "imag": lambda z: z.parts[1],
    "view_as_real": as_real,
    "abs": lambda z: _power(z).apply("Sqrt"),
    "angle": _angle,
    "exp": lambda z: polar(z.parts[0].apply("Exp"), z.parts[1]),
    "log": lambda z: Complex((_power(z).apply("Log") / 2, _angle(z))),
    "sqrt": lambda z: _raise_to(z, 0.5),
    "pow": _raise_to,
    "div": _divide,
    "reciprocal": lambda z: _divide(1.0, z),
    "einsum": _einsum,
    "sym_size": lambda z, dim: z.shape[dim],
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
    **dict.fromkeys(("conj", "_conj", "conj_physical"), conjugate),
    **dict.fromkeys(("to", "_to_copy", "type_as"), _to),
}
RULES |= {
    "complex": joined,
    "view_as_complex": lambda x: Complex((arrays.take(x, -1, 0), arrays.take(x, -1, 1))),
    "angle": lambda x: where(arithmetic.isnan(x), x, (x < 0).to(x.floating().dtype) * math.pi),
}


def wanted(values: Sequence[Any]) -> bool:
    return any(
        isinstance(x, Complex | complex) or (isinstance(x, torch.dtype) and x.is_complex)
        for x in values
    )


def apply(name: str, real_rule: Any, positions: list[Any], keywords: dict[str, Any]) -> Any:
    if name.startswith(_TAKE_COMPLEX) and real_rule:
        return real_rule(*positions, **keywords)
    if name in ("to", "_to_copy", "type_as") and isinstance(positions[0], Tensor):
        positions[0] = joined(*parts(positions[0]))
    if name in _OWN:
        return _OWN[name](*positions, **keywords)
    if name in _PRODUCTS:
        return product(real_rule, *positions)
    dtype = keywords.get("dtype")
    keywords = keywords | ({"dtype": dtype.to_real()} if dtype else {})
    linear = () if name in ("zeros", "empty") else _LINEAR.get(name)
    if linear is None or real_rule is None:
        raise NoRule("it has no ONNX form for complex values")
    sides = [
        real_rule(
            *(parts(x)[side] if i in linear else x for i, x in enumerate(positions)), **keywords
        )
        for side in (0, 1)
    ]
    return joined(*sides) if dtype is None or dtype.is_complex else as_tensor(sides[0])
