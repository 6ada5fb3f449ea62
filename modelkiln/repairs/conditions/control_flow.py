"""The faults of branches and loops. TensorRT works out their shapes without entering them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from modelkiln.graph import graphs, nesting, outlines
from modelkiln.graph.outlines import Outline
from modelkiln.graph.points import Point
from modelkiln.graph.sizes import Sizes
from modelkiln.repairs.conditions.operands import is_constant
from modelkiln.repairs.context import Context
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.padding.data_dependence import holds_a_while
from modelkiln.repairs.structure import loops
from modelkiln.repairs.structure.branch_ranks import COMPARISONS
from modelkiln.repairs.structure.copier import condition_of, sides

_NOT_ALWAYS_CHECKED = ("Concat", "MatMul", "Squeeze")


def kinds_at(node: ir.Node, context: Context) -> Iterator[Kind]:
    sizes = context.sizes
    if node.op_type == "Loop":
        if loops.changes_shape(node, sizes):
            yield Kind.CHANGING_CARRY
        if loops.counts_without_a_limit(node):
            yield Kind.UNLIMITED_COUNTER
        if loops.stacks_until_stopped(node):
            yield Kind.UNFINISHED_STACK
    elif node.op_type == "If" and not is_decided(node, sizes):
        yield from _of_a_branch(node, sizes)
    elif _gathers_from_nothing(node, sizes):
        yield Kind.EMPTY_GATHER


def is_decided(branch: ir.Node, sizes: Sizes) -> bool:
    """Whether the builder knows which side is taken, since only fixed sizes are compared."""
    condition = condition_of(branch)
    makers = (value.producer() for value in graphs.reaching([condition]))
    compared = (v for n in makers if n and n.op_type in COMPARISONS for v in n.inputs if v)
    return is_constant(condition, sizes) and all(is_constant(v, sizes) for v in compared)


def _of_a_branch(node: ir.Node, sizes: Sizes) -> Iterator[Kind]:
    shapes = [
        (a, b)
        for one, other in zip(*(side.outputs for side in sides(node)), strict=True)
        if isinstance(one.type, ir.TensorType | None)
        for point in sizes.points
        if (a := point.outline(one).shape) is not None
        and (b := point.outline(other).shape) is not None
    ]
    if any(len(a) != len(b) for a, b in shapes):
        yield Kind.BRANCH_RANKS
    elif any(x != y and None not in (x, y) for pair in shapes for x, y in zip(*pair, strict=True)):
        yield Kind.BRANCH_SHAPES
        if nesting.owner_of(node.graph):  # TensorRT takes such a shape for one from the data
            yield Kind.NESTED_DATA_SIZE
    for step in filter(None, (_first_unfit(node, point) for point in sizes.points)):
        yield Kind.UNCHECKED_SIDE if step.op_type in _NOT_ALWAYS_CHECKED else Kind.UNFIT_SIDE
    if holds_a_while(node) and _shares_a_constant(node):
        yield Kind.LOOP_IN_BRANCH


def _shares_a_constant(branch: ir.Node) -> bool:
    inside = set(nesting.inside(branch))
    return any(
        value.is_initializer() and not inside.issuperset(value.consumers())
        for loop in inside
        if loop.op_type == "Loop"
        for value in nesting.captured(loops.body_of(loop))
    )


def _gathers_from_nothing(node: ir.Node, sizes: Sizes) -> bool:
    if node.op_type not in ("Gather", "GatherElements") or not nesting.owner_of(node.graph):
        return False
    axis = node.attributes.get_int("axis", 0)
    pairs = ([point.outline(value) for value in node.inputs if value] for point in sizes.points)
    return any(data.size(axis) == 0 and indices.elements != 0 for data, indices in pairs)


def _first_unfit(branch: ir.Node, point: Point) -> ir.Node | None:
    """Of the side that is not taken at that point."""
    condition = point.outline(condition_of(branch))
    if condition.content is None or not condition.is_certain:
        return None
    for node in sides(branch)[bool(condition.content.item())].all_nodes():
        given = [point.outline(value) if value else None for value in node.inputs]
        is_known = all(o.is_certain and not o.follows_data(None) for o in given if o)
        if is_known and not (node.domain or graphs.subgraphs(node) or _fits(node, given)):
            return node
    return None


def _fits(node: ir.Node, given: Sequence[Outline | None]) -> bool:
    op = node.op_type
    if op in ("Gather", "GatherElements", "GatherND") or "Sequence" in op:
        return True  # their indices are checked only when they run
    first, second = (*given, None, None)[:2]
    numbers = None if second is None else second.content
    if op in ("Div", "Mod") and first and first.content is not None and numbers is not None:
        return numbers.dtype.kind == "f" or bool(numbers.all())
    try:
        shape = outlines.step(node, given)[0].shape
    except Exception:  # ONNX's inference raises errors of several classes
        return False
    known = [size for size in shape or () if size is not None]
    if op == "Reshape" and first and shape is not None and len(known) == len(shape):
        return math.prod(known) == first.elements
    least = int(op.endswith("Pool") or op == "Conv")
    return all(size >= 0 for size in known) and all(size >= least for size in known[2:])
