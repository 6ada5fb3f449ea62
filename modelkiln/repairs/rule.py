"""The interface of a repair."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.repairs.context import Change, Context, RepairDeclined
from modelkiln.repairs.emitter import Emitter
from modelkiln.repairs.fault import Kind

__all__ = ["Change", "Context", "Emitter", "NodeRule", "RepairDeclined", "Rule"]


class Rule(ABC):
    """One identity about an operator. Its module's docstring states it, and says when it declines.

    A rule keeps infinities, NaNs, ties and large integers as the unrepaired graph has them. Where
    that costs nodes, it asks `context.bounds` whether such a value can occur. Its result is made
    for the spec's shape range, and may fail outside it.

    Subclass `NodeRule` to replace a node by a few ONNX nodes, `LiftedRule` for an algorithm that
    needs broadcasting or arithmetic on dynamic sizes, and this class to change several nodes at
    once, or the model's inputs or outputs.
    """

    code: ClassVar[str]
    summary: ClassVar[str]
    """A sentence for the report: what became what."""
    order: ClassVar[int] = 1500
    """Lower numbers are tried first, and equal ones by the names of their classes.

    - Below 500: lists, branches, loops, ranks, types and counts, where the interface is kept.
    - From 500: the same where the interface changes, or where a target has no control flow.
    - From 1000: single operators. They come later because padding passes more easily through an
      operator than through what it becomes.
    - From 2000: what one target needs after the shared rules.
    - 9000: the last resort.
    """
    targets: ClassVar[tuple[str, ...] | None] = None
    """Those that a shared rule serves. None is for any target that refuses what it matches.

    A shared rule that is preemptive must name its targets.
    """
    exact: ClassVar[bool] = True
    """False if floats may be rounded in another way, as when a sum changes its order."""
    changes_interface: ClassVar[bool] = False
    """If so, it needs `repairs: all`."""
    cures: ClassVar[frozenset[Kind]] = frozenset()
    """The faults that call for it, whichever node TensorRT names."""
    is_loose: ClassVar[bool] = False
    """Whether most of what it matches is fine, so that without a fault it is a last resort."""
    comes_first: ClassVar[bool] = False
    """Whether it answers every refusal, whichever node that names."""
    preempts: ClassVar[bool] = False
    """Whether it comes before the first build, as the builder would crash, stall or be wrong."""
    slows: ClassVar[str | None] = None
    """What speed it gives up, as a sentence for a warning."""
    fault: ClassVar[str | None] = None
    """What the target gets wrong on values that the test inputs may lack, as a sentence.

    If it is set, a job whose last graph has a node that the rule matches fails.
    """

    def survey(self, context: Context) -> None:  # noqa: B027
        """Leaves notes on the graph before any repair, of what the repairs would obscure."""

    @abstractmethod
    def matches(self, node: ir.Node, context: Context) -> bool:
        """Whether the node has the form that a target refuses. What the rule emits must not."""

    def awaits_padding(self, node: ir.Node, context: Context) -> bool:
        """Whether it would match, if the sizes that the node reads did not depend on the data."""
        return False

    def is_due(self, node: ir.Node, context: Context) -> bool:
        """Whether the spec asks for it at that node, whatever a TensorRT would take."""
        return self.changes_interface and self.matches(node, context)

    @abstractmethod
    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        """Rewrites `context.model` in place, and records each change in `context`.

        `nodes` are all that match, in the graph's order. The model is a copy, which is thrown
        away if this raises RepairDeclined.
        """


class NodeRule(Rule):
    """Replaces one node at a time, in whichever graph it is."""

    operators: ClassVar[tuple[str, ...]]

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        """Whether a node of one of `operators` has the form that the rule is for."""
        return True

    def matches(self, node: ir.Node, context: Context) -> bool:
        return node.op_type in self.operators and not node.domain and self.is_refused(node, context)

    @abstractmethod
    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value | Sequence[ir.Value | None]:
        """A value for each of the node's outputs that is used, or raises RepairDeclined."""

    def emitter(self, node: ir.Node, context: Context) -> Emitter:
        return Emitter(context, node)

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        for node in nodes:
            if not nesting.is_within(node, context.model):  # its If or Loop has been replaced
                continue
            g = self.emitter(node, context)
            try:
                g.replace(self.rewrite(node, g))
            except RepairDeclined as decline:
                g.discard()
                context.declined.append(decline.at(node))
