"""Broadcasting. A count can be 1 at run time, and its one row then stands for them all."""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.repairs.padding.counts import capacity, is_count
from modelkiln.repairs.padding.values import Padded, fit, places, rows
from modelkiln.tensors import symbols
from modelkiln.tensors.symbols import known
from modelkiln.tensors.tensor import Size, Tensor, broadcast_shape, scalar, where


def broadcast(operands: Sequence[Padded]) -> tuple[list[Tensor], list[Size]]:
    """Tensors that ONNX can broadcast as they are, and the sizes of the result."""
    sizes = broadcast_shape(*(x.sizes for x in operands))
    return [stretched(x, sizes) for x in operands], sizes


def stretched(x: Padded, sizes: Sequence[Size]) -> Tensor:
    tensor = x.tensor
    for axis, (own, size) in enumerate(zip(x.sizes, sizes[len(sizes) - x.rank :], strict=True)):
        if own in (1, size) or not (is_count(own) or is_count(size)):
            continue
        is_one = symbols.equal(own, 1)
        if known(symbols.negation(is_one)):
            tensor = fit(tensor, axis, capacity(size))
        else:
            tensor = rows(tensor, axis, where(scalar(is_one), 0, places(capacity(size))))
    return tensor
