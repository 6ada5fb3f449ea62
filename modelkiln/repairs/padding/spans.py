"""Bounds on the valid elements of a node's result, since a size may be computed from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from modelkiln.graph.bounds import ANYTHING, Interval
from modelkiln.graph.bounds.size_bounds import SizeBounds
from modelkiln.repairs.padding.values import Padded
from modelkiln.tensors import symbols
from modelkiln.tensors.tensor import Size


class Spans(SizeBounds):
    """Bounds `result`, from the spans of the tensors that were found before it."""

    extremes = staticmethod(symbols.extremes)

    def __init__(self, found: Mapping[ir.Value, object], result: ir.Value, assumed: bool) -> None:
        super().__init__()
        self._found, self._result, self._assumed = found, result, assumed

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return x.onnx_dtype if isinstance(x := self._found.get(value), Padded) else None

    def shape(self, value: ir.Value) -> Sequence[Size] | None:
        return x.sizes if isinstance(x := self._found.get(value), Padded) else None

    def given(self, value: ir.Value) -> Interval | None:
        if value is self._result:
            return None
        x = self._found.get(value)
        return x.spans[self._assumed] if isinstance(x, Padded) else ANYTHING
