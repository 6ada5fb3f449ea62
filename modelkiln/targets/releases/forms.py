"""The forms of its listed operators that a release refuses, by the checks in its parser.

The graph is in the rules' normal form. Where a repair knows a form, its own test is the one used.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from modelkiln.contracts.releases import Release
from modelkiln.graph import graphs
from modelkiln.graph.call import NodeCall
from modelkiln.repairs.operators.pooling import Pooling
from modelkiln.repairs.operators.quantization import Quantization
from modelkiln.repairs.operators.resize import Resize
from modelkiln.repairs.operators.vector_operand import VectorOperand
from modelkiln.repairs.padding.data_dependence import SIZE_OPERANDS, size_operands
from modelkiln.repairs.rule import Context, NodeRule

Test = Callable[[NodeCall, Context], object]
_NEVER = (99, 0)
_REDUCTIONS = " ".join(
    f"Reduce{name}"
    for name in [
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    ]
)


@dataclass(frozen=True)
class Form:
    operators: str
    what: str
    """It follows the operator's name, as in "Resize with cubic interpolation"."""
    holds: Test
    since: tuple[int, int] = _NEVER
    """The first release that takes it."""

    @property
    def is_rewritten(self) -> bool:
        """Whether a rule for old releases is to answer it, and no shared rule or none at all."""
        return self.since != _NEVER and self.holds is not _has_a_size_from_floats


def _as(rule: NodeRule) -> Test:
    return lambda call, context: rule.is_refused(call.node, context)


def _computes(*operands: int) -> Test:
    def test(call: NodeCall, _: Context) -> bool:
        return any(call.has(at) and not _is_stored(call.input(at)) for at in operands)

    return test


