"""Finds the first layer at which what was built parts from the ONNX file.

Making every tensor an output would stop the builder from fusing layers, and the fault is often in
a fusion. So the graph is cut short instead, and built: a bisection over the cuts, each judged by
the tensors that cross it.

That takes about log2(layers) builds. A loop or a branch counts as one layer. If no part differs, no
layer is named.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

import onnx_ir as ir

from modelkiln.contracts.origin_table import Row
from modelkiln.contracts.refusal import Refusal, lacks_memory
from modelkiln.contracts.report import Location
from modelkiln.graph import origins, stripping
from modelkiln.graph.cuts import reads
from modelkiln.graph.feeds import Feed
from modelkiln.validate import barriers, parts

log = logging.getLogger(__name__)

ROUNDINGS = {"Cast", "QuantizeLinear", "DequantizeLinear", "Identity"}
_MOST_REFUSED = 4


class SearchStopped(Exception):
    """It met its limit of time, or too many parts that do not build."""


@dataclass(frozen=True)
class Layer:
    node: str
    op_type: str
    operator: str
    """As the user wrote it."""
    location: Location
    cut: Sequence[str]
    """The outputs of the part that was seen to differ."""
    difference: parts.Difference


@dataclass
class Search:
    probe: parts.Probe
    feed: Feed
    deadline: float
    table: Sequence[Row]
    """The origins of the nodes, for a file that has no notes beside it."""

    def first(self, suspect: str | None = None) -> Layer | None:
        """None unless a cut was seen to differ, and the one before it to agree.

        `suspect` was the first to differ in an earlier engine, so no cut before it is tried.
        """
        self._model = stripping.load(self.probe.order.onnx)
        origins.restore(self._model.graph, self.table)
        cuts = _cuts(parts.typed(self._model).graph)
        own = (at for at, cut in enumerate(cuts) if any(_maker(v).name == suspect for v in cut))
        start = next(own, None) if suspect else None
        cuts, middle = (cuts, len(cuts) // 2) if start is None else (cuts[start:], 0)
        found, refused, longest = None, 0, 0.0
        while cuts:
            if (began := monotonic()) + longest > self.deadline or refused > _MOST_REFUSED:
                raise SearchStopped
            try:
                layer = self._try(cuts[middle])
            except Refusal as refusal:
                if lacks_memory(refusal):
                    raise
                log.info("A part of the graph does not build by itself: %s", refusal.cause)
                del cuts[middle]
                refused += 1
            else:
                cuts, found = (cuts[:middle], layer) if layer else (cuts[middle + 1 :], found)
            middle, longest = len(cuts) // 2, max(longest, monotonic() - began)
        return found

    def _try(self, crossing: list[ir.Value]) -> Layer | None:
        cut = [str(value.name) for value in crossing]
        if not (found := self.probe.difference(parts.ending_at(self._model, cut), self.feed)):
            return None
        node = _maker(crossing[-1 if found.output is None else found.output])
        operator = origins.operator_of(node)
        return Layer(str(node.name), node.op_type, operator, origins.place_of(node), cut, found)


def _cuts(graph: ir.Graph) -> list[list[ir.Value]]:
    """After each node, the results so far that come from the inputs and are still needed."""
    last_read = {value: at for at, node in enumerate(graph) for value in reads(node)}
    last_read |= dict.fromkeys(graph.outputs, len(graph))
    data, crossing, cuts = set(graph.inputs), list[ir.Value](), []
    for at, node in enumerate(graph):
        if not data.isdisjoint(reads(node)):
            data.update(node.outputs)
            crossing = [v for v in (*crossing, *node.outputs) if last_read.get(v, at) > at]
            is_whole = crossing and not barriers.is_part_of_one(node)
            if is_whole and all(map(parts.can_be_output, crossing)):
                cuts.append(crossing)
    return cuts


def _maker(value: ir.Value) -> ir.Node:
    """Lower precision and the cures put nodes after a layer, and the user wrote none of them."""
    node = value.producer()
    assert node is not None
    operand, is_barrier = node.inputs[0] if node.inputs else None, barriers.is_part_of_one(node)
    is_added = is_barrier or node.op_type in ROUNDINGS
    if is_added and operand is not None and (before := operand.producer()):
        own, theirs = (n.metadata_props.get(origins.STACK) for n in (node, before))
        if is_barrier or node.op_type != "Cast" or own in (None, theirs):
            return _maker(operand)
    return node
