"""The discrete Fourier transform of any length, as matrix products, which every runtime has."""

from __future__ import annotations

import math
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.composites import Complex, as_real
from modelkiln.tensors.operators import arithmetic, complex_numbers
from modelkiln.tensors.tensor import Size, Tensor, binary, constant, emit, where

MAX_MATRIX = 2048
"""Up to this length a transform is one matrix product, and past it several smaller ones.

A length with no bound is left to ONNX's DFT.
"""
Signal = Tensor | Complex


def each(x: Signal, change: Any) -> Any:
    return x.map(change) if isinstance(x, Complex) else change(x)


def fitted(x: Tensor, axis: int, length: Size) -> Tensor:
    extra = symbols.maximum(length - x.shape[axis], 0)
    return arrays.narrow(
        arrays.pad(x, [(0, extra), *[(0, 0)] * (x.rank - axis - 1)]), axis, 0, length
    )


def transform(x: Signal, axis: int, length: Size, kept: Size, sign: int) -> Complex:
    """The first `kept` of the sums of x[t] * exp(sign * 2πi * k * t / length)."""
    length = symbols.simplest(length)
    if (most := arrays.most_of(length)) is None:
        return _by_operator(x, axis, length, kept, sign)
    if most <= MAX_MATRIX:
        waves = _waves(kept, x.shape[axis], length, sign)
        return complex_numbers.product(lambda part, wave: arrays.mix(part, axis, wave), x, waves)
    x = each(x, lambda part: arrays.move(fitted(part, axis, length), axis, -1))
    rows = _divisor(length) if arrays.is_static(length) else 1
    whole = _in_two_steps(x, rows, sign) if rows > 1 else _by_chirp(x, most, sign)
    result: Complex = whole.map(
        lambda part: arrays.move(arrays.narrow(part, -1, 0, kept), -1, axis)
    )
    return result


def _by_operator(x: Signal, axis: int, length: Size, kept: Size, sign: int) -> Complex:
    pairs = fitted(as_real(complex_numbers.joined(*complex_numbers.parts(x))), axis, length)
    pairs = arrays.unsqueeze(pairs, 0)
    pairs = emit("DFT", [pairs], pairs.dtype, pairs.shape, axis=axis + 1, inverse=int(sign > 0))
    pairs = arrays.narrow(arrays.take(pairs, 0, 0), axis, 0, kept) * (length if sign > 0 else 1)
    return Complex((arrays.take(pairs, -1, 0), arrays.take(pairs, -1, 1)))


def _waves(rows: Size, columns: Size, length: Size, sign: int) -> Complex:
    """exp(sign * 2πi * row * column / length)."""
    if not arrays.is_static(rows, columns, length) or rows * columns > MAX_MATRIX**2:
        turns = arrays.unsqueeze(arrays.arange(rows), 1) * arrays.arange(columns)
        return _roots(turns, length, sign)
    steps = torch.outer(torch.arange(rows), torch.arange(columns)) % length
    angles = steps.double() * (sign * 2 * math.pi / length)
    # Rounded, so that what should be an exact zero is one and has an angle of 0 or π.
    return Complex(
        tuple(constant(f(angles).round(decimals=12) + 0.0) for f in (torch.cos, torch.sin))
    )


def _roots(turns: Tensor, length: Size, sign: int) -> Complex:
    steps = binary("Mod", turns, length)
    angle = steps.to(torch.float32) * (sign * 2 * math.pi / length)
    sine = where(binary("Mod", steps * 2, length).equals(0), 0.0, angle.apply("Sin"))
    return Complex((angle.apply("Cos"), sine))


def _divisor(length: int) -> int:
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)


def _times(x: Signal, factor: Complex) -> Complex:
    dtype = x.dtype.to_real()
    return complex_numbers.product(arithmetic.mul, x, factor.map(lambda part: part.to(dtype)))


def _in_two_steps(x: Signal, rows: int, sign: int) -> Complex:
    """Cooley and Tukey's split of the last axis: columns, twiddle factors, then rows."""
    shape, columns = x.shape, x.shape[-1] // rows
    x = each(x, lambda part: arrays.reshape(part, [symbols.product(shape[:-1]), rows, columns]))
    x = _times(transform(x, 1, rows, rows, sign), _waves(rows, columns, shape[-1], sign))
    result: Complex = transform(x, 2, columns, columns, sign).map(
        lambda part: arrays.reshape(arrays.transpose(part), shape)
    )
    return result


def _by_chirp(x: Signal, most: int, sign: int) -> Complex:
    """Bluestein's identity, kt = (k² + t² - (k - t)²) / 2, makes it a convolution of fixed size."""
    length, last, size = x.shape[-1], x.rank - 1, 2 ** (2 * most - 2).bit_length()
    places, around = arrays.arange(length), arrays.arange(size)
    distance = binary("Min", around, size - around)
    chirp = _roots(places * places, 2 * length, sign)
    kernel = transform(_roots(distance * distance, 2 * length, -sign), 0, size, size, -1)
    spectrum = _times(transform(_times(x, chirp), last, size, size, -1), kernel)
    return _times(transform(spectrum, last, size, length, 1).map(lambda part: part / size), chirp)
