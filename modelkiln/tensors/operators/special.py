"""Functions that ONNX lacks, from their series, to the precision of float32."""

from __future__ import annotations

import math
from functools import partial

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.operators.arithmetic import log1p
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.tensor import Tensor, constant, where

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
_TAIL = 2.0
"""From here on, 1 - erf(x) has lost too many digits."""
_NODES = 20
_SHIFT = 4
"""Stirling's series is exact enough from here on."""


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x²) erfc(x) in the tail, by Laplace's continued fraction."""
    fraction = x = arrays.clamp(x, _TAIL)
    for term in range(16, 0, -1):
        fraction = x + (term / 2) / fraction
    return (1 / _ROOT_PI) / fraction


@rule("erfc")
def erfc(x: Tensor) -> Tensor:
    x = x.floating()
    return where(x > _TAIL, _scaled_tail(x) * (-x * x).apply("Exp"), 1 - x.apply("Erf"))


@rule("special_erfcx")
def erfcx(x: Tensor) -> Tensor:
    x = x.floating()
    return where(x > _TAIL, _scaled_tail(x), (1 - x.apply("Erf")) * (x * x).apply("Exp"))


@rule("special_log_ndtr")
def log_ndtr(x: Tensor) -> Tensor:
    x = x.floating() / _ROOT_2
    return where(x < 0, (erfcx(-x) / 2).apply("Log") - x * x, log1p(erfc(x) / -2))


def _inverse_erfc(rest: Tensor) -> Tensor:
    """For 0 <= rest <= 1: Newton's method on log erfc, which is nearly a parabola."""
    target = rest.apply("Log")
    x = (_ROOT_PI**-2 - target).apply("Sqrt") - 1 / _ROOT_PI
    for _ in range(3):
        scaled = erfcx(x)
        x = x + (scaled.apply("Log") - x * x - target) * scaled * (_ROOT_PI / 2)
    return where(rest.equals(0), math.inf, x)


@rule("erfinv")
def erfinv(y: Tensor) -> Tensor:
    y = y.floating()
    near = y * (_ROOT_PI / 2) * (1 + y * y * (math.pi / 12 + y * y * (7 * math.pi**2 / 480)))
    return where(abs(y) < 0.1, near, _inverse_erfc(1 - abs(y)) * y.apply("Sign"))


@rule("special_ndtri")
def ndtri(p: Tensor) -> Tensor:
    p = p.floating()
    tail = _inverse_erfc(2 * where(p < 0.5, p, 1 - p)) * (p - 0.5).apply("Sign")
    return where(abs(p - 0.5) < 0.25, erfinv(2 * p - 1), tail) * _ROOT_2


def _angle(x: Tensor) -> Tensor:
    """πx, less whole multiples of π."""
    return (x - x.apply("Round")) * math.pi


@rule("lgamma")
def lgamma(x: Tensor) -> Tensor:
    x = x.floating()
    near = where(x < 0, 1 - x, x)
    far = near + _SHIFT
    small = 1 / (far * far)
    value = (far - 0.5) * (far.apply("Log") - 1) + (math.log(2 * math.pi) - 1) / 2
    value = value + (1 / 12 - small * (1 / 360 - small / 1260)) / far
    for step in range(_SHIFT):
        value = value - (near + step).apply("Log")
    reflected = math.log(math.pi) - abs(_angle(x).apply("Sin")).apply("Log") - value
    value = where(x.equals(1) | x.equals(2), 0.0, where(x < 0, reflected, value))
    return where(abs(x).equals(math.inf), math.inf, value)


@rule("digamma")
def digamma(x: Tensor) -> Tensor:
    x = x.floating()
    near = where(x < 0, 1 - x, x)
    far = near + _SHIFT
    small = 1 / (far * far)
    value = far.apply("Log") - 0.5 / far - small * (1 / 12 - small * (1 / 120 - small / 252))
    for step in range(_SHIFT):
        value = value - 1 / (near + step)
    reflected = where(_angle(x).equals(0), math.nan, value - math.pi / _angle(x).apply("Tan"))
    return where(x < 0, reflected, value)


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """exp(-|x|) I(x): its integral by the midpoint rule, or far out its series in 1 / x."""
    size = abs(x := x.floating())
    angles = (torch.arange(_NODES, dtype=torch.float64) + 0.5) * (math.pi / _NODES)
    heights, weights = (t.to(x.dtype) for t in (angles.cos() - 1, angles.sin() ** (2 * order)))
    near = arrays.mean(
        (arrays.unsqueeze(size, -1) * constant(heights)).apply("Exp") * constant(weights), -1
    )
    term = far = 1 / (size * (2 * math.pi)).apply("Sqrt")
    for step in range(1, 5):
        term = term * (((2 * step - 1) ** 2 - 4 * order) / (8 * step)) / size
        far = far + term
    if order:
        near, far = near * x, far * x.apply("Sign")
    return where(size < _NODES, near, far)


def _bessel(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel(order, x) * abs(x.floating()).apply("Exp")


for _order in (0, 1):
    RULES[f"special_i{_order}e"] = partial(_scaled_bessel, _order)
    RULES[f"special_i{_order}"] = partial(_bessel, _order)
    RULES[f"special_modified_bessel_i{_order}"] = partial(_bessel, _order)
RULES["i0"] = partial(_bessel, 0)
