"""What follows from a matrix's singular values, by Jacobi's rotations of its columns.

Singular vectors and eigenvectors themselves have no rule: their signs are the solver's own choice,
so a few test inputs could agree with torch where others do not.
"""

from __future__ import annotations

from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.iteration import repeat
from modelkiln.tensors.operators.creation import eye
from modelkiln.tensors.operators.reductions import norm
from modelkiln.tensors.operators.registry import RULES, floats, rule
from modelkiln.tensors.operators.shapes import flip
from modelkiln.tensors.operators.solvers import row_numbers
from modelkiln.tensors.operators.sorting import topk
from modelkiln.tensors.tensor import Operand, Tensor, as_tensor, binary, where

_OF_ALL_VALUES = {"nuc": "ReduceSum", 2: "ReduceMax", -2: "ReduceMin"}


def _rotated(a: Tensor, with_basis: bool) -> tuple[Tensor, Tensor, Tensor]:
    """U, the singular values as a row in no order, and V; there is one for each column."""
    (height, width), batch = a.shape[-2:], a.shape[:-2]
    scale = arrays.reduce("ReduceMax", arrays.pad(abs(a), [(0, 1), (0, 1)]), [-2, -1], True)
    scale = where(scale > 0, scale, 1.0)
    basis = arrays.expand(eye(width, dtype=a.dtype), [*batch, width, width])
    places, seats = arrays.arange(width), width // 2 * 2 + 1

    def rotate(iteration: Tensor, table: Tensor) -> list[Tensor]:
        partner = binary("Mod", iteration + seats - places, seats)  # a round robin
        partner = where(partner < width, partner, places)
        other = arrays.take(table, -1, partner)
        mine, theirs = (arrays.narrow(x, -2, 0, height) for x in (table, other))
        overlap, own = (arrays.total(mine * x, -2, True) for x in (theirs, mine))
        gap = arrays.take(own, -1, partner) - own
        reach = abs(gap) + (gap * gap + 4 * overlap * overlap).apply("Sqrt")
        is_first = (gap > 0) | (gap.equals(0) & (places < partner))
        tangent = where(is_first, overlap, -overlap) * 2 / reach
        tangent = where(reach.equals(0) | partner.equals(places), 0.0, tangent)
        return [(table - tangent * other) / (1 + tangent * tangent).apply("Sqrt")]

    # An ill-conditioned matrix takes about twice log2(width) sweeps to settle.
    sweeps = 4 + 3 * (arrays.most_of(width) or 2**10).bit_length()
    start = arrays.cat([a / scale, basis][: 1 + with_basis], -2)
    [table] = repeat(seats * sweeps, [start], rotate)
    lengths = norm(left := arrays.narrow(table, -2, 0, height), 2, -2, True)
    right = arrays.narrow(table, -2, height, width * with_basis)
    return left / where(lengths > 0, lengths, 1.0), lengths * scale, right


def _is_wide(a: Tensor) -> bool:
    return symbols.known(a.shape[-2] < a.shape[-1])


@rule("linalg_svdvals")
def singular_values(a: Tensor, driver: Any = None) -> Tensor:
    values = _rotated(arrays.transpose(a) if _is_wide(floats(a)) else a, False)[1]
    return topk(arrays.take(values, -2, 0), symbols.minimum(*a.shape[-2:]))[0]


@rule("linalg_matrix_norm", "linalg_norm")
def spectral_norm(
    a: Tensor, order: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    axes = [a.axis(axis) for axis in dim or range(a.rank)]
    if order not in _OF_ALL_VALUES or len(axes) != 2:
        raise NoRule("it has no ONNX form")
    others = [axis for axis in range(a.rank) if axis not in axes]
    values = singular_values(arrays.permute(a.to(dtype), [*others, *axes]))
    shape = [1 if at in axes else n for at, n in enumerate(a.shape) if keepdim or at in others]
    return arrays.reshape(arrays.reduce(_OF_ALL_VALUES[order], values, -1), shape)


RULES["nuclear_norm"] = lambda a, keepdim=False: spectral_norm(a, "nuc", None, keepdim)
RULES["nuclear_norm.dim"] = lambda a, dim, keepdim=False: spectral_norm(a, "nuc", dim, keepdim)


def _mirrored(a: Tensor, side: str = "L") -> Tensor:
    is_lower = row_numbers(a) >= arrays.arange(a.shape[-1])
    return where(is_lower if side.upper() == "L" else ~is_lower, a, arrays.transpose(a))


@rule("linalg_eigvalsh")
def eigenvalues(a: Tensor, side: str = "L") -> Tensor:
    """Shifted so that none is negative, they are the singular values."""
    a = _mirrored(a, side)
    shift = norm(a, 2, [-2, -1], True)
    values = singular_values(a + shift * eye(a.shape[-1], dtype=a.dtype))
    return flip(values, [-1]) - arrays.take(shift, -1, 0)


def _counts(values: Tensor, a: Tensor, atol: Operand, rtol: Operand) -> Tensor:
    """Which singular values, given as a row, are not taken for zero."""
    atol = as_tensor(0.0 if atol is None else atol, a.dtype)
    if rtol is None:
        rtol = where(atol > 0, 0.0, torch.finfo(a.dtype).eps * symbols.maximum(*a.shape[-2:]))
    atol, rtol = (arrays.reshape(t, [*t.shape, 1, 1]) for t in (atol, as_tensor(rtol, a.dtype)))
    largest = arrays.reduce("ReduceMax", arrays.pad(values, [(0, 1)]), -1, True)
    return values > binary("Max", atol, rtol * largest)


@rule("linalg_pinv.atol_rtol_tensor", "linalg_pinv.atol_rtol_float")
def pseudo_inverse(
    a: Tensor, atol: Operand = None, rtol: Operand = None, hermitian: bool = False
) -> Tensor:
    if _is_wide(a):
        return arrays.transpose(pseudo_inverse(arrays.transpose(a), atol, rtol))
    left, values, right = _rotated(_mirrored(a) if hermitian else a, True)
    gains = where(_counts(values, a, atol, rtol), 1 / values, 0.0)
    return arrays.matmul(right * gains, arrays.transpose(left))


@rule("linalg_matrix_rank.atol_rtol_tensor", "linalg_matrix_rank.atol_rtol_float")
def rank(a: Tensor, atol: Operand = None, rtol: Operand = None, hermitian: bool = False) -> Tensor:
    values = arrays.unsqueeze(singular_values(_mirrored(a) if hermitian else a), -2)
    return arrays.total(_counts(values, a, atol, rtol), [-2, -1])


@rule("linalg_pinv", "pinverse")
def pseudo_inverse_by_ratio(a: Tensor, rcond: Operand, hermitian: bool = False) -> Tensor:
    return pseudo_inverse(a, 0.0, rcond, hermitian)


@rule("linalg_matrix_rank")
def rank_above(a: Tensor, least: Operand, hermitian: bool = False) -> Tensor:
    return rank(a, least, 0.0, hermitian)
