"""Products, and solves that are small enough to write out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from modelkiln.export.lifter import arrays, symbols
from modelkiln.export.lifter.errors import NoRule
from modelkiln.export.lifter.rules import arithmetic
from modelkiln.export.lifter.rules.creation import eye
from modelkiln.export.lifter.rules.reductions import position
from modelkiln.export.lifter.rules.registry import RULES, rule
from modelkiln.export.lifter.symbols import Number, static
from modelkiln.export.lifter.tensor import Size, Tensor, broadcast_shape, emit, scalar, where

MAX_SOLVE = 64

RULES |= dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), arrays.matmul)


@rule("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.rank == weight.rank == 2 and x.is_float and symbols.known(x.shape[0] > 0):
        return emit("Gemm", [x, weight, bias], x.dtype, [x.shape[0], weight.shape[0]], transB=1)
    result = arrays.matmul(x, arrays.transpose(weight))
    return result if bias is None else result + bias


@rule("addmm", "baddbmm", "addmv")
def addmm(x: Tensor, a: Tensor, b: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    product = arrays.matmul(a, b) if alpha == 1 else arrays.matmul(a, b) * alpha
    return product if beta == 0 else arithmetic.add(product, x, beta)


@rule("einsum")
def einsum(equation: str, operands: Sequence[Tensor], path: Any = None) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        right = "..." * ("..." in left) + "".join(
            sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        )
    # Spelt out in lower case, which is all that every runtime takes.
    spans = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    spare = "0123456789"[: max(spans)]
    terms = [
        term.replace("...", spare[len(spare) - span :])
        for term, span in zip(terms, spans, strict=True)
    ]
    right = right.replace("...", spare)
    sizes: dict[str, Size] = {}
    for term, x in zip(terms, operands, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            sizes[letter] = broadcast_shape([sizes.get(letter, 1)], [size])[0]
    letters = {ord(letter): chr(ord("a") + index) for index, letter in enumerate(sizes)}
    inputs = [
        arrays.expand(x, [sizes[c] for c in term]) for term, x in zip(terms, operands, strict=True)
    ]
    text = f"{','.join(terms)}->{right}".translate(letters)
    return emit("Einsum", inputs, inputs[0].dtype, [sizes[c] for c in right], equation=text)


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


@rule("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = RULES["triu" if upper else "tril"](a)
    a = where(eye(_order(a)) > 0, 1.0, a) if unitriangular else a
    return (
        _eliminate(a, b)[0]
        if left
        else solve(a, arrays.expand(b, broadcast_shape([*a.shape[:-2], 1, 1], b.shape)), False)
    )


@rule("linalg_cholesky", "cholesky")
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    a, columns = arrays.transpose(a) if upper else a, []
    rows = arrays.unsqueeze(arrays.arange(_order(a)), 1)
    for step in range(_order(a)):
        column = arrays.narrow(a, -1, step, 1)
        column = where(
            rows >= step,
            column / arrays.narrow(column, -2, step, 1).apply("Sqrt"),
            scalar(0, a.dtype),
        )
        a = a - column * arrays.transpose(column)
        columns.append(column)
    return arrays.transpose(arrays.cat(columns, -1)) if upper else arrays.cat(columns, -1)


@rule("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = RULES["tril"](arrays.transpose(factor) if upper else factor)
    return _eliminate(arrays.transpose(lower), _eliminate(lower, b)[0])[0]


@rule("cdist", "_cdist_forward")
def cdist(a: Tensor, b: Tensor, order: Number = 2, _mode: Any = None) -> Tensor:
    distances: Tensor = RULES["norm"](arrays.unsqueeze(a, -2) - arrays.unsqueeze(b, -3), order, -1)
    return distances


@rule("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = einsum("...i,oij,...j->...o", [a, weight, b])
    return result if bias is None else result + bias
