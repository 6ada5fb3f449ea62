"""Finds the first layer at which what was built parts from the ONNX file.

Making every tensor an output would stop the builder from fusing layers, and the fault is often in
a fusion. So the graph is cut short instead, and built: a bisection over the cuts, each judged by
the tensors that cross it.
"""

from __future__ import annotations

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.origin_table import Row
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.contracts.report import Output
from modelkiln.graph import graphs, origins, stripping
from modelkiln.graph.cuts import reads
from modelkiln.graph.feeds import Array, Feed
from modelkiln.graph.typing_rules import HALVES
from modelkiln.runners.engines import EngineRunner
from modelkiln.targets.base import BuildOrder, Target
from modelkiln.verify import onnx_reference
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import compare, largest_error
from modelkiln.verify.tally import is_near, same_fillers

log = logging.getLogger(__name__)

_ROUNDINGS = {"Cast", "QuantizeLinear", "DequantizeLinear", "Identity"}
_MOST_REFUSED = 4


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    difference: str


@dataclass
class Search:
    target: Target
    order: BuildOrder
    checker: Checker
    feed: Feed
    profile: int
    seconds: float
    table: Sequence[Row]
    """The origins of the nodes, for a file that has no notes beside it."""

    def first(self) -> Layer | None:
        """None unless a cut was seen to differ, and the one before it to agree."""
        self._model, deadline = stripping.load(self.order.onnx), time.monotonic() + self.seconds
        origins.restore(self._model.graph, self.table)
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(self._model)
        cuts, found, refused = _cuts(self._model.graph), None, 0
        while cuts:
            if time.monotonic() > deadline or refused > _MOST_REFUSED:
                log.info("The search for the first layer that differs stopped at its limit.")
                return None
            middle = len(cuts) // 2
            try:
                layer = self._try(cuts[middle])
            except Refusal as refusal:
                log.info("A part of the graph does not build by itself: %s", refusal.cause)
                del cuts[middle]
                refused += 1
            else:
                cuts, found = (cuts[:middle], layer) if layer else (cuts[middle + 1 :], found)
        return found

    def _try(self, crossing: list[ir.Value]) -> Layer | None:
        shutil.rmtree(folder := self.order.folder / "layers", ignore_errors=True)
        folder.mkdir()
        part = _ending_at(self._model, crossing)
        wanted = onnx_reference.runner_of(part, folder).run(self.feed)
        order = replace(
            self.order,
            onnx=graphs.save(part, folder / "model.onnx")[0],
            outputs=[Output(name=name, dtype=array.dtype.name) for name, array in wanted.items()],
            depends_on_sizes=False,
            folder=folder,
            dump=lambda name, text: None,
            checker=None,
        )
        with self.target.runner(self.target.build(order)) as runner:
            if isinstance(runner, EngineRunner):
                runner.select(self.profile)
            try:
                got = runner.run(self.feed)
            except Exception as error:
                return Layer(_maker(crossing[-1]), f"With it, the run fails: {gist(error)}")
        for value, name in zip(crossing, wanted, strict=True):
            if difference := self._difference(got[name], wanted[name]):
                return Layer(_maker(value), difference)
        return None

    def _difference(self, got: Array, wanted: Array) -> str | None:
        if got.shape != wanted.shape:
            return f"Its shape is {list(got.shape)}, and the ONNX file's is {list(wanted.shape)}."
        if self.checker.budget and same_fillers(got, wanted) and is_near(got, wanted):
            return None
        if compare(got, wanted, self.checker.tolerance).agrees:
            return None
        if not same_fillers(got, wanted):
            return "It has NaN or infinities in other places than the ONNX file's."
        return f"It differs from the ONNX file's by up to {largest_error(got, wanted):.3g}."


def _cuts(graph: ir.Graph) -> list[list[ir.Value]]:
    """After each node, the results so far that come from the inputs and are still needed."""
    last_read = {value: at for at, node in enumerate(graph) for value in reads(node)}
    last_read |= dict.fromkeys(graph.outputs, len(graph))
    data, crossing, cuts = set(graph.inputs), list[ir.Value](), []
    for at, node in enumerate(graph):
        if not data.isdisjoint(reads(node)):
            data.update(node.outputs)
            crossing = [v for v in (*crossing, *node.outputs) if last_read.get(v, at) > at]
            if crossing and all(map(_can_be_output, crossing)):
                cuts.append(crossing)
    return cuts


def _can_be_output(value: ir.Value) -> bool:
    maker = value.producer()
    assert maker is not None
    return isinstance(value.type, ir.TensorType) and maker.op_type != "QuantizeLinear"


def _ending_at(model: ir.Model, crossing: list[ir.Value]) -> ir.Model:
    """It keeps every input, so that the same profiles and feed serve."""
    part, results = model.clone(), []
    made = {value.name: value for node in part.graph for value in node.outputs}
    for index, value in enumerate(made[each.name] for each in crossing):
        wide = ir.DataType.FLOAT if value.dtype in HALVES else value.dtype
        assert wide is not None
        part.graph.append(copy := graphs.cast(value, wide))
        copy.name = copy.outputs[0].name = f"modelkiln_cut_{index}"
        results.append(copy.outputs[0])
    part.graph.outputs[:] = results
    passes.RemoveUnusedNodesPass()(part)
    return part


def _maker(value: ir.Value) -> ir.Node:
    """Lower precision puts roundings after a layer, and the user wrote none of them."""
    node = value.producer()
    assert node is not None
    operand = node.inputs[0] if node.inputs else None
    if node.op_type in _ROUNDINGS and operand is not None and (before := operand.producer()):
        own, theirs = (n.metadata_props.get(origins.STACK) for n in (node, before))
        if node.op_type != "Cast" or own in (None, theirs):
            return _maker(operand)
    return node