def _is_stored(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None


def _is_set(name: str, *values: object) -> Test:
    """With no values, to anything but 0."""
    return lambda call, _: call.attribute(name) in values if values else call.attribute(name)


def _rank_is_not(*ranks: int) -> Test:
    return lambda call, context: context.sizes.rank(call.input(0)) not in (*ranks, None)


def _has_a_dynamic_size(call: NodeCall, context: Context) -> bool:
    x, sizes = call.input(0), context.sizes
    return any(sizes.fixed(x, axis) is None for axis in range(sizes.rank(x) or 0))


def _computes_weights(call: NodeCall, context: Context) -> object:
    maker = call.input(1).producer()
    is_quantized = maker is not None and maker.op_type == "DequantizeLinear"
    return _computes(*([2] if is_quantized else [1, 2]))(call, context)


def _casts_bytes_to_integers(call: NodeCall, context: Context) -> bool:
    types = {context.sizes.dtype(value) for value in (call.input(0), call.node.outputs[0])}
    return ir.DataType.UINT8 in types and types.isdisjoint((ir.DataType.FLOAT, ir.DataType.FLOAT16))


def _casts_to_bool(call: NodeCall, context: Context) -> bool:
    before = context.sizes.dtype(call.input(0))
    return call.attribute("to") == ir.DataType.BOOL and before != ir.DataType.BOOL


def _is_on_floats(call: NodeCall, context: Context, operand: int = 0) -> bool:
    dtype = context.sizes.dtype(call.input(operand))
    return dtype is not None and dtype.is_floating_point()


def _is_an_unusual_einsum(call: NodeCall, _: Context) -> bool:
    terms = call.attribute("equation").replace(" ", "").partition("->")[0].split(",")
    return len(terms) > 2 or any(len(set(term)) < len(term) for term in terms)


def _resizes_too_many_axes(call: NodeCall, context: Context) -> bool:
    x, y, sizes = call.input(0), call.node.outputs[0], context.sizes
    outer = range((sizes.rank(x) or 0) - 2) if call.attribute("mode") == "cubic" else ()
    return any(sizes.most(x, axis) != sizes.most(y, axis) for axis in outer)


def _has_a_size_from_floats(call: NodeCall, context: Context) -> bool:
    """A resize's own scales are an entry of their own."""
    sizes = call.node.inputs[3:] if call.op == "Resize" else size_operands(call.node)
    computed = (value for value in graphs.reaching(sizes) if not _is_stored(value))
    return any(value.dtype is not None and value.dtype.is_floating_point() for value in computed)


_POOLINGS = "AveragePool LpPool MaxPool"
FORMS = (
    Form("ArgMax ArgMin LogSoftmax Softmax", "of a vector", _as(VectorOperand())),
    Form("BatchNormalization", "in training mode", _is_set("training_mode")),
    Form("Cast", "between uint8 and a type that is no float", _casts_bytes_to_integers),
    Form("Cast", "to bool", _casts_to_bool, (8, 5)),
    Form(f"Conv ConvTranspose {_POOLINGS}", "over more than three axes", _rank_is_not(3, 4, 5)),
    Form("Conv ConvTranspose", "with computed weights", _computes_weights, (8, 5)),
    Form("CumSum", "along a computed axis", _computes(1), (10, 8)),
    Form("Dropout", "whose mode is computed", _computes(2)),
    Form("Einsum", "with capital letters", lambda c, _: not c.attribute("equation").islower()),
    Form(
        "Einsum", "with an ellipsis, a diagonal or three operands", _is_an_unusual_einsum, (10, 12)
    ),
    Form("EyeLike", "of a dynamic size", _has_a_dynamic_size),
    Form("GridSample", "of anything but images", _rank_is_not(4)),
    Form("GRU LSTM RNN", "with the batch first", _is_set("layout")),
    Form("InstanceNormalization", "with a computed scale or bias", _computes(1, 2), (8, 6)),
    Form("InstanceNormalization", "of more than five axes", _rank_is_not(3, 4, 5), (10, 0)),
    Form("LayerNormalization", "that gives its statistics", lambda c, _: c.wants(1) or c.wants(2)),
    Form("LSTM", "with coupled gates", _is_set("input_forget")),
    Form("MaxPool", "that gives indices", lambda call, _: len(call.node.outputs) > 1),
    Form("Pad", "along computed axes", _computes(3)),
    Form("Pad", "that wraps around", _is_set("mode", "wrap"), (10, 0)),
    Form(_POOLINGS, "with a dilation or a very large window", _as(Pooling())),
    Form("Pow", "with an integer exponent", lambda c, x: not _is_on_floats(c, x, 1), (10, 8)),
    Form(
        "QuantizeLinear DequantizeLinear",
        "other than in a symmetric Q/DQ pair",
        _as(Quantization()),
    ),
    Form(
        "Range",
        "of computed floats",
        lambda call, context: _is_on_floats(call, context) and _computes(0, 1, 2)(call, context),
        (8, 4),
    ),
    Form(f"{_REDUCTIONS} Squeeze Unsqueeze", "along computed axes", _computes(1)),
    Form("Resize", "with antialiasing or this coordinate mode", _as(Resize())),
    Form("Resize", "with cubic interpolation", _is_set("mode", "cubic"), (8, 5)),
    Form("Resize", "with cubic interpolation along three axes", _resizes_too_many_axes),
    Form("Resize", "by computed scales", _computes(2), (8, 5)),
    Form("ReverseSequence", "of a dynamic size", _has_a_dynamic_size, (8, 6)),
    Form(
        "ScatterElements",
        "with a reduction",
        _is_set("reduction", "add", "mul", "max", "min"),
        (10, 0),
    ),
    Form("ScatterND", "with a reduction", _is_set("reduction", "add", "mul", "max", "min")),
    Form("Slice", "along computed axes", _computes(3), (10, 3)),
    Form("STFT", "with a computed step or window", _computes(1, 2)),
    Form("STFT", "of a complex signal", lambda c, x: x.sizes.fixed(c.input(0), -1) == 2),
    Form("TopK", "with a computed k", _computes(1), (8, 6)),
    Form("Trilu", "of more than two axes", _rank_is_not(2), (8, 6)),
    Form(
        " ".join(SIZE_OPERANDS),
        "whose size is computed from floats",
        _has_a_size_from_floats,
        (8, 4),
    ),
)


def refused_form(node: ir.Node, context: Context, release: Release) -> Form | None:
    forms = (f for f in FORMS if release < f.since and node.op_type in f.operators.split())
    return next((form for form in forms if form.holds(NodeCall(node), context)), None)
