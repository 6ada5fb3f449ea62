"""Products of matrices and vectors, and distances between them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import Raised
from modelkiln.tensors.operators import arithmetic
from modelkiln.tensors.operators.bins import repeated_places
from modelkiln.tensors.operators.reductions import norm
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Size, Tensor, broadcast_shape, emit, ints, scalar

RULES |= dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), arrays.matmul)
RULES["linalg_multi_dot"] = lambda matrices: reduce(arrays.matmul, matrices)


@rule("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_plain = x.rank == weight.rank == 2 and x.is_float
    if is_plain and symbols.known(x.numel > 0):
        return emit("Gemm", [x, weight, bias], x.dtype, [x.shape[0], weight.shape[0]], transB=1)
    result = arrays.matmul(x, arrays.transpose(weight))
    return result if bias is None else result + bias


@rule("addmm", "baddbmm", "addmv")
def addmm(x: Tensor, a: Tensor, b: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _added(x, arrays.matmul(a, b), beta, alpha)


@rule("addbmm")
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _added(x, arrays.reduce("ReduceSum", arrays.matmul(a, b), 0), beta, alpha)


def _added(x: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    if not product.is_float:
        beta, alpha = symbols.to_int(beta), symbols.to_int(alpha)
    product = product if alpha == 1 else product * alpha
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


@rule("cdist", "_cdist_forward")
def cdist(a: Tensor, b: Tensor, order: Number = 2, mode: int | None = None) -> Tensor:
    """Past 25 rows torch takes Euclidean distances by a matrix product, which saves memory."""
    many = symbols.known(symbols.either(a.shape[-2] > 25, b.shape[-2] > 25))
    if order != 2 or not (mode == 1 or (many and not mode)):
        return norm(arrays.unsqueeze(a, -2) - arrays.unsqueeze(b, -3), order, -1)
    squares = arrays.total(a * a, -1, True) + arrays.transpose(arrays.total(b * b, -1, True))
    return arrays.clamp(squares - 2 * arrays.matmul(a, arrays.transpose(b)), 0.0).apply("Sqrt")


@rule("pdist", "_pdist_forward")
def pdist(x: Tensor, order: Number = 2) -> Tensor:
    rows = arrays.arange(count := x.shape[0])
    # Row i is paired with the count - 1 - i rows after it.
    first = repeated_places(count - 1 - rows, count * (count - 1) // 2)
    before = arithmetic.floor_divide(first * (2 * count - 3 - first), 2)
    second = arrays.arange(first.numel) - before + 1
    return norm(arrays.take(x, 0, first) - arrays.take(x, 0, second), order, -1)


@rule("linalg_cross")
def linalg_cross(a: Tensor, b: Tensor, dim: Number = -1) -> Tensor:
    def turned(x: Tensor, steps: int) -> Tensor:
        return arrays.take(x, dim, ints([(axis + steps) % 3 for axis in range(3)]))

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


@rule("cross")
def cross(a: Tensor, b: Tensor, dim: Number = None) -> Tensor:
    """With no axis given, torch takes the first of size 3, even if that is the batch."""
    threes = (axis for axis, size in enumerate(a.shape) if symbols.equal(size, 3))
    if dim is None and (dim := next(threes, None)) is None:
        raise Raised("no axis has size 3")
    return linalg_cross(a, b, dim)


@rule("kron")
def kron(a: Tensor, b: Tensor) -> Tensor:
    rank = max(a.rank, b.rank)
    pairs = list(zip(*([*[1] * (rank - x.rank), *x.shape] for x in (a, b)), strict=True))
    a = arrays.reshape(a, [size for outer, _ in pairs for size in (outer, 1)])
    b = arrays.reshape(b, [size for _, inner in pairs for size in (1, inner)])
    return arrays.reshape(a * b, [outer * inner for outer, inner in pairs])


@rule("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = einsum("...i,oij,...j->...o", [a, weight, b])
    return result if bias is None else result + bias


@rule("cov")
def covariance(
    x: Tensor,
    correction: Number = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    rows = x.floating() if x.rank == 2 else arrays.reshape(x.floating(), [1, x.numel])
    weights = arrays.full(rows.shape[1:], 1, rows.dtype)
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given
    total = arrays.total(weights, None)
    centred = rows - arrays.total(rows * weights, 1, True) / total
    lost = (
        scalar(1.0, rows.dtype)
        if aweights is None
        else arrays.total(weights * aweights, None) / total
    )
    result = arrays.matmul(centred, arrays.transpose(centred * weights))
    result = result / arrays.clamp(total - lost * correction, 0.0)
    return arrays.reshape(result, []) if symbols.equal(rows.shape[0], 1) else result


@rule("corrcoef")
def correlation(x: Tensor) -> Tensor:
    if not (spread := covariance(x)).rank:
        return spread / spread
    sizes = RULES["diagonal"](spread, 0, 0, 1).apply("Sqrt")
    return arithmetic.clamp(spread / arrays.unsqueeze(sizes, 1) / sizes, -1, 1)
