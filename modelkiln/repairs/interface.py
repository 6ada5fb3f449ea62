"""What a spec promises of an engine's inputs and outputs, whichever TensorRT builds it.

One TensorRT takes a size that depends on the data, and another does not. So what the spec asks for
is decided from the graph alone, and no refusal changes the interface afterwards.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.contracts.spec import Spec
from modelkiln.graph import graphs
from modelkiln.graph.sizes import Sizes
from modelkiln.repairs.conditions import Kind, faults
from modelkiln.repairs.context import Context
from modelkiln.repairs.padding.data_dependence import follows_data, makes_a_count, size_operands
from modelkiln.repairs.registry import SHARED, rules_in
from modelkiln.repairs.structure import loops

SELECTED = frozenset(
    {Kind.NONZERO, Kind.SUPPRESSION, Kind.UNIQUE, Kind.SIZE_FROM_DATA, Kind.SIZE_FROM_FLOAT_INPUT}
)
"""The faults that only padding removes."""
COUNTS = SELECTED | {
    *(Kind.SIZE_FROM_LOOP, Kind.SIZE_FROM_BRANCH, Kind.SIZE_PER_ITERATION, Kind.NESTED_DATA_SIZE),
    *(Kind.CHANGING_CARRY, Kind.UNFINISHED_STACK, Kind.BRANCH_SHAPES, Kind.DYNAMIC_DEPTH),
}
"""All that padding removes, where the data is behind them."""


def is_asked_for(spec: Spec) -> bool:
    """Whether the spec asks for padding or for wider types before any refusal."""
    is_asked = spec.repairs == "all" or (spec.repairs == "safe" and spec.pad_to is not None)
    return is_asked and spec.repaired_for == "tensorrt"


def is_to_be_padded(node: ir.Node, context: Context) -> bool:
    """Whether the node makes a size that depends on the data, and the spec asks for padding.

    The `k` of `x[:k]` is no such size if it is an integer input, since it is known before the
    engine runs. It is padded all the same if a repair that some TensorRT needs must have its bound.
    """
    if not is_asked_for(context.spec):
        return False
    if node.op_type == "Loop" and loops.stacks_until_stopped(node):
        return True
    if not makes_a_count(node, context):
        return False
    kinds = {fault.kind for fault in faults(context) if fault.node is node} & COUNTS
    is_a_size = node.op_type != "Loop" or loops.stacks(node)
    sources = list(graphs.reaching(size_operands(node))) if is_a_size else []
    if kinds == {Kind.SIZE_FROM_LOOP}:  # which may only compute with shapes
        return any(value in context.model.graph.inputs for value in sources)
    return bool(kinds) or any(map(_sums_data, sources)) or context.once(_is_awaited)


def _sums_data(value: ir.Value) -> bool:
    """As `durations.sum()` and `lengths.max()` do."""
    maker = value.producer()
    return maker is not None and maker.op_type.startswith("Reduce") and follows_data(value)


def _is_awaited(context: Context) -> bool:
    rules, nodes = rules_in(SHARED), context.model.graph.all_nodes()
    return any(rule.awaits_padding(node, context) for node in nodes for rule in rules)


def unpadded(context: Context) -> ir.Node | None:
    """A node whose size breaks the promise: it may reach an output, or `pad_to` is to bound it."""
    graph = context.model.graph
    node = next((node for node in graph.all_nodes() if is_to_be_padded(node, context)), None)
    if node is None or context.spec.pad_to is not None:
        return node
    return node if any(_has_a_count(value, context.sizes) for value in graph.outputs) else None


def _has_a_count(value: ir.Value, sizes: Sizes) -> bool:
    rank = sizes.rank(value)
    return rank is None or any(sizes.follows_data(value, axis) for axis in range(rank))


def of(context: Context) -> object:
    """Equal for two graphs that a caller would use alike."""
    return context.shapes.inputs, context.outputs, context.overflow
