"""Finds the branches of a scripted model that no test input takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from modelkiln.contracts import frames
from modelkiln.contracts.codes import Caution
from modelkiln.contracts.refusal import caution
from modelkiln.contracts.report import Finding, Location
from modelkiln.sources.script_program import Graph, Node, ScriptProgram, nodes_in

# The spec fixes what these read, so a branch on them has no other side to test.
_FIXED = {"aten::dim", "aten::__is__", "aten::__isnot__", "prim::isinstance", "prim::dtype"}
_FIXED |= {"prim::device", "prim::is_cuda", "prim::layout", "aten::is_floating_point"}
_SIZES = {"aten::size", "aten::len", "aten::numel", "prim::shape"}
_COMPARISONS = {"aten::lt", "aten::le", "aten::gt", "aten::ge", "aten::eq", "aten::ne"}
_COMPARISONS |= {"prim::min", "prim::max"}


def size_thresholds(nodes: Iterable[Node]) -> set[int]:
    """Integer constants that are compared with other integers."""
    return {
        value.toIValue()
        for node in nodes
        if node.kind() in _COMPARISONS and all(v.type().kind() == "IntType" for v in node.inputs())
        for value in node.inputs()
        if value.node().kind() == "prim::Constant"
    }


def untaken(
    program: ScriptProgram,
    calls: Iterable[Sequence[Any]],
    varying: Sequence[bool],
    sizes_vary: bool,
) -> list[Finding]:
    """Runs a copy of the graph that ticks a counter in each branch that an input can decide."""
    if not any(
        _place_to_watch(node) for code in program.graphs() for node in code.findAllNodes("prim::If")
    ):
        return []
    graph = program.entry.inlined_graph
    arguments = list(graph.inputs())[1:]
    moving = {value.unique() for value, varies in zip(arguments, varying, strict=True) if varies}
    follow(graph, moving, lambda of: sizes_vary or of.kind() != "prim::Param")
    watched = [
        (node, place)
        for node in nodes_in(graph)
        if node.kind() == "prim::If" and node.input().unique() in moving
        if (place := _place_to_watch(node))
    ]
    if not watched:
        return []
    counts = torch.zeros(len(watched), 2)
    counted = _with_counters(graph, [node for node, _ in watched])
    for call in calls:
        counted(program.module._c, *call, counts)
        if counts.all():
            break
    taken: dict[Any, list[bool]] = {}
    for (_, place), row in zip(watched, counts.tolist(), strict=True):
        if any(row):  # else it lies inside another untaken branch
            sides = taken.setdefault(place, [False, False])
            sides[:] = (before or bool(now) for before, now in zip(sides, row, strict=True))
    return [
        caution(
            Caution.BRANCH_NOT_TESTED,
            f"The condition at {place} was never {'false' if sides[0] else 'true'} in the tests, "
            "so that side was not checked. Add samples that take it.",
            place,
        )
        for place, sides in taken.items()
        if not all(sides)
    ]


def _place_to_watch(branch: Node) -> Location | None:
    if any(map(_only_raises, branch.blocks())):  # a call that returned took its other side
        return None
    return frames.users_line(frames.frames(branch.sourceRange()))


def follow(graph: Graph, moving: set[int], through_sizes: Callable[[Node], bool]) -> None:
    """Adds the values that follow from those in `moving`. `through_sizes` is asked of a maker."""
    nodes, known = list(nodes_in(graph)), 0
    while known < (known := len(moving)):  # a branch or a loop comes before the nodes inside it
        _follow_once(nodes, moving, through_sizes)


def _follow_once(
    nodes: Sequence[Node], moving: set[int], through_sizes: Callable[[Node], bool]
) -> None:
    for node in nodes:
        kind = node.kind()
        if kind in _FIXED:
            continue
        if kind in _SIZES and not through_sizes(node.inputsAt(0).node()):
            continue
        blocks = list(node.blocks())
        sources = None  # for a node whose results each follow from their own values
        if kind == "prim::If" and node.input().unique() not in moving:
            sources = [block.outputs() for block in blocks]
        elif kind == "prim::TupleUnpack" and node.input().node().kind() == "prim::TupleConstruct":
            sources = [node.input().node().inputs()]
        if sources:
            for own, *sides in zip(node.outputs(), *sources, strict=True):
                moving.update(own.unique() for side in sides if side.unique() in moving)
            continue
        read = [*node.inputs(), *(value for block in blocks for value in block.outputs())]
        if any(value.unique() in moving for value in read):
            written = [*node.outputs(), *(value for block in blocks for value in block.inputs())]
            moving.update(value.unique() for value in written)


def _with_counters(graph: Graph, branches: Sequence[Node]) -> Any:
    counts = graph.addInput()
    counts.setType(torch._C.TensorType.get())
    for row, node in enumerate(branches):
        for side, block in enumerate(node.blocks()):
            with graph.insert_point_guard(next(block.nodes(), block.returnNode())):
                zero, one = graph.insertConstant(0), graph.insertConstant(1)
                pair = graph.insert("aten::select", [counts, zero, graph.insertConstant(row)])
                cell = graph.insert("aten::select", [pair, zero, graph.insertConstant(side)])
                graph.insert("aten::fill_", [cell, one])
    return torch._C._create_function_from_graph("counted", graph)


def _only_raises(block: Any) -> bool:
    return any(node.kind() == "prim::RaiseException" for node in block.nodes())
