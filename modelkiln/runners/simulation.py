"""Runs a half-precision graph on the CPU, with the rounding that a GPU would do between nodes.

ONNX Runtime's CPU provider computes a chain of fp16 nodes in float32 and rounds once at its end,
which hides overflow, and it has few bf16 kernels. So each node gets its operands cast up, and its
results cast down again. What a GPU's kernel rounds inside one node is not simulated.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.graph.typing_rules import HALVES, retyping
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner

BF16_OPSET = 22
"""The first with bf16 convolutions and pooling."""
_FLOAT = ir.DataType.FLOAT


class Simulation(OnnxRuntimeRunner):
    name = f"a simulation on {OnnxRuntimeRunner.name}"

    def __init__(self, model: ir.Model, file: Path) -> None:
        """Writes the simulated graph to `file`. Rewrites would drop casts, and fuse Q/DQ nodes."""
        super().__init__(graphs.save(simulated(model), file)[0], rewrites=False)


def has_halves(model: ir.Model, halves: Collection[ir.DataType] = HALVES) -> bool:
    values = (v for node in model.graph.all_nodes() for v in (*node.inputs, *node.outputs))
    return any(value is not None and value.dtype in halves for value in values)


def simulated(model: ir.Model) -> ir.Model:
    """A copy in which only casts compute on half-precision tensors. It shares the weights."""
    copy, opset = model.clone(), model.opset_imports[""]
    for node in list(copy.graph.all_nodes()):
        for half in HALVES:
            if change := retyping(node, half, _FLOAT, opset):
                _widen(node, change.inputs, change.outputs, half)
            elif (
                node.op_type in ("Shape", "Size")
                and node.inputs[0]
                and node.inputs[0].dtype == half
            ):
                _widen(node, [0], [], half)
    if opset == BF16_OPSET:  # it added only types, and ONNX Runtime lacks some of its kernels
        copy.opset_imports[""] -= 1
    graphs.name_uniquely(copy)
    return copy


def _widen(node: ir.Node, inputs: list[int], outputs: list[int], half: ir.DataType) -> None:
    for index in inputs:
        value = node.inputs[index]
        assert value is not None
        node.prepend(up := graphs.cast(value, _FLOAT))
        node.replace_input_with(index, up.outputs[0])
    for result in (node.outputs[index] for index in outputs if node.outputs[index].name):
        users, down = list(result.uses()), graphs.cast(result, half)
        rounded = down.outputs[0]
        rounded.name, result.name = result.name, f"{result.name}/exact"
        result.type = ir.TensorType(_FLOAT)  # a clone shares its types, which `dtype = ` changes
        node.append(down)
        for user, index in users:
            user.replace_input_with(index, rounded)
        assert node.graph is not None
        for index, output in enumerate(node.graph.outputs):
            if output is result:
                node.graph.outputs[index] = rounded
