"""Matrix products. Both operands get zeros in the padding of an axis that is summed over."""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.repairs.padding.broadcasting import stretched
from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.values import Padded, common, filled, matched
from modelkiln.tensors.tensor import Size, Tensor, broadcast_shape


def _summable(a: Padded, left: int, b: Padded, right: int) -> tuple[Padded, Padded]:
    size = common([a.sizes[left], b.sizes[right]])
    a, b = matched(a, a.resized(left, size)), matched(b, b.resized(right, size))
    return Padded(filled(a, 0, [left]), a.sizes), Padded(filled(b, 0, [right]), b.sizes)


@handles("MatMul")
def matmul(call: Call) -> Sequence[Padded]:
    a, b = _summable(call[0], call[0].rank - 1, call[1], max(call[1].rank - 2, 0))
    batch = broadcast_shape(a.sizes[:-2], b.sizes[:-2])
    tensors = [stretched(x, [*batch, *x.sizes[-2:]]) for x in (a, b)]
    return call.again(tensors, [*batch, *a.sizes[-2:-1], *(b.sizes[-1:] if b.rank > 1 else [])])


@handles("Gemm")
def gemm(call: Call) -> Sequence[Padded]:
    left, right = 1 - call.attribute("transA"), call.attribute("transB")
    a, b = _summable(call[0], left, call[1], right)
    sizes = [a.sizes[1 - left], b.sizes[1 - right]]
    bias = [stretched(x, sizes) for x in call.given[2:]]
    return call.again([a.tensor, b.tensor, *bias], sizes)


@handles("Einsum")
def einsum(call: Call) -> Sequence[Padded]:
    given, arrow, result = call.attribute("equation").replace(" ", "").partition("->")
    if "." in given:
        raise call.decline("its equation has an ellipsis")
    result = result if arrow else "".join(sorted(c for c in given if given.count(c) == 1))
    terms = list(zip(given.split(","), call.given, strict=True))
    sizes: dict[str, Size] = {}
    for letters, x in terms:
        for letter, size in zip(letters, x.sizes, strict=True):
            [sizes[letter]] = broadcast_shape([sizes.get(letter, 1)], [size])
    tensors: list[Tensor] = []
    for letters, x in terms:
        own = [1 if size == 1 else sizes[c] for c, size in zip(letters, x.sizes, strict=True)]
        tensors.append(filled(Padded(stretched(x, own), tuple(own)), 0))
    return call.again(tensors, [sizes[letter] for letter in result.replace(",", "")])
