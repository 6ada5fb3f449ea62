"""Linear solves and determinants that are small enough to write out, one step for each row."""

from __future__ import annotations

import torch

from modelkiln.export.lifter import arrays
from modelkiln.export.lifter.errors import NoRule
from modelkiln.export.lifter.rules.creation import eye
from modelkiln.export.lifter.rules.reductions import position
from modelkiln.export.lifter.rules.registry import RULES, rule
from modelkiln.export.lifter.symbols import Number, static
from modelkiln.export.lifter.tensor import Tensor, broadcast_shape, where

MAX_SOLVE = 64


def _order(matrix: Tensor) -> int:
    if (order := static(matrix.shape[-1])) > MAX_SOLVE:
        raise NoRule(f"its matrix has more than {MAX_SOLVE} rows")
    return int(order)


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Gauss-Jordan with partial pivoting: the solution of ax = b, and the determinant's factors."""
    order, batch = _order(a), broadcast_shape(a.shape[:-2], b.shape[:-2])
    rows = arrays.unsqueeze(arrays.arange(order), 1)
    table = arrays.cat([arrays.expand(x, [*batch, *x.shape[-2:]]) for x in (a, b)], -1)
    factors = []
    for step in range(order):
        sizes = where(rows >= step, abs(arrays.narrow(table, -1, step, 1)), -1.0)
        best = position("ArgMax", sizes, -2, True)
        chosen = arrays.gather(table, -2, arrays.expand(best, [*batch, 1, table.shape[-1]]))
        table = where(rows.equals(best), arrays.narrow(table, -2, step, 1), table)
        pivot = arrays.narrow(chosen, -1, step, 1)
        factors.append(arrays.reshape(where(best.equals(step), pivot, -pivot), batch))
        chosen = chosen / where(pivot.equals(0), 1.0, pivot)  # singular: the determinant is zero
        table = where(rows.equals(step), chosen, table - arrays.narrow(table, -1, step, 1) * chosen)
    return arrays.narrow(table, -1, order, b.shape[-1]), factors


@rule("linalg_solve")
def solve(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    if b.rank == 1 or (b.rank == a.rank - 1 and b.shape == a.shape[:-1]):
        return arrays.take(_eliminate(a, arrays.unsqueeze(b, -1))[0], -1, 0)
    if left:
        return _eliminate(a, b)[0]
    return arrays.transpose(_eliminate(arrays.transpose(a), arrays.transpose(b))[0])


@rule("linalg_inv", "inverse")
def inverse(a: Tensor) -> Tensor:
    return _eliminate(a, eye(_order(a), dtype=a.dtype))[0]


def _determinant_factors(a: Tensor) -> Tensor:
    one = arrays.full(a.shape[:-2], 1, a.dtype)
    return arrays.stack([one, *_eliminate(a, arrays.narrow(a, -1, 0, min(_order(a), 1)))[1]], -1)


@rule("linalg_det", "det")
def determinant(a: Tensor) -> Tensor:
    return arrays.reduce("ReduceProd", _determinant_factors(a), -1)


@rule("linalg_slogdet", "slogdet")
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    factors = _determinant_factors(a)
    return arrays.reduce("ReduceProd", factors.apply("Sign"), -1), arrays.total(
        abs(factors).apply("Log"), -1
    )


@rule("logdet")
def logdet(a: Tensor) -> Tensor:
    sign, size = slogdet(a)
    return size + sign.apply("Log")


def _substitute(a: Tensor, b: Tensor, upper: bool, unit_diagonal: bool = False) -> Tensor:
    """The solution of ax = b, reading one triangle of `a` only."""
    order = _order(a)
    rows = arrays.unsqueeze(arrays.arange(order), 1)
    b = arrays.expand(b, [*broadcast_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]])
    for step in reversed(range(order)) if upper else range(order):
        column, solved = arrays.narrow(a, -1, step, 1), arrays.narrow(b, -2, step, 1)
        solved = solved if unit_diagonal else solved / arrays.narrow(column, -2, step, 1)
        b = where(rows < step if upper else rows > step, b - column * solved, b)
        b = where(rows.equals(step), solved, b)
    return b


@rule("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return _substitute(a, b, upper, unitriangular)
    a, b = arrays.transpose(a), arrays.transpose(b)
    return arrays.transpose(_substitute(a, b, not upper, unitriangular))


@rule("triangular_solve")
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = _substitute(arrays.transpose(a) if transpose else a, b, upper != transpose, unitriangular)
    return x, arrays.expand(a, [*x.shape[:-2], *a.shape[-2:]])


@rule("linalg_cholesky", "cholesky")
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    a, columns = arrays.transpose(a) if upper else a, []
    rows = arrays.unsqueeze(arrays.arange(_order(a)), 1)
    for step in range(_order(a)):
        column = arrays.narrow(a, -1, step, 1)
        column = where(rows >= step, column / arrays.narrow(column, -2, step, 1).apply("Sqrt"), 0.0)
        a = a - column * arrays.transpose(column)
        columns.append(column)
    lower = arrays.cat(columns or [a], -1)
    return arrays.transpose(lower) if upper else lower


@rule("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = arrays.transpose(factor) if upper else factor
    return _substitute(arrays.transpose(lower), _substitute(lower, b, False), True)


@rule("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(eye(_order(factor), dtype=factor.dtype), factor, upper)


def _first_zero_pivot(a: Tensor) -> Tensor:
    """LAPACK's status: its place counted from one, or zero if there is none."""
    return position("ArgMax", _determinant_factors(a).equals(0), -1).to(torch.int32)


RULES["linalg_inv_ex"] = lambda a, check_errors=False: (inverse(a), _first_zero_pivot(a))
RULES["linalg_solve_ex"] = lambda a, b, left=True, check_errors=False: (
    solve(a, b, left),
    _first_zero_pivot(a),
)


@rule("linalg_matrix_power", "matrix_power")
def matrix_power(a: Tensor, exponent: Number) -> Tensor:
    if (exponent := static(exponent)) <= 0:
        identity = arrays.expand(eye(a.shape[-1], dtype=a.dtype), a.shape)
        return matrix_power(inverse(a), -exponent) if exponent else identity
    result = a
    for bit in f"{exponent:b}"[1:]:
        result = arrays.matmul(result, result)
        result = arrays.matmul(result, a) if bit == "1" else result
    return result
