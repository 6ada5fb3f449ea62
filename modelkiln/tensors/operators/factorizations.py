"""LU and QR factors, with the pivots and signs that LAPACK chooses, and the matrix exponential."""

from __future__ import annotations

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.iteration import repeat
from modelkiln.tensors.operators import solvers
from modelkiln.tensors.operators.creation import eye
from modelkiln.tensors.operators.reductions import norm, position
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.operators.solvers import each_row, row_numbers, substitute
from modelkiln.tensors.tensor import Size, Tensor, binary, where

_TAYLOR_TERMS = 10
_MOST_SQUARINGS = 128


def _steps(a: Tensor) -> Size:
    return symbols.minimum(*a.shape[-2:])


def _columns(a: Tensor) -> Tensor:
    return arrays.arange(a.shape[-1])


def _upper(a: Tensor, rows: Size) -> Tensor:
    return arrays.narrow(where(row_numbers(a) <= _columns(a), a, 0.0), -2, 0, rows)


def _first_zero(a: Tensor) -> Tensor:
    """LAPACK's status: the place of the first zero on the diagonal, counted from one."""
    zeros = RULES["diagonal"](a, 0, -2, -1).equals(0)
    return position("ArgMax", arrays.pad(zeros, [(1, 0)]), -1).to(torch.int32)


