"""Takes a graph to an older opset.

ONNX's own converter lacks many of the steps down to opset 13, and stops at the first without naming
its node, so those steps are made here. It serves below 13.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from operator import eq
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from modelkiln.graph import graphs
from modelkiln.graph.call import NodeCall

_OLDEST_OF_OUR_OWN = 13
_SMALL_BYTES = 1024
_END = 2**31 - 1
_SAMPLING_MODES_BEFORE_20 = {"linear": "bilinear", "cubic": "bicubic"}
# An attribute that an older opset lacks is dropped at its default, and at these values.
_AS_BEFORE: dict[tuple[str, str], Callable[[Any], bool]] = {
    ("AveragePool", "dilations"): lambda steps: set(steps) <= {1},
    ("LpPool", "dilations"): lambda steps: set(steps) <= {1},
    ("RoiAlign", "coordinate_transformation_mode"): lambda mode: mode == "output_half_pixel",
}
# The opset that gave an attribute each of these values.
_VALUES_SINCE = {"wrap": 19, "half_pixel_symmetric": 19, "max": 18, "min": 18}
_MEANS_ANOTHER_THING_SINCE = {"DFT": 20, "GroupNormalization": 21}


def convert(model: ir.Model, opset: int) -> None:
    """Raises an error that names the operator which stands in the way."""
    optimizer.fold_constants(model)  # older operators take as attributes what are now inputs
    passes.RemoveUnusedNodesPass()(model)
    first = max(opset, _OLDEST_OF_OUR_OWN)
    if model.opset_imports[""] > first and (lacking := respell(model, first)):
        raise ValueError(next(iter(lacking.values())))
    if opset < _OLDEST_OF_OUR_OWN:
        _by_onnx(model, opset)


def respell(model: ir.Model, opset: int) -> dict[ir.Node, str]:
    """Spells each node as an opset from 13 on does, and gives those that it has no form for.

    If there are any, the model is left half converted, and keeps the number of its own opset.
    """
    passes.InlinePass()(model)
    own, lacking = model.opset_imports[""], {}
    for node in list(model.graph.all_nodes()):
        if not node.domain and onnx.defs.has(node.op_type, own):
            if why := _respelt(Rewrite(node), own, opset):
                lacking[node] = f"Opset {opset} has no {why}."
            node.version = None
    if not lacking:
        model.opset_imports[""] = opset
    passes.RemoveUnusedNodesPass()(model)
    graphs.name_uniquely(model)
    return lacking


class Rewrite(NodeCall):
    """Changes a node in place, and puts before it what it then needs."""

    def before(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Adds a node with this one's origin. An operand may be an array, or integers."""
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        name = f"{self.node.name}/{op}"
        node = ir.node(op, values, attributes, name=name)
        node.outputs[0].name = f"{self.node.outputs[0].name}/{op}"
        node.metadata_props.update(self.node.metadata_props)
        self.node.prepend(node)
        return node.outputs[0]

    def constant(self, content: Any) -> ir.Value:
        array = content if isinstance(content, np.ndarray) else np.array(content, np.int64)
        value = self.before("Constant", value=ir.tensor(array))
        value.dtype, value.shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
        return value

    def becomes(self, op: str, *inputs: Any) -> None:
        """Keeps the node's outputs, and drops its attributes."""
        self.node.op_type = op
        self.node.attributes.clear()
        self.reads(*inputs)

    def reads(self, *inputs: Any) -> None:
        self.node.resize_inputs(len(inputs))
        for index, x in enumerate(inputs):
            is_ready = x is None or isinstance(x, ir.Value)
            self.node.replace_input_with(index, x if is_ready else self.constant(x))

    @property
    def rank(self) -> int | None:
        return None if (shape := self.input(0).shape) is None else len(shape)


def as_a_whole_shape(call: Rewrite) -> None:
    """A Shape with `start` or `end` becomes a part of the whole shape."""
    start, end, x = call.attribute("start"), call.attribute("end"), call.input(0)
    if not start and end is None:
        call.node.attributes.clear()
    elif call.rank is not None and (places := list(range(call.rank))[start:end]):
        call.becomes("Gather", call.before("Shape", x), places)
    else:
        call.becomes("Slice", call.before("Shape", x), [start], [_END if end is None else end], [0])


def without_idle_reduction(call: Rewrite) -> None:
    """A sum or an extreme over no axes becomes a copy."""
    if not call.attribute("noop_with_empty_axes"):
        return
    if axes := call.ints(1):
        del call.node.attributes["noop_with_empty_axes"]
    elif axes == [] and call.op.removeprefix("Reduce") in ("Sum", "Mean", "Max", "Min", "Prod"):
        call.becomes("Identity", call.input(0))


def _respelt(call: Rewrite, own: int, opset: int) -> str | None:
    """Gives what the opset lacks, if anything."""
    op, node = call.op, call.node
    if (newer := onnx.defs.get_schema(op, own)).since_version <= opset:
        return None
    if op == "CastLike" and (dtype := call.input(1).dtype):
        call.becomes("Cast", call.input(0))
        node.attributes["to"] = ir.AttrInt64("to", int(dtype))
        return None
    if not onnx.defs.has(op, opset):
        return op
    if opset < _MEANS_ANOTHER_THING_SINCE.get(op, 0) <= own:
        return f"such {op}"
    since, adapt = _ADAPTERS.get("Reduce" if op in _REDUCTIONS else op, (0, None))
    if adapt and opset < since <= own:
        adapt(call)
    if call.op != op:
        return None
    return next(_misfits(call, newer, onnx.defs.get_schema(op, opset), opset), None)


