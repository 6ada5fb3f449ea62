"""Plants small faults in right graphs, and tells by a long search which of them change a result.

The search shares no code with the converter's: it has its own inputs and its own comparison.
"""

import threading
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

DRAWS = 3000
SWAPS = {
    "a rounding mode": {"Floor": "Ceil", "Ceil": "Floor", "Round": "Floor"},
    "a comparison": {
        **{"Greater": "GreaterOrEqual", "GreaterOrEqual": "Greater"},
        **{"Less": "LessOrEqual", "LessOrEqual": "Less", "And": "Or", "Or": "And"},
    },
}
MODES = {
    "a rounding mode": {
        "nearest_mode": (b"floor", b"round_prefer_ceil"),
        "coordinate_transformation_mode": (b"half_pixel", b"asymmetric"),
        **dict.fromkeys(("ceil_mode", "align_corners", "fmod"), (0, 1)),
    },
    "a pad": {"count_include_pad": (0, 1), "padding_mode": (b"zeros", b"border")},
}
LIMITS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Clip", "Max", "Min"}
ROUNDS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "Softmax", "Sigmoid"}
ROUNDS |= {"Tanh", "LayerNormalization", "BatchNormalization", "InstanceNormalization"}
TAKE_AXES = {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "CumSum", "Unsqueeze"}


@dataclass
class Fault:
    kind: str
    where: str
    model: onnx.ModelProto


def faults(model):
    """Every fault of each kind that can be planted in the graph."""
    for index, node in enumerate(nodes_in(model.graph)):
        for kind, change in _changes(node, _constants(model)):
            copy = onnx.ModelProto.FromString(model.SerializeToString())
            change(list(nodes_in(copy.graph))[index], copy.graph)
            yield Fault(kind, f"{node.op_type} {index}", copy)
    for index, output in enumerate(model.graph.output):
        if output.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            yield Fault("one low-scale column", f"output {index}", model)


def nodes_in(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from nodes_in(attribute.g)


def _constants(model):
    small = (tensor for tensor in model.graph.initializer if np.prod(tensor.dims) <= 8)
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in small}


def _changes(node, constants):
    given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    op, operands = node.op_type, [constants.get(name) for name in node.input]
    for kind, swaps in SWAPS.items():
        if op in swaps:
            yield kind, lambda node, _, new=swaps[op]: setattr(node, "op_type", new)
    for kind, modes in MODES.items():
        for name in sorted(modes.keys() & given.keys()):
            yield kind, _attribute(name, next(m for m in modes[name] if m != given[name]))
    if "axis" in given:
        yield "an axis", _attribute("axis", given["axis"] - 1)
    if op in ("ArgMax", "ArgMin"):
        yield "a comparison", _attribute("select_last_index", 1)
    if "epsilon" in given:
        yield "an epsilon", _attribute("epsilon", given["epsilon"] * 10)
    if any(given.get("pads", ())):
        pads, half = list(given["pads"]), len(given["pads"]) // 2
        pads[0], pads[half] = pads[0] + 1, pads[half] - 1
        yield "a pad", _attribute("pads", pads)
    if op == "Pad":
        yield "a pad", _attribute("mode", "edge" if given.get("mode") != b"edge" else "reflect")
    if op == "Cast" and given["to"] == onnx.TensorProto.INT64:
        yield "a rounding mode", _before("Floor")
    if op == "If":
        for side in ("then_branch", "else_branch"):
            yield "a branch", _in_branch(side)
    if op == "Where":
        yield from (("a branch", _before("Neg", side)) for side in (1, 2))
    for index, value in enumerate(operands):
        if value is None or not value.size:
            continue
        is_float = value.dtype.kind == "f"
        if op in TAKE_AXES and index == 1:
            yield "an axis", _operand(index, value - 1)
        elif op == "Pad" and index == 1:
            yield "a pad", _operand(index, np.roll(value, len(value) // 2))
        elif is_float and op in ("Add", "Max", "Clip") and 0 < np.abs(value).max() < 2e-3:
            yield "an epsilon", _operand(index, value * 10)
        elif op in LIMITS and value.dtype != bool:
            yield "a threshold", _operand(index, value * 1.05 + 0.01 if is_float else value + 1)


def _attribute(name, value):
    def change(node, _):
        kept = [attribute for attribute in node.attribute if attribute.name != name]
        node.ClearField("attribute")
        node.attribute.extend([*kept, helper.make_attribute(name, value)])

    return change


def _operand(index, value):
    def change(node, graph):
        node.input[index] = "planted"
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), "planted"))

    return change


