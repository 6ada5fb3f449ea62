"""Finds the steps whose integers may not fit the 32 bits that QNN and TensorRT 8 keep.

The bounds are taken from the graph as the model gave it. Those of a repaired graph are looser,
since `a - a // b * b` does not show that it is below `b`.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph.bounds import Interval
from modelkiln.graph.bounds.rules import RULES
from modelkiln.graph.graphs import subgraphs
from modelkiln.graph.inference import constant
from modelkiln.repairs.context import Context

LEAST, MOST = -(2**31), 2**31 - 1
CLAMPS = ("Min", "Max", "Clip")
"""A constant operand of these may be moved to the nearest number that fits."""

_NOTED_FOR = "modelkiln.widths_noted_for"
_REACHES = "modelkiln.reaches"
_TAKE_SETTINGS = ("Slice", "Shape", "Size")
MAY_WRAP = ("Add", "Sub", "Mul", "Pow", "MatMul", "ReduceSum", "ReduceProd", "CumSum")
_GIVE_POSITIONS = ("ArgMax", "ArgMin", "Shape", "Size")


def note(context: Context) -> None:
    """Writes what `too_wide` finds into the graph, where it outlasts the repairs."""
    graph, found = context.model.graph, _derived(context)
    graph.metadata_props[_NOTED_FOR] = _domain(context)
    for node in graph.all_nodes():
        node.metadata_props.pop(_REACHES, None)
        if node in found:
            node.metadata_props[_REACHES] = found[node]


def too_wide(context: Context) -> dict[ir.Node, str]:
    """Each step at which an integer first passes 32 bits, with how far it may go."""
    graph = context.model.graph
    if graph.metadata_props.get(_NOTED_FOR) != _domain(context):
        return _derived(context)
    nodes = (node for node in graph.all_nodes() if _REACHES in node.metadata_props)
    return {node: node.metadata_props[_REACHES] for node in nodes}


def _domain(context: Context) -> str:
    ranges = (context.shapes.value_range(item.name) for item in context.shapes.inputs)
    return ", ".join(f"{each.low} to {each.high}" for each in ranges)


def _derived(context: Context) -> dict[ir.Node, str]:
    found, unsure, wide = {}, set[ir.Value](), set[ir.Value]()
    for node in context.model.graph.all_nodes():
        given = [value for value in node.inputs if value is not None]
        if _is_unsure(node, given, unsure, context):
            unsure.update(value for value in node.outputs if value.dtype != ir.DataType.BOOL)
            given = [value for value in given if value.is_graph_input() and value not in unsure]
        else:
            given += [v for v in node.outputs if v.uses() or v.is_graph_output()]
        unsure.update(value for body in subgraphs(node) for value in body.inputs)
        if not wide.isdisjoint(given):  # the step before is the one to name
            wide.update(value for value in node.outputs if _is_integer(value))
        elif past := [v for v in given if v not in unsure and _passes(node, v, context)]:
            wide.update(value for value in node.outputs if _is_integer(value))
            found[node] = _extent(past[0], context.bounds.of(past[0]))
    return found


def _is_unsure(
    node: ir.Node, given: list[ir.Value], unsure: set[ir.Value], context: Context
) -> bool:
    """Whether its bounds say little: they multiply a layer's slack, or guess a size.

    Only the test inputs judge what is computed from there.
    """
    rule, results = RULES.get(node.op_type), node.outputs
    if rule is None or node.domain or subgraphs(node) or not _are_sized(given, context):
        return True
    if node.op_type in _GIVE_POSITIONS:
        return False
    if not unsure.isdisjoint(given):
        return True
    if _is_integer(results[0]):
        floats = (value for value in given[:1] if not _is_integer(value))
        return any(not context.bounds.of(value).is_finite for value in floats)
    return rule.is_loose and not (node.op_type == "Div" and constant(given[1]) is not None)


def _are_sized(values: list[ir.Value], context: Context) -> bool:
    ranks = [(value, context.bounds.rank(value)) for value in values]
    sizes = (context.bounds.size(v, axis) for v, rank in ranks for axis in range(rank or 0))
    return all(rank is not None for _, rank in ranks) and all(size.high < MOST for size in sizes)


def _passes(node: ir.Node, value: ir.Value, context: Context) -> bool:
    if not _is_integer(value) or node.op_type in _TAKE_SETTINGS:
        return False
    if node.op_type in CLAMPS and constant(value) is not None:
        return False
    bounds = context.bounds.of(value)
    if value.dtype == ir.DataType.INT32:  # torch wraps it round, and QNN holds it at the end
        is_made = value.producer() is node and node.op_type in MAY_WRAP
        return is_made and bounds == Interval(LEAST, MOST)
    # The least int32 loses its sign on its way out as an int64.
    return not bounds.is_within(LEAST + value.is_graph_output(), MOST)


def _extent(value: ir.Value, bounds: Interval) -> str:
    if value.producer() is None and value.const_value is None:
        return f"the input '{value.name}' may hold {bounds.low:,} to {bounds.high:,}"
    if value.dtype is not None and bounds == Interval(int(value.dtype.min), int(value.dtype.max)):
        return f"a result may be any {value.dtype.numpy().name}"
    return f"a value may be {max(bounds.low, bounds.high, key=abs):,}"


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()
