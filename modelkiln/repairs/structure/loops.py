"""What can be told of a Loop without running it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.graph.graphs import reaching, subgraphs
from modelkiln.graph.inference import constant
from modelkiln.graph.sizes import Sizes


def body_of(loop: ir.Node) -> ir.Graph:
    return subgraphs(loop)[0]


def takes_every_iteration(loop: ir.Node) -> bool:
    """Whether it has a number of iterations, and nothing ends it sooner."""
    body = body_of(loop)

    def holds(value: ir.Value | None) -> bool:
        while value and (maker := value.producer()) and maker.op_type == "Identity":
            value = maker.inputs[0]
        content = constant(value)
        return value in (None, body.inputs[1]) or (content is not None and bool(content.all()))

    return loop.inputs[0] is not None and holds(loop.inputs[1]) and holds(body.outputs[0])


def counts_without_a_limit(loop: ir.Node) -> bool:
    """Whether its body reads the iteration's number, and it has no limit, or an endless one."""
    number, limit = body_of(loop).inputs[0], constant(loop.inputs[0])
    is_endless = loop.inputs[0] is None or (limit is not None and limit.item() >= _ENDLESS)
    return is_endless and bool(number.uses() or number.is_graph_output())


def stacks(loop: ir.Node) -> bool:
    """Whether it stacks a result of each iteration, and something reads that."""
    return any(value.uses() or value.is_graph_output() for value in _stacked(loop))


def stacks_until_stopped(loop: ir.Node) -> bool:
    """Whether it can end before its limit, and a stack is read other than up to a count of its own.

    TensorRT makes a stack as long as the limit, however soon the loop ends.
    """

    def cuts(node: ir.Node) -> bool:
        ends = node.inputs[2:3] if node.op_type == "Slice" else ()
        return any(value.producer() is loop for value in reaching(ends))

    is_cut = all(not v.is_graph_output() and all(map(cuts, v.consumers())) for v in _stacked(loop))
    return not is_cut and not takes_every_iteration(loop)


def _stacked(loop: ir.Node) -> Sequence[ir.Value]:
    return loop.outputs[len(loop.inputs[2:]) :]


def most_iterations(loop: ir.Node, sizes: Sizes) -> int | None:
    counts = loop.inputs[0] and sizes.contents(loop.inputs[0])
    most = max(int(count.item()) for count in counts) if counts else None
    return None if most is None or most >= _ENDLESS else max(most, 0)


def changes_shape(loop: ir.Node, sizes: Sizes) -> bool:
    """Whether a carried tensor leaves the first iteration in another shape, or in one not known."""
    body = body_of(loop)
    return any(
        isinstance(first.type, ir.TensorType | None)
        and (after := point.outline(last)).reached
        and point.outline(first).shape != after.shape
        for first, last in zip(body.inputs[2:], body.outputs[1:], strict=False)
        for point in sizes.points
    )


_ENDLESS = 2**31 - 1
