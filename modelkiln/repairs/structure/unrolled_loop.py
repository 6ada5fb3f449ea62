"""A loop is its body, once for each iteration, each under the condition that it is reached.

That serves a loop whose tensors change shape. It declines if the range of the inputs' shapes puts
no bound on the iterations, and if the copies would be more than `max_repair_nodes`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.graph.inference import constant
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined
from modelkiln.repairs.structure import loops
from modelkiln.repairs.structure.copier import Copier
from modelkiln.repairs.structure.sequences import is_sequence

_NODES_AROUND_AN_ITERATION = 30


class UnrolledLoop(NodeRule):
    code = "unrolled-loop"
    summary = (
        "A loop whose tensors change shape was unrolled, for the most iterations that the shape "
        "range allows."
    )
    order = 250  # it makes a large graph, so padding that keeps the outputs comes first
    targets: ClassVar[tuple[str, ...] | None] = ("tensorrt", "executorch")
    cures = frozenset({Kind.CHANGING_CARRY, Kind.SIZE_PER_ITERATION, Kind.NESTED_DATA_SIZE})
    is_loose = True
    operators = ("Loop",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return loops.changes_shape(node, context.sizes) or any(
            context.sizes.follows_data(inner.outputs[0])
            for inner in loops.body_of(node)
            if inner.op_type in ("Slice", "Range", "Expand", "ConstantOfShape")
        )

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value]:
        iterations, going, *given = node.inputs
        body, carried = loops.body_of(node), list(filter(None, given))
        most, is_plain = loops.most_iterations(node, g.sizes), loops.takes_every_iteration(node)
        if most is None and (is_plain or not _is_monotone(body.outputs[0])):
            raise _unbounded()
        g.context.afford(
            nodes=(most or 0) * (len(nesting.inside(node)) + _NODES_AROUND_AN_ITERATION)
        )
        count = len(carried)
        carried += (g.SequenceEmpty(dtype=int(g.dtype(v))) for v in body.outputs[1 + count :])

        def iteration(number: int, values: list[ir.Value]) -> list[ir.Value]:
            results = Copier(g).graph(body, [g.const(number), g.const(True), *values[:count]])
            pairs = zip(values[count:], results[1 + count :], strict=True)
            stacks = [g.SequenceInsert(*pair) for pair in pairs]
            return [g.scalar(results[0]), *results[1 : 1 + count], *stacks]

        if most is not None and iterations is not None and constant(iterations) is None:
            iterations = _at_most(g, iterations, most)
        going = g.const(True) if going is None else g.scalar(going)
        for number in itertools.count() if most is None else range(most):
            reached = going
            if iterations is not None:
                reached = g.Less(number, g.scalar(iterations))
                reached = reached if is_plain else g.And(going, reached)
            outcomes = g.sizes.contents(reached)
            if most is None and outcomes is None:
                raise _unbounded()
            if outcomes and (is_plain or most is None) and len({*map(bool, outcomes)}) == 1:
                if not outcomes[0]:
                    break
                going, *carried = iteration(number, carried)
            else:
                skipped = [g.const(False), *carried].copy
                going, *carried = g.branch(reached, partial(iteration, number, carried), skipped)
                g.mark(going, nesting.WITHOUT_BRANCH)
        stacked = (g.ConcatFromSequence(items, axis=0, new_axis=1) for items in carried[count:])
        return [*carried[:count], *stacked]


class UnrolledSequenceLoop(UnrolledLoop):
    code = "unrolled-list"
    summary = "A loop over a list of tensors of different shapes is unrolled."
    order = 120
    targets = None
    is_loose = False

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return any(map(is_sequence, nesting.reads(node)))


def _at_most(g: Emitter, iterations: ir.Value, most: int) -> ir.Value:
    """The same number. Past `most`, a reshape fails, so that no iteration is left out."""
    excess = g.Max(g.Sub(g.Reshape(iterations, [1]), most), 0)
    return g.Add(iterations, g.Sub(g.Size(g.Reshape(g.const([0.0]), g.Add(excess, 1))), 1))


def _unbounded() -> RepairDeclined:
    return RepairDeclined("The shapes in the spec put no bound on the iterations of this loop.")


def _is_monotone(condition: ir.Value) -> bool:
    """A loop that goes on while a size is even, say, has its most iterations inside the range."""
    waiting, seen = [condition], set()
    while waiting:
        node = waiting.pop().producer()
        if node and node not in seen and node.op_type not in ("Shape", "Size"):
            seen.add(node)
            waiting += filter(None, node.inputs)
    return not any(node.op_type in ("Equal", "Mod") for node in seen)
