"""Bounds on the elements of a traced tensor, for a size that is read from one."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from modelkiln.graph.bounds import Interval, hull
from modelkiln.graph.bounds.size_bounds import SizeBounds
from modelkiln.graph.bounds.weights import of_array
from modelkiln.targets.executorch.translation.ranges import bounds_of
from modelkiln.targets.executorch.translation.values import (
    Constant,
    Size,
    Symbolic,
    Value,
    shape_of,
)


class Intervals(SizeBounds):
    extremes = staticmethod(bounds_of)

    def __init__(
        self,
        values: Mapping[ir.Value, Value],
        stated: Mapping[ir.Value, Interval],
        outer: Intervals | None,
    ) -> None:
        """`stated` bounds the graph's inputs, and `outer` the values of the graph around it."""
        super().__init__()
        self._values, self._stated, self._outer = values, stated, outer

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        x = self._values.get(value)
        return from_torch_dtype(x.dtype) if isinstance(x, Tensor | Constant | Symbolic) else None

    def shape(self, value: ir.Value) -> list[Size] | None:
        x = self._values.get(value)
        return shape_of(x) if isinstance(x, Tensor | Constant | Symbolic) else None

    def given(self, value: ir.Value) -> Interval | None:
        x = self._values.get(value)
        if isinstance(x, Constant):
            return of_array(x.array, not x.dtype.is_floating_point)
        if isinstance(x, Symbolic):
            found = hull(*(Interval(*bounds_of(size)) for size in x.array.flat))
            return Interval(found.low / x.per, found.high / x.per)
        if self._outer and value in self._outer._values:
            return self._outer.of(value)
        return self._stated.get(value)
