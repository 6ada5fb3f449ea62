"""Attention, in two moves.

`regularized` rewrites each layer into one plain run of primitives, whose precision is then chosen
as a whole. `collapse` makes an Attention node of each run that has ended up in half precision, the
only kind for which TensorRT has kernels.

TensorRT builds an Attention node only where it has a fused kernel for it, so a build proves the
fusion. A layer that is quantized, or whose release lacks the operator, stays as primitives, which
TensorRT fuses by itself. No build proves that fusion.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.places import Location
from modelkiln.fusion import attention_masks
from modelkiln.fusion.attention_masks import Bias
from modelkiln.fusion.attention_patterns import Written, layers_of
from modelkiln.fusion.patterns import (
    FLOATS,
    Lengths,
    Writer,
    fixed,
    lengths,
    made_by,
    number,
    result,
    unscaled,
)
from modelkiln.graph import origins
from modelkiln.graph.bounds import Bounds
from modelkiln.graph.call import NodeCall
from modelkiln.graph.sizes import Sizes
from modelkiln.graph.typing_rules import HALVES

LAYER, PART = "modelkiln.attention", "modelkiln.attention_part"
"""On each node of a run: the layer's name, and which of its steps the node is."""
HEAD_SIZES = range(16, 257)
"""Those for which TensorRT documents fused kernels."""


@dataclass(frozen=True)
class Layer:
    name: str
    """That of the node which gives its result, as a run and as an Attention."""
    location: Location
    why_not: str | None = None
    """If this is given, the layer was left as the model wrote it."""
    head_size: int = 0
    keys: range = range(0)
    """How many it may have."""
    is_causal: bool = False
    is_masked: bool = False
    has_heads: bool = True
    """False if the heads are folded into the batch, so that its tensors have three axes."""

    @property
    def kind(self) -> str:
        """Layers of one kind need the same kernel, so a builder takes all of them or none."""
        return f"Attention with heads of {self.head_size}" + " and a mask" * self.is_masked


def regularized(model: ir.Model, shapes: ShapeRange, barred: Container[str]) -> list[Layer]:
    """Changes the model in place, and leaves the nodes that it replaces for a later pass.

    A layer that widens its half-precision operands stops doing so, unless its kind is `barred`.
    """
    regularizer = _Regularizer(model, shapes)
    found = [(written, regularizer.read(written)) for written in layers_of(model)]
    for written, layer in found:
        if not layer.why_not:
            is_barred = "Attention" in barred or layer.kind in barred
            regularizer.rewrite(written, layer, None if is_barred else written.half)
    return [layer for _, layer in found]


class _Regularizer:
    def __init__(self, model: ir.Model, shapes: ShapeRange) -> None:
        self._model, self._shapes, self._opset = model, shapes, model.opset_imports[""]
        self._biases: dict[object, Bias] = {}
        self._planes: dict[ir.Node, list[Lengths]] = {}
        """By softmax: the numbers of queries and of keys."""

    @cached_property
    def _sizes(self) -> Sizes:
        return Sizes(self._shapes, self._model)

    @cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self._model, self._shapes)

    def read(self, written: Written) -> Layer:
        name, place = str(written.mix.name), origins.place_of(written.softmax)
        if written.why_not or not written.scores:
            return Layer(name, place, written.why_not)
        values = (*written.scores.product.inputs, written.mix.inputs[1], written.softmax.inputs[0])
        q, k, v, scores = ((value and lengths(self._sizes, value)) or [] for value in values)
        if why := self._misfit(written, q, k, v, scores):
            return Layer(name, place, why)
        self._planes[written.softmax] = plane = scores[-2:]
        masks = written.scores.masks
        is_causal = plane[0] == plane[1] and attention_masks.is_causal(masks)
        is_causal = is_causal and (lengths(self._sizes, masks[0].value) or [])[-2:] == plane
        keys = range(min(filter(None, plane[1])), max(filter(None, plane[1])) + 1)
        is_masked = bool(masks) and not is_causal
        return Layer(name, place, None, fixed(q[-1]) or 0, keys, is_causal, is_masked, len(q) == 4)

    def _misfit(self, written: Written, *operands: list[Lengths]) -> str | None:
        q, k, v, scores = operands
        if not all(operands) or not all(size for row in (*q, *scores) for size in row):
            return "One of its sizes may be zero, or depends on the data."
        axis = written.softmax.attributes.get_int("axis", -1)
        if {len(each) for each in operands} not in ({3}, {4}) or axis % len(q) != len(q) - 1:
            return "Its tensors are not laid out as batch, heads, positions and features."
        if not q[:-2] == k[:-2] == v[:-2] == scores[:-2] or q[-2:-1] + k[-1:] != scores[-2:]:
            return "Its queries, keys and values are broadcast against each other."
        if q[-1] != v[-1] or fixed(q[-1]) not in HEAD_SIZES:
            return (
                f"Its heads have {q[-1][0]} features for keys and {v[-1][0]} for values, and "
                f"TensorRT's kernels need one fixed size from {HEAD_SIZES[0]} to {HEAD_SIZES[-1]}."
            )
        assert written.scores is not None
        nodes = (written.scores.product, written.softmax, written.mix)
        if any(node.outputs[0].dtype not in FLOATS for node in nodes):
            return "It does not compute in float32 or in half precision."
        if any(made_by(value, "DequantizeLinear") for node in nodes for value in node.inputs):
            return "It is already quantized, and TensorRT fuses that form by itself."
        return None

    def rewrite(self, written: Written, layer: Layer, half: ir.DataType | None) -> None:
        assert written.scores is not None
        product, dtype = NodeCall(written.scores.product), half or written.mix.outputs[0].dtype
        w = Writer(written.mix, self._opset, written.softmax.metadata_props)
        (q, of_q), (k, of_k) = unscaled(product.input(0)), unscaled(product.input(1))
        q, k = w.cast(q, dtype), w.cast(_as_rows(w, k, layer), dtype)
        v = w.cast(NodeCall(written.mix).input(1), dtype)
        bias = self._bias(w, written, q, k) if written.scores.masks else None
        if bias and bias.keeps_query and not layer.is_causal:
            q = w.op("Mul", q, w.cast(bias.keeps_query, dtype))
        mask = bias and w.cast(bias.value, dtype)
        scale = w.constant(written.scores.scale * of_q * of_k, dtype)

        def part(name: str, op: str, *inputs: ir.Value | None, **attributes: object) -> ir.Value:
            made = w.op(op, *inputs, **attributes)
            node = made.producer()
            assert node is not None
            node.metadata_props.update({LAYER: layer.name, PART: name})
            node.name = layer.name if name == "values" else node.name
            return made

        columns = part("keys", "Transpose", k, perm=_swapping(layer))
        scores = part("scores", "MatMul", part("queries", "Mul", q, scale), columns)
        scores = part("mask", "Add", scores, mask) if mask else scores
        weights = part("weights", "Softmax", scores, axis=-1)
        mixed = part("values", "MatMul", weights, v)
        if bias and bias.keeps_result and not layer.is_causal:
            mixed = w.op("Mul", mixed, w.cast(bias.keeps_result, dtype))
        w.replace(w.cast(mixed, written.mix.outputs[0].dtype), keeps_name=False)

    def _bias(self, w: Writer, written: Written, q: ir.Value, k: ir.Value) -> Bias:
        """Layers share it. ONNX Runtime wants it to have a row for each query, and each key."""
        assert written.scores is not None
        masks, plane = written.scores.masks, self._planes[written.softmax]
        dtype = written.softmax.outputs[0].dtype
        assert dtype is not None
        key = (masks, written.zeroes_blind_rows, written.mix.graph, dtype, *plane)
        if key not in self._biases:
            bias = attention_masks.bias_of(w, written, dtype, self._bounds)
            counts = [w.op("Shape", x, start=-2, end=-1) for x in (q, k)]
            whole = w.op("Expand", bias.value, w.op("Concat", *counts, axis=0))
            self._biases[key] = replace(bias, value=whole)
        return self._biases[key]


