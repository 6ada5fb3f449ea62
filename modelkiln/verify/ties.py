"""Decides whether integers that differ were decided by a near tie.

An argmax, a threshold or a rounding turns a difference in the last bit into another integer. To
tell that from a fault, the graph is run with noise no larger than the tolerance added to the
values that each such decision reads. A differing integer is a near tie only if those runs give
both the model's value and the candidate's.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln import graphs
from modelkiln.contracts.report import AppliedTolerance
from modelkiln.precision.simulation import has_halves, simulated
from modelkiln.sources.base import Array, Feed
from modelkiln.verify.runners import OnnxRuntimeRunner
from modelkiln.verify.trimming import Padding

log = logging.getLogger(__name__)

_DECISIONS = {"ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_DECISIONS |= {"Round", "Floor", "Ceil", "Sign"}
_STRENGTH = "modelkiln.noise"
# Strong noise breaks a two-way tie. Weak noise swaps neighbours in a sort and leaves the rest.
_STRENGTHS = (0.0, *(1.0, 0.1, 0.01, 0.001) * 16)


class TieProbe:
    def __init__(self, onnx: Path, scratch: Path, tolerance: AppliedTolerance) -> None:
        self._onnx, self._scratch, self._tolerance = onnx, scratch, tolerance

    def explains(
        self, feed: Feed, output: str, where: Array, got: Array, wanted: Array, padding: Padding
    ) -> bool:
        values = np.stack([got.reshape(-1)[where], wanted.reshape(-1)[where]])
        seen = np.zeros(values.shape, bool)
        for noisy in self.outcomes(feed, padding):
            if noisy[output].shape == wanted.shape:
                seen |= values == noisy[output].reshape(-1)[where]
            if seen.all():
                return True
        return False

    def outcomes(self, feed: Feed, padding: Padding) -> Iterator[dict[str, Array]]:
        """The graph's results under one draw of noise after another."""
        if (runner := self._runner) is None:
            return
        for strength in _STRENGTHS:
            try:
                noisy = padding.trimmed(
                    runner.run({**feed, _STRENGTH: np.array(strength, np.float32)})
                )
            except Exception:  # another decision can give sizes that no longer fit
                continue
            yield noisy

    @cached_property
    def _runner(self) -> OnnxRuntimeRunner | None:
        model = ir.load(self._onnx)
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        rounds = has_halves(model)
        model = simulated(model) if rounds else model
        decisions = list(_decisions(model.graph, set(model.graph.inputs)))
        if not decisions:
            return None
        strength = ir.val(_STRENGTH, ir.DataType.FLOAT, [])
        model.graph.inputs.append(strength)
        for seed, (node, index) in enumerate(decisions):
            self._add_noise(node, index, strength, seed)
        passes.NameFixPass()(model)
        try:
            [file, *_] = graphs.save(model, self._scratch / "ties.onnx")
            return OnnxRuntimeRunner(file, rewrites=not rounds)
        except Exception as error:
            log.info("Near ties cannot be tested on this graph: %s", error)
            return None

    def _add_noise(self, node: ir.Node, index: int, strength: ir.Value, seed: int) -> None:
        value, graph, tape = node.inputs[index], node.graph, ir.tape.Tape()
        assert value is not None
        assert graph is not None

        def number(constant: float) -> ir.Value:
            return tape.op("Constant", [], {"value": ir.tensor(np.array(constant, np.float32))})

        size = tape.op("Abs", [tape.op("Cast", [value], {"to": ir.DataType.FLOAT})])
        finite = tape.op("Less", [size, number(np.inf)])
        size = tape.op("Where", [finite, size, number(0)])
        largest = tape.op("ReduceMax", [size], {"keepdims": 0})
        atol = tape.op("Mul", [largest, number(self._tolerance.atol_of_max)])
        atol = tape.op("Max", [atol, number(self._tolerance.atol)])
        bound = tape.op("Add", [atol, tape.op("Mul", [size, number(self._tolerance.rtol)])])
        # An exact zero comes from a ReLU or a mask, not from rounding, and must decide alike.
        bound = tape.op("Mul", [tape.op("Mul", [bound, strength]), tape.op("Sign", [size])])
        spread = {"low": -1.0, "high": 1.0, "seed": float(seed + 1)}
        noise = tape.op("Mul", [tape.op("RandomUniformLike", [size], spread), bound])
        noisy = tape.op("Add", [value, tape.op("Cast", [noise], {"to": value.dtype})])
        graph.insert_before(node, tape.nodes)
        node.replace_input_with(index, noisy)


def _decisions(graph: ir.Graph, data: set[ir.Value]) -> Iterator[tuple[ir.Node, int]]:
    """The float operands of each decision that the inputs' values reach. Sizes are exact."""
    for node in graph:
        inner = graphs.subgraphs(node)
        for subgraph in inner:
            data.update(subgraph.inputs)
            yield from _decisions(subgraph, data)
        read = itertools.chain(node.inputs, *(subgraph.outputs for subgraph in inner))
        if node.op_type in ("Shape", "Size") or not any(value in data for value in read):
            continue
        data.update(node.outputs)
        for index, value in enumerate(node.inputs):
            is_float = value is not None and value.dtype and value.dtype.is_floating_point()
            # An input is the same to the last bit on both sides, so it excuses nothing.
            if is_float and value in data and _decides(node) and not _is_input(value):
                yield node, index


def _is_input(value: ir.Value | None) -> bool:
    return value is not None and value.is_graph_input()


def _decides(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return ir.DataType(node.attributes["to"].as_int()).is_integer()
    return node.op_type in _DECISIONS or (node.op_type == "MaxPool" and len(node.outputs) > 1)