def _before(op, index=0):
    def change(node, graph):
        owner = next(g for g in _graphs(graph) if any(n == node for n in g.node))
        place = next(at for at, other in enumerate(owner.node) if other == node)
        new = helper.make_node(op, [node.input[index]], ["planted"])
        node.input[index] = "planted"
        owner.node.insert(place, new)

    return change


def _in_branch(side):
    def change(node, _):
        [body] = (attribute.g for attribute in node.attribute if attribute.name == side)
        body.node.append(helper.make_node("Neg", [body.output[0].name], ["planted"]))
        body.output[0].name = "planted"

    return change


def _graphs(graph):
    yield graph
    for node in nodes_in(graph):
        yield from (a.g for a in node.attribute if a.type == a.GRAPH)


class Session:
    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self.has_loops = any(node.op_type == "Loop" for node in nodes_in(model.graph))

    def run(self, feed):
        """None if it fails, or does not end."""
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4
        timer = threading.Timer(2, setattr, (options, "terminate", True))
        if self.has_loops:
            timer.start()
        try:
            return self._session.run(None, feed, options)
        except Exception:
            return None
        finally:
            timer.cancel()


def with_noise(model):
    """The graph with noise of a tenth of the tolerance in each float that it has to round."""
    copy = onnx.shape_inference.infer_shapes(model)
    for graph in reversed(list(_graphs(copy.graph))):  # a body before the graph that holds it
        types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
        nodes = []
        for node in graph.node:
            nodes.append(node)
            if (
                node.op_type in ROUNDS
                and types.get(name := node.output[0]) == onnx.TensorProto.FLOAT
            ):
                node.output[0], factor = f"{name}/exact", f"{name}/factor"
                spread = {"low": 1 - 1e-4, "high": 1 + 1e-4, "seed": float(len(nodes))}
                nodes.append(
                    helper.make_node("RandomUniformLike", node.output[:1], [factor], **spread)
                )
                nodes.append(helper.make_node("Mul", [node.output[0], factor], [name]))
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        graph.ClearField("node")
        graph.node.extend(nodes)
    return copy


def draws(inputs, count=DRAWS):
    """Feeds for a report's inputs. Axes with one name have one size."""
    rng = np.random.default_rng(2024)
    for _ in range(count):
        sizes, feed = {}, {}
        for item in inputs:
            ends = zip(item.smallest, item.shape, item.largest, strict=True)
            shape = [
                sizes.setdefault(name or object(), int(rng.choice([*own, *_anywhere(rng, own)])))
                for name, own in zip(item.axes or [None] * len(item.shape), ends, strict=True)
            ]
            feed[item.name] = np.asarray(_values(item, shape, rng)).astype(item.element_type)
        yield feed


def _anywhere(rng, ends):
    return rng.integers(ends[0], ends[2] + 1, 6)


def _values(item, shape, rng):
    is_float = "float" in item.element_type
    low, high = (-255, 255) if is_float and item.high is None else (item.low or 0, item.high or 1)
    if is_float and item.high is None:
        spread, centre = 10 ** rng.uniform(-3, 2), rng.choice([0, 1, -1]) * 10 ** rng.uniform(-2, 2)
        x = centre + spread * rng.standard_normal(shape)
    else:
        ends = np.sort(rng.uniform(low, high + (not is_float), 2))
        x = rng.uniform(*(ends if rng.random() < 0.5 else (low, high + (not is_float))), shape)
    x = np.asarray(x)
    for change in rng.choice(8, rng.integers(3)):
        if change == 0:
            x = np.round(x * (step := rng.choice([1, 2, 4, 10]))) / step
        elif change == 1:
            x = x * (rng.random(shape) < rng.random())
        elif change == 2 and x.size:
            x = rng.choice(np.ravel(x)[: rng.integers(1, 4)], shape)
        elif change == 3 and x.ndim:
            x = np.sort(x, rng.integers(x.ndim))
        elif change == 4 and x.ndim:
            x = x * (np.arange(shape[-1]) < rng.integers(shape[-1] + 1))
        elif change == 5:
            x = np.abs(x)
        elif change == 6 and x.ndim:
            x = x * 10 ** rng.uniform(-2, 0, shape[:1] + [1] * (x.ndim - 1))
    return np.clip(x if is_float else np.floor(x), low, high)


def differ(got, wanted):
    """By what anyone would call wrong: another shape or integer, or 1% of a float's scale."""
    if got is None:
        return True
    for a, b in zip(got, wanted, strict=True):
        if a.shape != b.shape or (b.dtype.kind != "f" and (a != b).any()):
            return True
        if b.dtype.kind == "f":
            scale = np.max(np.abs(b), where=np.isfinite(b), initial=1e-4)
            if not np.allclose(a, b, 0.01, 0.01 * scale, equal_nan=True):
                return True
    return False
