"""Faults for the stand-in's builder. Each looks only at the graph and the options that it is given.

`finds` gives the nodes that are compiled wrongly. `plant` makes one wrong, in the float32 graph
that stands for the engine.
"""

from dataclasses import dataclass

import numpy as np
import onnx.parser
import onnx_ir as ir

from modelkiln.graph.typing_rules import HALVES

# A builder folds these into the kernels beside them, so they part nothing.
FOLDED = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze")
DEFAULT_LEVEL = 3


def maker_of(value):
    node = value and value.producer()
    return maker_of(node.inputs[0]) if node and node.op_type in FOLDED else node


def is_output(value):
    folded = (user.outputs[0] for user in value.consumers() if user.op_type in FOLDED)
    return value.is_graph_output() or any(map(is_output, folded))


def follow(node, *nodes):
    """Puts nodes after it. `nodes` are functions from a value to the next node."""
    value = result = node.outputs[0]
    users, graph, name = list(result.uses()), node.graph, result.name
    for index, make in enumerate(nodes):
        node.append(node := make(value))
        value.name, value = f"{name}/planted_{index}_{len(graph)}", node.outputs[0]
    value.name, value.type = name, result.type
    for user, index in users:
        user.replace_input_with(index, value)
    if result in graph.outputs:
        graph.outputs[graph.outputs.index(result)] = value


def constant(node, numbers, dtype=np.float32):
    node.prepend(made := ir.node("Constant", [], {"value": ir.tensor(np.array(numbers, dtype))}))
    made.name = made.outputs[0].name = f"{node.name}/planted_constant_{len(node.graph)}"
    return made.outputs[0]


@dataclass
class Scaling:
    op: str
    factor: float = 0.5

    def plant(self, node):
        factor = constant(node, self.factor)
        follow(node, lambda value: ir.node("Mul", [value, factor]))


@dataclass
class InFusion(Scaling):
    """The operator is wrong while it is in one kernel with the one that makes its operand."""

    after: str = ""
    hidden_by_output: bool = False
    """Whether the builder takes another kernel when the result has to be stored as an output."""

    def finds(self, model, options):
        for node in model.graph.all_nodes():
            makers = {maker.op_type for maker in map(maker_of, node.inputs) if maker}
            is_hidden = self.hidden_by_output and is_output(node.outputs[0])
            if node.op_type == self.op and self.after in makers and not is_hidden:
                yield node


@dataclass
class FromLevel(Scaling):
    """A kernel that only the higher optimization levels choose."""

    level: int = DEFAULT_LEVEL

    def finds(self, model, options):
        level = DEFAULT_LEVEL if options.optimization_level is None else options.optimization_level
        return [node for node in model.graph if node.op_type == self.op and level >= self.level]


class InHalves(Scaling):
    """The operator's kernels for half precision are off."""

    def finds(self, model, options):
        return [n for n in model.graph if n.op_type == self.op and n.outputs[0].dtype in HALVES]


@dataclass
class InInt8(Scaling):
    """The int8 kernel for a layer with that many inputs is off."""

    width: int = 0

    def finds(self, model, options):
        for node in (each for each in model.graph if each.op_type == self.op):
            maker = node.inputs[1].producer()
            if maker and maker.op_type == "DequantizeLinear":
                yield from [node] * (maker.inputs[0].shape[0] == self.width)


class SumsInFp16:
    """A product of two matrices in fp16 rounds its running sum after each term."""

    BODY = """step (float[N,M] sum, float[N,M] term) => (float[N,M] rounded)
        { exact = Add(sum, term) half = Cast<to=10>(exact) rounded = Cast<to=1>(half) }"""

    def finds(self, model, options):
        products = (node for node in model.graph if node.op_type == "MatMul")
        return [node for node in products if node.outputs[0].dtype == ir.DataType.FLOAT16]

    def plant(self, node):
        left, right = node.inputs
        last, zero = constant(node, [2], np.int64), constant(node, 0)
        node.prepend(column := ir.node("Unsqueeze", [left, last]))
        node.prepend(terms := ir.node("Mul", [column.outputs[0], right]))
        body = ir.serde.deserialize_graph(onnx.parser.parse_graph(self.BODY))
        for value in (*body.inputs, *body.outputs):
            value.shape = None
        attributes = {"body": body, "num_scan_inputs": 1, "scan_input_axes": [1]}
        follow(
            node,
            lambda product: ir.node("Mul", [product, zero]),
            lambda zeros: ir.node("Scan", [zeros, terms.outputs[0]], attributes),
        )