def _swapping(layer: Layer) -> list[int]:
    return [0, 1, 3, 2] if layer.has_heads else [0, 2, 1]


def _as_rows(w: Writer, columns: ir.Value, layer: Layer) -> ir.Value:
    """Gives the keys with their features last."""
    order = _swapping(layer)
    if (moved := made_by(columns, "Transpose")) and (before := moved.attribute("perm")):
        columns, order = moved.input(0), [before[axis] for axis in order]
    return columns if order == sorted(order) else w.op("Transpose", columns, perm=order)


def runs_in(model: ir.Model) -> dict[str, dict[str, ir.Node]]:
    """Gives each layer's nodes, by their parts."""
    runs: dict[str, dict[str, ir.Node]] = defaultdict(dict)
    for node in model.graph.all_nodes():
        if name := node.metadata_props.get(LAYER):
            runs[name][node.metadata_props[PART]] = node
    return runs


def is_quantized(run: Mapping[str, ir.Node]) -> bool:
    return bool(made_by(run["values"].inputs[0], "DequantizeLinear"))


def is_in_half(run: Mapping[str, ir.Node]) -> bool:
    return all(node.outputs[0].dtype in HALVES for node in run.values())


def collapse(run: Mapping[str, ir.Node], layer: Layer, opset: int) -> None:
    """Leaves the run's other nodes unread."""
    last = run["values"]
    notes = {key: text for key, text in last.metadata_props.items() if key not in (LAYER, PART)}
    w, (q, scale) = Writer(last, opset, notes), run["queries"].inputs
    k, v = run["keys"].inputs[0], last.inputs[1]
    operands = [q, k, v, *(run["mask"].inputs[1:] if layer.is_masked else ())]
    if not layer.has_heads:
        heads = w.constant([-3])
        operands = [w.op("Unsqueeze", operand, heads) for operand in operands]
    elif (
        (keys := _before_repeating(k)) and (values := _before_repeating(v)) and keys[1] == values[1]
    ):
        operands[1:3] = keys[0], values[0]
    causal = {"is_causal": 1} if layer.is_causal else {}
    fused = w.op("Attention", *operands, scale=_number_behind(scale), **causal)
    w.replace(fused if layer.has_heads else w.op("Squeeze", fused, heads))


def _number_behind(value: ir.Value | None) -> float:
    cast = made_by(value, "Cast")
    found = number(cast.input(0) if cast else value)
    assert found is not None
    return found


def _before_repeating(value: ir.Value | None) -> tuple[ir.Value, int] | None:
    """Reads keys or values whose heads were each repeated for a group of queries' heads."""
    merged = made_by(value, "Reshape")
    repeated = merged and made_by(merged.input(0), "Expand")
    opened = repeated and made_by(repeated.input(0), "Unsqueeze")
    if not (value and repeated and opened and opened.ints(1) == [2]):
        return None
    few, wide, many = opened.input(0).shape, result(repeated).shape, value.shape
    if few is None or wide is None or many is None or (len(few), len(wide)) != (4, 5):
        return None
    heads, repeats = few[1], wide[2]
    if not (isinstance(heads, int) and isinstance(repeats, int)) or wide[1] != heads:
        return None
    is_plain = many[1] == heads * repeats and many[3] == few[3]
    return (opened.input(0), repeats) if is_plain else None
