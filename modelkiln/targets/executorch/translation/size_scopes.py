"""Keeps what a branch's side or a loop's body needs of a size from being taken as true outside it.

If a side adds three numbers to a selection, torch takes it to have three rows everywhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from modelkiln.targets.executorch.translation.ranges import bounds_of
from modelkiln.targets.executorch.translation.rules.shapes import selected
from modelkiln.targets.executorch.translation.values import Size, TraceAgain, read_size

_ISOLATED = "isolated"


@contextmanager
def isolated(
    node: ir.Node, operands: Sequence[Any], outer: Sequence[Any]
) -> Iterator[Sequence[Any]]:
    """Gives the operands to trace a body on. `outer` are the values around the node.

    If the body changes what torch knows of their sizes, tracing starts over, with sizes of its own.
    """
    if _ISOLATED in node.meta:
        yield _with_own_sizes(operands)
        return
    sizes = _sizes_from_data(outer)
    before = _known_of(sizes)
    yield operands
    if _known_of(sizes) != before:
        node.meta[_ISOLATED] = True
        raise TraceAgain


def _sizes_from_data(operands: Sequence[Any]) -> list[Size]:
    sizes = (size for x in operands for size in (x.shape if isinstance(x, Tensor) else [x]))
    return [size for size in sizes if has_free_unbacked_symbols(size)]


def _known_of(sizes: Sequence[Size]) -> list[tuple[str, float]]:
    """Each one's formula and its capacity."""
    return [(str(size.node.expr), bounds_of(size)[1]) for size in sizes]


def _with_own_sizes(operands: Sequence[Any]) -> list[Any]:
    """The same values, with each size from the data read anew."""
    distinct = {str(size): size for size in _sizes_from_data(operands)}
    own = {
        name: read_size(torch.scalar_tensor(size, dtype=torch.int64), *bounds_of(size))
        for name, size in distinct.items()
    }

    def renewed(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return own.get(str(x), x)
        for axis, name in enumerate(map(str, x.shape)):
            x = selected(x, axis, torch.arange(own[name])) if name in own else x
        return x

    return [*map(renewed, operands)]
