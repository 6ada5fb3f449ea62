"""Runs an ONNX file with other rounding, or with its ties broken in another way.

It serves where the file is the model: for an upload, and for a verified file whose model is gone.
A file that is still to be verified must not, since its own instability would excuse it.
"""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.graph import graphs
from modelkiln.graph.feeds import Feed
from modelkiln.graph.meters import constant
from modelkiln.runners.choice import Running
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.runners.simulation import has_halves, simulated
from modelkiln.sources.base import ResultPath
from modelkiln.verify.noise import LAST_BITS, Noise, Outcome
from modelkiln.verify.padded_outputs import Padding

_DECISIONS = {"ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_DECISIONS |= {"Round", "Floor", "Ceil", "Sign", "NonMaxSuppression", "QuantizeLinear"}
_DECISIONS |= {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
_STATISTICS = {f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")}
_STATISTICS |= {"ReduceMean", "AveragePool", "GlobalAveragePool", "MeanVarianceNormalization"}
_SUMS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "ReduceSum", "CumSum", "Attention"}
_SUMS |= {"LSTM", "GRU", "RNN", "Softmax", "LogSoftmax", "ReduceLogSumExp", "DFT", "STFT"}
_SUMS |= {"FusedConv", "FusedGemm", "FusedMatMul", "MatMulNBits", "MultiHeadAttention"}
_SUMS |= {"GroupQueryAttention", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
_ROUNDING = {"Div", "Exp", "Log", "Pow", "Sqrt", "Reciprocal", "Sigmoid", "Tanh", "Erf", "Gelu"}
_ROUNDING |= {"Sin", "Cos", "Softplus", "Mish", "ReduceL2", "GridSample", *_STATISTICS, *_SUMS}
_ROUNDING |= {"BiasGelu", "FastGelu", "QuickGelu", "QAttention", "SimplifiedLayerNormalization"}
_ROUNDING |= {"EmbedLayerNormalization", "QEmbedLayerNormalization"}
# These round, but in the same way everywhere unless an operand is rounded already.
_ARITHMETIC = {"Add", "Sub", "Mul", "Resize"}
_STRENGTHS = tuple(f"modelkiln.noise.{name}" for name in ("rounding", "order", "value", "largest"))
_GATHERS_ELEMENTS = 11


@dataclass
class GraphModel:
    file: Path
    outputs: Mapping[ResultPath, str]
    """The file's name for each of a reference's results."""
    inputs: Mapping[str, str] | None = None
    """A feed's name for each of the file's inputs, if they differ."""
    padding: Padding = field(default_factory=Padding)

    def run(self, feed: Feed, noise: Noise) -> Outcome:
        runner, operators = self._noisy
        given = {own: feed[name] for own, name in (self.inputs or {n: n for n in feed}).items()}
        amounts = (LAST_BITS * noise.rounding, noise.shuffled, *noise.decisions)
        given |= {n: np.array(a, np.float32) for n, a in zip(_STRENGTHS, amounts, strict=True)}
        results = self.padding.trimmed(runner.run(given))
        return Outcome(
            {path: results[name] for path, name in self.outputs.items()},
            has_open_choices="TopK" in operators,
            has_decisions=bool(operators),
        )

    @cached_property
    def _noisy(self) -> tuple[Runner, set[str]]:
        """A session whose extra inputs set the noise, and the operators that decide in it."""
        ir.external_data.load_to_model(model := ir.load(self.file, format="protobuf"))
        passes.InlinePass()(model)
        _type_fused_results(model)
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        model = simulated(model) if has_halves(model) else model
        writer = _Writer(model)
        for node, reads_rounded in list(_on_the_data(model.graph, set(model.graph.inputs), set())):
            writer.disturb(node, reads_rounded)
        model.graph.inputs.extend(writer.strengths)
        passes.NameFixPass()(model)
        self._folder = tempfile.TemporaryDirectory()
        [file, *_] = graphs.save(model, Path(self._folder.name, "noisy.onnx"))
        return Running(may_evaluate=True).open(file, model), writer.deciding


def _type_fused_results(model: ir.Model) -> None:
    """ONNX infers nothing past ONNX Runtime's own operators, which have their weights' type."""
    for node in model.graph.all_nodes():
        if node.domain and node.op_type in _ROUNDING | {"DynamicQuantizeMatMul"}:
            floats = (v.type for v in node.inputs if v and v.dtype and v.dtype.is_floating_point())
            node.outputs[0].type = node.outputs[0].type or next(floats, None)


def _on_the_data(
    graph: ir.Graph, data: set[ir.Value], rounded: set[ir.Value]
) -> Iterator[tuple[ir.Node, list[bool]]]:
    """Each node that the inputs' values reach, and which of its operands have been rounded."""
    for node in graph:
        inner = graphs.subgraphs(node)
        for subgraph in inner:
            data.update(subgraph.inputs)
            rounded.update(subgraph.inputs)
            yield from _on_the_data(subgraph, data, rounded)
        read = [*node.inputs, *(value for subgraph in inner for value in subgraph.outputs)]
        if node.op_type in ("Shape", "Size") or data.isdisjoint(read):
            continue
        data.update(node.outputs)
        if node.op_type in _ROUNDING | _ARITHMETIC or not rounded.isdisjoint(read):
            rounded.update(node.outputs)
        yield node, [value in rounded for value in node.inputs]


class _Writer:
    def __init__(self, model: ir.Model) -> None:
        self.strengths = [ir.val(name, ir.DataType.FLOAT, []) for name in _STRENGTHS]
        self.deciding: set[str] = set()
        self._opset, self._seeds = model.opset_imports.get("", 0), itertools.count(1)

    def disturb(self, node: ir.Node, reads_rounded: list[bool]) -> None:
        assert node.graph is not None
        op, first, tape = node.op_type, node.inputs[0] if node.inputs else None, ir.tape.Tape()
        if first is None or (op == "TopK" and self._opset < _GATHERS_ELEMENTS):
            return
        if op in _DECISIONS or (op == "Cast" and _is_to_integers(node)):
            for index, value in enumerate(node.inputs):
                if value and _is_float(value) and reads_rounded[index]:
                    node.replace_input_with(index, self._near(tape, value))
                    self.deciding.add(op)
        elif op in _STATISTICS | _SUMS and _is_float(first):
            node.replace_input_with(0, self._jittered(tape, first, wholes=op in _STATISTICS))
        if op == "TopK" and first.dtype:
            node.replace_input_with(0, self._shuffled(tape, node.inputs[0]))
            self.deciding.add(op)
        node.graph.insert_before(node, tape.nodes)
        result, tape = node.outputs[0], ir.tape.Tape()
        if op == "TopK" and first.dtype:  # its values are the operand's own, with no noise
            axis = {"axis": node.attributes.get_int("axis", -1)}
            node.outputs[1].name = node.outputs[1].name or f"{result.name}/places"
            _replace(node, tape, tape.op("GatherElements", [first, node.outputs[1]], axis))
            result.type = ir.TensorType(ir.DataType.DOUBLE)
        elif op in _ROUNDING and _is_float(result) and result.name:
            _replace(node, tape, self._jittered(tape, result, wholes=False))

    def _chance(self, tape: ir.tape.Tape, like: Any, operator: str, **attributes: Any) -> ir.Value:
        return tape.op(operator, [like], {"seed": float(next(self._seeds)), **attributes})

    def _jittered(self, tape: ir.tape.Tape, value: ir.Value, *, wholes: bool) -> ir.Value:
        share = tape.op("Mul", [self._chance(tape, value, "RandomNormalLike"), self.strengths[0]])
        if not wholes:
            fraction = tape.op("Sub", [value, tape.op("Floor", [value])])
            has_fraction = tape.op("Greater", [fraction, constant(tape, 0.0)])
            share = tape.op("Where", [has_fraction, share, constant(tape, 0.0)])
        return tape.op("Mul", [value, tape.op("Add", [share, constant(tape, 1.0)])])

    def _near(self, tape: ir.tape.Tape, value: ir.Value) -> ir.Value:
        size, zero = tape.op("Abs", [value]), constant(tape, 0.0)
        size = tape.op("Where", [tape.op("Less", [size, constant(tape, 1e8)]), size, zero])
        largest = tape.op("Max", [tape.op("ReduceMax", [size], {"keepdims": 0}), zero])
        parts = zip((size, largest), self.strengths[2:], strict=True)
        bound = tape.op("Add", [tape.op("Mul", list(pair)) for pair in parts])
        # An exact zero comes from a ReLU or a mask, not from rounding, and must decide alike.
        bound = tape.op("Mul", [bound, tape.op("Sign", [size])])
        share = self._chance(tape, size, "RandomUniformLike", low=-1.0, high=1.0)
        return tape.op("Add", [value, tape.op("Mul", [share, bound])])

    def _shuffled(self, tape: ir.tape.Tape, value: Any) -> ir.Value:
        """A key in float64, with noise that parts only values which are equal."""
        key, strength = (
            tape.op("Cast", [each], {"to": int(ir.DataType.DOUBLE)})
            for each in (value, self.strengths[1])
        )
        share = tape.op("Mul", [self._chance(tape, key, "RandomUniformLike"), strength])
        factor, shift = (
            tape.op("Mul", [share, constant(tape, size, np.float64)]) for size in (1e-13, 1e-60)
        )
        factor = tape.op("Add", [factor, constant(tape, 1.0, np.float64)])
        return tape.op("Add", [tape.op("Mul", [key, factor]), shift])


def _replace(node: ir.Node, tape: ir.tape.Tape, new: ir.Value) -> None:
    """Gives the readers of the node's first result `new`, which was written on the tape."""
    assert node.graph is not None
    old = node.outputs[0]
    uses = [use for use in old.uses() if use.node not in tape.nodes]
    new.type, new.name, old.name = old.type, old.name, f"{old.name}/exact"
    node.graph.insert_after(node, tape.nodes)
    for user, index in uses:
        user.replace_input_with(index, new)
    for index, output in enumerate(node.graph.outputs):
        if output is old:
            node.graph.outputs[index] = new


def _is_float(value: ir.Value) -> bool:
    return value.type == ir.TensorType(ir.DataType.FLOAT)


def _is_to_integers(node: ir.Node) -> bool:
    return ir.DataType(node.attributes["to"].as_int()).is_integer()