@rule("linalg_lu_factor_ex")
def lu_factor(a: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    if not pivot:
        raise NoRule("it factors without pivoting")
    rows, columns = row_numbers(a), _columns(a)

    def clear_column(step: Tensor, table: Tensor, swaps: Tensor) -> list[Tensor]:
        table, chosen, best = solvers.swap_in_pivot(table, step)
        size = arrays.take(chosen, -1, step)
        shares = arrays.take(table, -1, step) / where(size.equals(0), 1.0, size)
        cleared = where(columns.equals(step), shares, table - shares * chosen)
        table = where((rows > step) & (columns >= step), cleared, table)
        return [table, where(columns.equals(step), best + 1, swaps)]

    none = arrays.full([*a.shape[:-2], 1, a.shape[-1]], 0, torch.int64)
    table, swaps = each_row(_steps(a), [a, none], clear_column)
    swaps = arrays.narrow(arrays.take(swaps, -2, 0), -1, 0, _steps(a))
    return table, swaps.to(torch.int32), _first_zero(table)


def _permutation(swaps: Tensor, size: Size, dtype: torch.dtype) -> Tensor:
    places = arrays.arange(size)

    def swap(step: Tensor, order: Tensor) -> list[Tensor]:
        other = arrays.take(swaps, -1, step).to(torch.int64) - 1
        source = where(places.equals(step), other, where(places.equals(other), step, places))
        return [arrays.gather(order, -1, source)]

    start = arrays.expand(places, [*swaps.shape[:-1], size])
    [order] = each_row(swaps.shape[-1], [start], swap)
    return arrays.unsqueeze(places, 1).equals(arrays.unsqueeze(order, -2)).to(dtype)


@rule("lu_unpack")
def lu_unpack(
    table: Tensor, swaps: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, ...]:
    rows, columns, nothing = row_numbers(table), _columns(table), arrays.full([0], 0, table.dtype)
    lower = where(rows > columns, table, rows.equals(columns), table.dtype)
    factors = arrays.narrow(lower, -1, 0, _steps(table)), _upper(table, _steps(table))
    return (
        _permutation(swaps, table.shape[-2], table.dtype) if unpack_pivots else nothing,
        *(factors if unpack_data else (nothing, nothing)),
    )


@rule("linalg_lu_solve")
def lu_solve(
    table: Tensor, swaps: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return arrays.transpose(lu_solve(table, swaps, arrays.transpose(b), True, not adjoint))
    order = _permutation(swaps, table.shape[-2], table.dtype)
    if adjoint:
        table = arrays.transpose(table)
        return arrays.matmul(order, substitute(table, substitute(table, b, False), True, True))
    b = arrays.matmul(arrays.transpose(order), b)
    return substitute(table, substitute(table, b, False, True), True)


@rule("linalg_lu")
def lu(a: Tensor, pivot: bool = True) -> tuple[Tensor, ...]:
    table, swaps, _ = lu_factor(a, pivot)
    return lu_unpack(table, swaps)


RULES |= {
    "linalg_lu_factor": lambda a, pivot=True: lu_factor(a, pivot)[:2],
    "_lu_with_info": lu_factor,
    "lu_solve": lambda b, table, swaps: lu_solve(table, swaps, b),
}


def _reflected(x: Tensor, mirror: Tensor, gain: Tensor) -> Tensor:
    return x - gain * mirror * arrays.total(mirror * x, -2, True)


@rule("geqrf")
def reflections(a: Tensor) -> tuple[Tensor, Tensor]:
    """R with Householder's vectors below its diagonal, and their gains."""
    rows, columns = row_numbers(a), _columns(a)

    def clear_column(step: Tensor, table: Tensor, gains: Tensor) -> list[Tensor]:
        column = arrays.take(table, -1, step)
        head, tail = arrays.take(column, -2, step), where(rows > step, column, 0.0)
        is_clear = (rest := arrays.total(tail * tail, -2, True)).equals(0)
        length = (head * head + rest).apply("Sqrt")
        top = where(is_clear, head, where(head < 0, length, -length))
        gain = where(is_clear, 0.0, (top - head) / top)
        mirror = where(rows.equals(step), 1.0, tail / where(is_clear, 1.0, head - top))
        done = where(rows > step, mirror, where(rows < step, column, top))
        table = where(columns > step, _reflected(table, mirror, gain), table)
        return [where(columns.equals(step), done, table), where(columns.equals(step), gain, gains)]

    none = arrays.full([*a.shape[:-2], 1, a.shape[-1]], 0, a.dtype)
    table, gains = each_row(_steps(a), [a, none], clear_column)
    return table, arrays.narrow(arrays.take(gains, -2, 0), -1, 0, _steps(a))


@rule("ormqr")
def times_q(
    table: Tensor, gains: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if not left:
        return arrays.transpose(times_q(table, gains, arrays.transpose(x), True, not transpose))
    rows, count = row_numbers(table), gains.shape[-1]

    def reflect(iteration: Tensor, x: Tensor) -> list[Tensor]:
        step = iteration if transpose else count - 1 - iteration
        mirror = where(rows > step, arrays.take(table, -1, step), rows.equals(step), table.dtype)
        return [_reflected(x, mirror, arrays.unsqueeze(arrays.take(gains, -1, step), -1))]

    return each_row(count, [arrays.expand(x, [*table.shape[:-2], *x.shape[-2:]])], reflect)[0]


@rule("linalg_householder_product", "orgqr")
def q_of(table: Tensor, gains: Tensor, columns: Size = None) -> Tensor:
    columns = arrays.arange(table.shape[-1] if columns is None else columns)
    return times_q(table, gains, row_numbers(table).equals(columns).to(table.dtype))


@rule("linalg_qr")
def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    (table, gains), size = reflections(a), a.shape[-2] if mode == "complete" else _steps(a)
    q = arrays.full([0], 0, a.dtype) if mode == "r" else q_of(table, gains, size)
    return q, _upper(table, size)


@rule("linalg_matrix_exp", "matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    """Taylor's series of the matrix halved until it is small, then as many squarings."""
    size = arrays.reduce("ReduceMax", arrays.pad(norm(a, 1, -2, True), [(0, 1)], 1.0), -1, True)
    halvings = (RULES["log2"](size)).apply("Ceil")
    halvings = where(halvings < _MOST_SQUARINGS, halvings, 0.0)
    a, one = a / binary("Pow", 2.0, halvings), eye(a.shape[-1], dtype=a.dtype)
    result = one + a / _TAYLOR_TERMS
    for term in range(_TAYLOR_TERMS - 1, 0, -1):
        result = one + arrays.matmul(a, result) / term
    most = arrays.reduce("ReduceMax", arrays.pad(arrays.flat(halvings), [(0, 1)]), None)
    return repeat(
        most, [result], lambda iteration, x: [where(iteration < halvings, arrays.matmul(x, x), x)]
    )[0]
