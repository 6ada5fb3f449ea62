"""A recurrent layer is its cell, once for each step.

It declines sequences of different lengths, peepholes, clipping and unusual activations.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelkiln.repairs.lifted import attribute, operand
from modelkiln.repairs.rule import Emitter, RepairDeclined
from modelkiln.targets.dlc.repairs.fixed import FixedRule, given, part, reshaped, setting, shape

_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_NODES_OF_A_STEP = 20


class Recurrent(FixedRule):
    code = "recurrent"
    summary = "An LSTM, a GRU or an RNN was unrolled."
    order = 2060
    exact = False
    operators = tuple(_USUAL)

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value]:
        (steps, _, _), ways = shape(given(node)), shape(given(node, 1))[0]
        usual, lengths = _USUAL[node.op_type] * ways, setting(node, 4)
        activations = list(attribute(node, "activations", usual))
        if lengths is not None and (lengths != steps).any():
            raise RepairDeclined("Its sequences have different lengths.")
        is_unusual = any(attribute(node, name) for name in ("layout", "clip", "input_forget"))
        if is_unusual or operand(node, 7) or activations not in (usual, ["Relu"] * ways):
            raise RepairDeclined("Its layout, its gates or its activations are not the usual ones.")
        g.context.afford(nodes=steps * ways * _NODES_OF_A_STEP)
        passes = [_one_way(g, node, way, activations[0]) for way in range(ways)]
        return [
            g.Concat(*results, axis=0 if index else 1) if ways > 1 else results[0]
            for index, results in enumerate(zip(*passes, strict=True))
        ]


def _one_way(g: Emitter, node: ir.Node, way: int, activation: str) -> list[ir.Value]:
    x, op = given(node), node.op_type
    (steps, batch, features), (_, gates, width) = shape(x), shape(given(node, 2))

    def own(index: int, *sizes: int) -> ir.Value:
        if (value := operand(node, index)) is None:
            return g.const(np.zeros(sizes), g.dtype(x))
        return reshaped(g, part(g, value, 0, way, way + 1), sizes)

    def gate(all_gates: ir.Value, index: int) -> ir.Value:
        return part(g, all_gates, 1, index * width, (index + 1) * width)

    biases, again = own(3, 2 * gates), own(2, gates, width)
    first, second = part(g, biases, 0, 0, gates), part(g, biases, 0, gates, 2 * gates)
    rows = reshaped(g, x, [steps * batch, features])
    entering = g.Gemm(rows, own(1, gates, features), first, transB=1)
    hidden, cell, seen = own(5, batch, width), own(6, batch, width), {}
    is_backward = way or attribute(node, "direction") == "reverse"
    for step in range(steps)[:: -1 if is_backward else 1]:
        new = part(g, entering, 0, step * batch, (step + 1) * batch)
        old = g.Gemm(hidden, again, second, transB=1)
        if op == "RNN":
            hidden = g.op(activation, g.Add(new, old))
        elif op == "LSTM":
            opened = g.Sigmoid(both := g.Add(new, old))
            cell = g.Add(
                g.Mul(gate(opened, 2), cell), g.Mul(gate(opened, 0), g.Tanh(gate(both, 3)))
            )
            hidden = g.Mul(gate(opened, 1), g.Tanh(cell))
        else:
            opened = g.Sigmoid(g.Add(new, old))
            if attribute(node, "linear_before_reset"):
                reset = g.Mul(gate(opened, 1), gate(old, 2))
            else:
                reset = gate(g.Gemm(g.Mul(gate(opened, 1), hidden), again, second, transB=1), 2)
            fresh = g.Tanh(g.Add(gate(new, 2), reset))
            hidden = g.Add(fresh, g.Mul(gate(opened, 0), g.Sub(hidden, fresh)))
        seen[step] = hidden
    outputs = reshaped(g, g.Concat(*map(seen.get, range(steps)), axis=0), [steps, 1, batch, width])
    return [outputs, *(reshaped(g, state, [1, batch, width]) for state in (hidden, cell))]
