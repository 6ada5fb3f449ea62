"""Linear solves and determinants, in one step for each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.iteration import repeat
from modelkiln.tensors.operators.creation import eye
from modelkiln.tensors.operators.reductions import position
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number, product, static
from modelkiln.tensors.tensor import Size, Tensor, broadcast_shape, ints, where

MOST_UNROLLED = 4
"""Up to this many rows the steps are written out. More become a Loop with one iteration a row."""


def each_row(
    count: Size, state: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> Sequence[Tensor]:
    """`step` takes the row's number, as a vector of one index, and the state."""
    if not arrays.is_static(count) or count > MOST_UNROLLED:
        return repeat(count, state, lambda iteration, *rest: step(arrays.flat(iteration), *rest))
    for row in range(count):
        state = step(ints([row]), *state)
    return state


def row_numbers(a: Tensor) -> Tensor:
    return arrays.unsqueeze(arrays.arange(a.shape[-2]), 1)


def swap_in_pivot(table: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With the best row from `step` on in that place; that row; and where it was."""
    rows = row_numbers(table)
    sizes = where(rows >= step, abs(arrays.take(table, -1, step)), -1.0)
    best = position("ArgMax", sizes, -2, True)
    chosen = arrays.gather(table, -2, arrays.expand(best, [*table.shape[:-2], 1, table.shape[-1]]))
    table = where(rows.equals(best), arrays.take(table, -2, step), table)
    return where(rows.equals(step), chosen, table), chosen, best


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting: the solution of ax = b, and the determinant's factors."""
    order, batch = a.shape[-1], broadcast_shape(a.shape[:-2], b.shape[:-2])
    rows = row_numbers(a)

    def clear_column(step: Tensor, table: Tensor, factors: Tensor) -> list[Tensor]:
        table, chosen, best = swap_in_pivot(table, step)
        pivot = arrays.take(chosen, -1, step)
        factors = where(rows.equals(step), where(best.equals(step), pivot, -pivot), factors)
        chosen = chosen / where(pivot.equals(0), 1.0, pivot)  # singular: the determinant is zero
        cleared = table - arrays.take(table, -1, step) * chosen
        return [where(rows.equals(step), chosen, cleared), factors]

    table = arrays.cat([arrays.expand(x, [*batch, *x.shape[-2:]]) for x in (a, b)], -1)
    ones = arrays.full([*batch, a.shape[-2], 1], 1, a.dtype)
    table, factors = each_row(order, [table, ones], clear_column)
    return arrays.narrow(table, -1, order, b.shape[-1]), arrays.squeeze(factors, [len(batch) + 1])


def _is_vector(a: Tensor, b: Tensor) -> bool:
    return b.rank == 1 or (b.rank == a.rank - 1 and b.shape == a.shape[:-1])


@rule("linalg_solve")
def solve(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    if _is_vector(a, b):
        return arrays.take(_eliminate(a, arrays.unsqueeze(b, -1))[0], -1, 0)
    if left:
        return _eliminate(a, b)[0]
    return arrays.transpose(_eliminate(arrays.transpose(a), arrays.transpose(b))[0])


@rule("linalg_inv", "inverse")
def inverse(a: Tensor) -> Tensor:
    return _eliminate(a, eye(a.shape[-1], dtype=a.dtype))[0]


def _determinant_factors(a: Tensor) -> Tensor:
    nothing = arrays.full([*a.shape[:-1], 1], 0, a.dtype)
    return arrays.pad(_eliminate(a, nothing)[1], [(1, 0)], 1.0)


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


def substitute(a: Tensor, b: Tensor, upper: bool, unit_diagonal: bool = False) -> Tensor:
    """The solution of ax = b, reading one triangle of `a` only."""
    order, rows = a.shape[-1], row_numbers(a)

    def solve_row(iteration: Tensor, b: Tensor) -> list[Tensor]:
        step = order - 1 - iteration if upper else iteration
        column, solved = arrays.take(a, -1, step), arrays.take(b, -2, step)
        solved = solved if unit_diagonal else solved / arrays.take(column, -2, step)
        b = where(rows < step if upper else rows > step, b - column * solved, b)
        return [where(rows.equals(step), solved, b)]

    b = arrays.expand(b, [*broadcast_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]])
    return each_row(order, [b], solve_row)[0]


@rule("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return substitute(a, b, upper, unitriangular)
    a, b = arrays.transpose(a), arrays.transpose(b)
    return arrays.transpose(substitute(a, b, not upper, unitriangular))


@rule("triangular_solve")
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = substitute(arrays.transpose(a) if transpose else a, b, upper != transpose, unitriangular)
    return x, arrays.expand(a, [*x.shape[:-2], *a.shape[-2:]])


@rule("linalg_cholesky", "cholesky")
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    rows = row_numbers(a)

    def take_column(step: Tensor, a: Tensor) -> list[Tensor]:
        column = arrays.take(a, -1, step)
        column = where(rows >= step, column / arrays.take(column, -2, step).apply("Sqrt"), 0.0)
        rest = where(arrays.transpose(rows) > step, a - column * arrays.transpose(column), a)
        return [where(arrays.transpose(rows).equals(step), column, rest)]

    [lower] = each_row(a.shape[-1], [arrays.transpose(a) if upper else a], take_column)
    return arrays.transpose(lower) if upper else lower


@rule("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = arrays.transpose(factor) if upper else factor
    return substitute(arrays.transpose(lower), substitute(lower, b, False), True)


@rule("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


def _first_zero_pivot(a: Tensor) -> Tensor:
    """LAPACK's status: its place counted from one, or zero if there is none."""
    return position("ArgMax", _determinant_factors(a).equals(0), -1).to(torch.int32)


def _with_status(a: Tensor, solution: Tensor, axes: int = 2) -> tuple[Tensor, Tensor]:
    """torch divides by a zero pivot, so what it gives for a singular matrix is not finite."""
    status = _first_zero_pivot(a)
    is_singular = arrays.reshape(status, [*status.shape, *[1] * axes]) > 0
    return where(is_singular, math.nan, solution), status


RULES["linalg_inv_ex"] = lambda a, check_errors=False: _with_status(a, inverse(a))
RULES["linalg_solve_ex"] = lambda a, b, left=True, check_errors=False: _with_status(
    a, solve(a, b, left), 1 if _is_vector(a, b) else 2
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


@rule("linalg_tensorinv")
def tensor_inverse(a: Tensor, ind: Number = 2) -> Tensor:
    rows, columns = a.shape[: static(ind)], a.shape[static(ind) :]
    matrix = arrays.reshape(a, [product(rows), product(columns)])
    return arrays.reshape(inverse(matrix), [*columns, *rows])
