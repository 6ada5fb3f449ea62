"""The faults of sizes that follow from values, and not from the inputs' shapes.

Before it runs, TensorRT computes on the host whatever plain arithmetic makes of inputs of fixed
shapes. An input that a size follows from in that way must be an integer, and is then no fault: its
values are part of the profile. Any other size is computed on the GPU, as the engine runs.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from modelkiln.contracts.domain import MOST_VALUES_OF_A_SIZE
from modelkiln.graph import nesting
from modelkiln.graph.sizes import Sizes
from modelkiln.repairs.conditions.control_flow import is_decided
from modelkiln.repairs.context import Context
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.padding.data_dependence import follows_data, size_operands
from modelkiln.repairs.structure import loops
from modelkiln.repairs.structure.high_rank import ELEMENTWISE

_SELECTIONS = {
    "NonZero": Kind.NONZERO,
    "NonMaxSuppression": Kind.SUPPRESSION,
    "Unique": Kind.UNIQUE,
    "Compress": Kind.UNIQUE,
}
_ON_THE_HOST = ELEMENTWISE | {
    *("CastLike", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Gemm", "IsInf"),
    *("IsNaN", "MatMul", "Pad", "Range", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
}


def kinds_at(node: ir.Node, context: Context) -> Iterator[Kind]:
    owner = nesting.owner_of(node.graph)
    if kind := _SELECTIONS.get(node.op_type):
        yield from (kind, Kind.NESTED_DATA_SIZE) if owner else (kind,)
    if node.op_type == "Loop" and not loops.stacks(node):
        return  # its number of iterations is then the size of nothing
    for value in _beyond_arithmetic(node):
        if (kind := _kind_of(value, context.sizes)) is None:
            continue
        yield kind
        # A loop may use such a size if it is computed before the loop.
        is_nested = owner and (owner.op_type == "If" or nesting.owner_of(value.graph))
        if is_nested and kind in (Kind.SIZE_FROM_DATA, Kind.SIZE_FROM_LOOP):
            yield Kind.NESTED_DATA_SIZE


def _beyond_arithmetic(node: ir.Node) -> Iterator[ir.Value]:
    """The values that the host starts from when it computes the node's sizes, other than shapes."""
    waiting, seen = size_operands(node), set[ir.Value]()
    waiting += node.inputs[4:] if node.op_type == "Slice" else ()
    while waiting:
        if (value := waiting.pop()) is None or value in seen or value.const_value is not None:
            continue
        seen.add(value)
        maker = value.producer()
        if maker and maker.op_type in ("Shape", "Size", "Constant"):
            continue
        if maker and _is_arithmetic(maker):
            waiting += maker.inputs
        else:
            yield value


def _kind_of(value: ir.Value, sizes: Sizes) -> Kind | None:
    maker = value.producer()
    if maker is None and nesting.owner_of(value.graph):
        return Kind.SIZE_PER_ITERATION
    if maker is None and _has_a_fixed_shape(value, sizes):
        if value.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
            return Kind.SIZE_FROM_FLOAT_INPUT
        if (sizes.elements(value) or 0) <= MOST_VALUES_OF_A_SIZE:
            return None
    if maker and maker.op_type == "Loop":
        return Kind.SIZE_FROM_LOOP
    if maker and maker.op_type == "If" and not is_decided(maker, sizes):
        return Kind.SIZE_FROM_BRANCH if _has_a_fixed_shape(value, sizes) else Kind.SIZE_FROM_DATA
    return Kind.SIZE_FROM_DATA if follows_data(value) else None


def _is_arithmetic(node: ir.Node) -> bool:
    return not node.domain and (node.op_type in _ON_THE_HOST or node.op_type.startswith("Reduce"))


def _has_a_fixed_shape(value: ir.Value, sizes: Sizes) -> bool:
    rank = sizes.rank(value)
    return rank is not None and all(sizes.fixed(value, axis) is not None for axis in range(rank))
