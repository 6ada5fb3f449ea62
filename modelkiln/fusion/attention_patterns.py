"""Reads an attention layer as a model wrote it: softmax(q @ k * scale + masks) @ v."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from modelkiln.fusion.patterns import beside, made_by, number, only_reader, result, unscaled
from modelkiln.graph.typing_rules import HALVES

HIDES = -5e3
"""A score that is replaced by less than this has a weight of exactly 0."""
_MOST_STEPS = 8


@dataclass(frozen=True)
class Mask:
    """A tensor that is added to the scores, or a condition under which they are replaced."""

    value: ir.Value
    factor: float = 1
    filler: float | None = None
    """What replaces a score, if `value` is a condition."""
    hides_where: bool = False


@dataclass(frozen=True)
class Scores:
    product: ir.Node
    scale: float = 1
    masks: tuple[Mask, ...] = ()


@dataclass(frozen=True)
class Written:
    softmax: ir.Node
    mix: ir.Node
    """The product of the weights and the values."""
    scores: Scores | None
    zeroes_blind_rows: bool
    """Whether a query that may attend to nothing gives zeros, where the softmax gives NaN."""
    why_not: str | None
    """Why it cannot be one node, if so."""

    @property
    def half(self) -> ir.DataType | None:
        """The half-precision type of its queries, keys and values, which it may have widened."""
        operands = (*self.scores.product.inputs, self.mix.inputs[1]) if self.scores else ()
        types = {_before_widening(value).dtype for value in operands if value}
        return types.pop() if len(types) == 1 and types <= {*HALVES} else None


def _before_widening(value: ir.Value) -> ir.Value:
    call = made_by(value := unscaled(value)[0], "Transpose", "Cast")
    is_narrow = value.dtype in HALVES
    return _before_widening(call.input(0)) if call and not is_narrow else value


def layers_of(model: ir.Model) -> Iterator[Written]:
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Softmax" and not node.domain and (found := _layer_at(node)):
            yield found


def _layer_at(softmax: ir.Node) -> Written | None:
    x, weights = softmax.inputs[0], softmax.outputs[0]
    assert x is not None
    while call := only_reader(weights, "Cast", "Identity"):
        weights = result(call)
    if zeroed := _without_nan(weights):
        weights = zeroed
    mixes = [use.node for use in weights.uses() if use.idx == 0 and use.node.op_type == "MatMul"]
    if not mixes or not _follows_a_product(x, _MOST_STEPS):
        return None
    scores, why = _scores(x, _MOST_STEPS), None
    if not only_reader(weights, "MatMul"):
        why = "The model also uses the attention weights, which a fused kernel never stores."
    elif scores is None:
        why = "Its scores pass through a step other than a scale or a mask, such as a soft cap."
    return Written(softmax, mixes[0], scores, bool(zeroed), why)


def _without_nan(weights: ir.Value) -> ir.Value | None:
    """Passes where(isnan(weights), 0, weights), which PyTorch's exporters write."""
    readers = {node.op_type: node for node in weights.consumers()}
    if (
        len(weights.uses()) != 2
        or readers.keys() != {"IsNaN", "Where"}
        or weights.is_graph_output()
    ):
        return None
    test, filler, kept = readers["Where"].inputs
    is_guard = test is readers["IsNaN"].outputs[0] and number(filler) == 0 and kept is weights
    return readers["Where"].outputs[0] if is_guard else None


def _follows_a_product(value: ir.Value | None, most: int) -> bool:
    """Whether it comes from a product of two computed tensors, with no other layer between."""
    node = value and value.producer()
    if not node or not most or node.op_type in ("Conv", "Gemm", "Shape"):
        return False
    if node.op_type == "MatMul":
        return all(operand and operand.const_value is None for operand in node.inputs)
    return any(_follows_a_product(operand, most - 1) for operand in node.inputs)


def _scores(value: ir.Value, most: int) -> Scores | None:
    value, factor = unscaled(value)
    call = made_by(value, "MatMul", "Cast", "Identity", "Add", "Sub", "Where") if most else None
    if call is None:
        return None
    found = None
    if call.op == "MatMul":
        found = Scores(call.node)
    elif call.op in ("Cast", "Identity"):
        found = _scores(call.input(0), most - 1)
    for index in {"Add": (0, 1), "Sub": (0,), "Where": (1, 2)}.get(call.op, ()):
        if call.op != "Where":
            mask = Mask(beside(call, call.input(index)), -1 if call.op == "Sub" else 1)
        elif (filler := number(call.input(3 - index))) is not None and filler < HIDES:
            mask = Mask(call.input(0), 1, filler, hides_where=index == 2)
        else:
            continue
        if inner := _scores(call.input(index), most - 1):
            found = replace(inner, masks=(*inner.masks, mask))
            break
    if found is None:
        return None
    masks = tuple(replace(mask, factor=mask.factor * factor) for mask in found.masks)
    return Scores(found.product, found.scale * factor, masks)
