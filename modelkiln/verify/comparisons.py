"""What a graph compares, and which values of an input would meet the constants that it uses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.graph import graphs

_COMPARE = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_LIMIT = {"Clip", "Max", "Min"}
_HALVES = {"Round": (0.5, 1.5, 2.5, -0.5), "Floor": (-1, 1), "Ceil": (-1, 1)}
_KEEP_VALUES = {"Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"}
_KEEP_VALUES |= {"Squeeze", "Tile", "Transpose", "Unsqueeze", "Pad", "Relu", "Resize", "TopK"}
_KEEP_VALUES |= {"Gather", "GatherElements", "GatherND", "ReduceMax", "ReduceMin", "ReduceMean"}
_KEEP_VALUES |= {"MaxPool", "AveragePool", "GlobalAveragePool", "Floor", "Round", "Where", *_LIMIT}
_MOST_VALUES_OF_A_CONSTANT = 16
_MOST_STEPS_BACK = 16
_LARGEST = 1e7
"""A constant past this stands for an infinity."""


@dataclass(frozen=True)
class Comparison:
    node: ir.Node
    value: ir.Value
    other: ir.Value | float
    steers: bool
    """Whether a branch or a loop's end follows from it."""


def in_graph(graph: ir.Graph) -> list[Comparison]:
    """Those that an input's values or sizes reach. A branch and a divisor count as one each."""
    moving, steering = _moving(graph), _steering(graph)
    found = []
    for node in graph.all_nodes():
        op, operands = node.op_type, [value for value in node.inputs if value is not None]
        pairs: list[tuple[ir.Value, ir.Value | float]] = []
        if op in _COMPARE | _LIMIT:
            own, *others = sorted(operands, key=lambda value: value not in moving)
            pairs = [(own, other) for other in others]
        elif op == "If":
            pairs = [(operands[0], 0.5)]
        elif op in ("Div", "Mod", "Reciprocal", "Sign", "Log") or _is_cast_to_bool(node):
            pairs = [(operands[-1], 0.0)]
        steers = op == "If" or node in steering
        found += [Comparison(node, a, b, steers) for a, b in pairs if a in moving and a.dtype]
    return found


def constants_by_input(graph: ir.Graph, comparisons: list[Comparison]) -> dict[str, list[float]]:
    """Each constant, carried back to an input through the steps that can be undone."""
    wanted = [
        (each.value, constant)
        for each in comparisons
        if each.node.op_type != "If"
        for constant in _numbers(each.other)
    ]
    wanted += [
        (value, float(half))
        for node in graph.all_nodes()
        for half in _HALVES.get(node.op_type, ())
        if (value := node.inputs[0])
    ]
    found: dict[str, dict[float, None]] = {}
    for value, constant in wanted:
        for origin, number in _carried_back(value, constant, _MOST_STEPS_BACK):
            if origin in graph.inputs and (abs(number) <= _LARGEST or _is_integer(origin)):
                found.setdefault(str(origin.name), {})[number] = None
    return {name: list(numbers) for name, numbers in found.items()}


def _carried_back(value: ir.Value, number: float, steps: int) -> Iterator[tuple[ir.Value, float]]:
    if (node := value.producer()) is None:
        yield value, number
        return
    op, operands = node.op_type, [each for each in node.inputs if each is not None]
    before: list[tuple[ir.Value, float]] = []
    if op in _KEEP_VALUES:
        sources = {"Concat": operands[:4], "Where": operands[1:]}.get(op, operands[:1])
        before = [(source, number) for source in sources]
    elif op == "If":
        before = [(body.outputs[value.index() or 0], number) for body in graphs.subgraphs(node)]
    elif op in ("Abs", "Neg"):
        before = [(operands[0], each) for each in (-number, number)[: 1 + (op == "Abs")]]
    elif op in ("Add", "Sub", "Mul", "Div"):
        a, b = operands
        for c in _numbers(b)[:3]:
            undone = {
                "Add": number - c,
                "Sub": number + c,
                "Mul": c and number / c,
                "Div": number * c,
            }
            before.append((a, undone[op]))
        for c in _numbers(a)[:3]:
            undone = {"Add": number - c, "Sub": c - number, "Mul": c and number / c}
            before += [(b, undone[op])] if op in undone else []
    for source, earlier in before[:4] if steps else ():
        if np.isfinite(earlier):
            yield from _carried_back(source, earlier, (steps - 1) // len(before[:2]))


def _numbers(value: ir.Value | float) -> list[float]:
    if isinstance(value, float):
        return [value]
    maker = value.producer()
    if maker and maker.op_type in ("Cast", "CastLike", "Expand") and maker.inputs[0]:
        return _numbers(maker.inputs[0])
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size > _MOST_VALUES_OF_A_CONSTANT or tensor.dtype.is_string():
        return []
    return [float(n) for n in np.unique(tensor.numpy().astype(np.float64)) if np.isfinite(n)]


def _moving(graph: ir.Graph) -> set[ir.Value]:
    moving = set(graph.inputs)
    for node in graph.all_nodes():
        bodies = graphs.subgraphs(node)
        moving.update(value for body in bodies for value in body.inputs)
        if bodies or not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
    return moving


def _steering(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that a condition is put together from, as far back as its comparisons."""
    waiting = [node.inputs[0] for node in graph.all_nodes() if node.op_type == "If"]
    loops = [node for node in graph.all_nodes() if node.op_type == "Loop"]
    waiting += [v for n in loops for v in (*n.inputs[1:2], graphs.subgraphs(n)[0].outputs[0])]
    found: set[ir.Node] = set()
    while waiting:
        if (value := waiting.pop()) and (node := value.producer()) and node not in found:
            found.add(node)
            makers = [each for each in node.inputs if each is not None]
            waiting += [
                each for each in makers if each.dtype == ir.DataType.BOOL or _is_integer(each)
            ]
    return found


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def _is_cast_to_bool(node: ir.Node) -> bool:
    is_to_bool = node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL
    return is_to_bool and node.inputs[0] is not None and node.inputs[0].dtype != ir.DataType.BOOL