def _misfits(
    call: Rewrite, newer: onnx.defs.OpSchema, older: onnx.defs.OpSchema, opset: int
) -> Iterator[str]:
    op, node = call.op, call.node
    for name in sorted(newer.attributes.keys() - older.attributes.keys()):
        now = call.attribute(name)
        node.attributes.pop(name, None)
        default: Callable[[Any], bool] = partial(eq, call.attribute(name))
        is_as_before = _AS_BEFORE.get((op, name), default)
        if now is not None and not is_as_before(now):
            yield f"{op} with {name} = {now}"
    for name, attribute in node.attributes.items():
        is_word = attribute.type == ir.AttributeType.STRING and op != "RoiAlign"
        if is_word and opset < _VALUES_SINCE.get(attribute.as_string(), 0):
            yield f"{op} with {name} = {attribute.value}"
    while node.inputs and node.inputs[-1] is None and len(node.inputs) > older.max_input:
        node.resize_inputs(len(node.inputs) - 1)
    if len(node.inputs) > older.max_input:
        yield f"{op} with such `{newer.inputs[older.max_input].name}`"
    for value, formal in zip(node.inputs, older.inputs, strict=False):
        if value is not None and isinstance(value.type, ir.TensorType):
            name = value.type.dtype.name.lower()
            if f"tensor({name})" not in formal.types:
                yield f"{op} of {name}"


def _reduction(call: Rewrite) -> None:
    without_idle_reduction(call)
    if call.op != "Identity" and (axes := call.ints(1)) is not None:
        call.reads(call.input(0))
        if axes:
            call.node.attributes["axes"] = ir.AttrInt64s("axes", axes)


def _split(call: Rewrite) -> None:
    """Each part has the quotient, rounded up, and the last has the rest."""
    if (parts := call.node.attributes.pop("num_outputs", None)) is None:
        return None
    x, count, axis = call.input(0), parts.as_int(), call.attribute("axis")
    if x.shape is not None and isinstance(size := x.shape[axis], int):
        each = -(-size // count)
        return call.reads(x, [*[each] * (count - 1), size - each * (count - 1)])
    whole = call.before("Gather", call.before("Shape", x), [axis])
    part = call.before("Div", call.before("Add", whole, [count - 1]), [count])
    rest = call.before("Sub", whole, call.before("Mul", part, [count - 1]))
    return call.reads(x, call.before("Concat", *[part] * (count - 1), rest, axis=0))


def _on_all_axes(call: Rewrite, given: ir.Value, others: Any, places: list[int], n: int) -> Any:
    """A vector of `n` numbers: those of `given` at the places, and those of `others` elsewhere."""
    order = [n + places.index(at) if at in places else at for at in range(n)]
    return call.before("Gather", call.before("Concat", others, given, axis=0), order)


def _pad(call: Rewrite) -> None:
    if not (axes := call.ints(3)) or (rank := call.rank) is None:
        return
    places = [half + axis % rank for half in (0, rank) for axis in axes]
    pads: Any = np.zeros(2 * rank, np.int64)
    if (fixed := call.ints(1)) is None:
        pads = _on_all_axes(call, call.input(1), pads, places, 2 * rank)
    else:
        pads[places] = fixed
    call.reads(call.input(0), pads, call.node.inputs[2])


def _resize(call: Rewrite) -> None:
    axes, rank, x = call.attribute("axes"), call.rank, call.input(0)
    if not axes or rank is None or call.attribute("coordinate_transformation_mode") == _CROP:
        return
    places = [axis % rank for axis in axes]
    del call.node.attributes["axes"]
    if call.has(3):
        sizes = _on_all_axes(call, call.input(3), call.before("Shape", x), places, rank)
        call.reads(x, None, None, sizes)
    elif (fixed := ir.convenience.get_const_tensor(call.input(2))) is not None:
        (scales := np.ones(rank, np.float32))[places] = fixed.numpy()
        call.reads(x, None, scales)
    else:
        ones = np.ones(rank, np.float32)
        call.reads(x, None, _on_all_axes(call, call.input(2), ones, places, rank))


def _reshape(call: Rewrite) -> None:
    if (sizes := call.ints(1)) is not None and 0 not in sizes:
        call.node.attributes.pop("allowzero", None)


def _grid_sample(call: Rewrite) -> None:
    mode = call.attribute("mode")
    call.node.attributes["mode"] = ir.AttrString("mode", _SAMPLING_MODES_BEFORE_20.get(mode, mode))


_CROP = "tf_crop_and_resize"
_REDUCTIONS = {
    f"Reduce{name}"
    for name in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]
}
_ADAPTERS: dict[str, tuple[int, Callable[[Rewrite], None] | None]] = {
    "GridSample": (20, _grid_sample),
    "Pad": (18, _pad),
    "Reduce": (18, _reduction),
    "Reshape": (14, _reshape),
    "Resize": (18, _resize),
    "Shape": (15, as_a_whole_shape),
    "Split": (18, _split),
}
"""The opset that changed each operator's form, and what changes it back."""


def _by_onnx(model: ir.Model, opset: int) -> None:
    # The weights stay out of the round trip: they may be past what one protobuf can hold.
    weights = {
        name: value.const_value
        for name, value in model.graph.initializers.items()
        if value.const_value is not None and value.const_value.nbytes > _SMALL_BYTES
    }
    for name in weights:
        model.graph.inputs.append(model.graph.initializers.pop(name))
        model.graph.inputs[-1].const_value = None
    older = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    for value in [value for value in older.graph.inputs if value.name in weights]:
        older.graph.inputs.remove(value)
        value.const_value = weights[str(value.name)]
        older.graph.register_initializer(value)
    model.graph = older.graph
