"""What one operator makes of its operands' sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from modelkiln.graph import inference
from modelkiln.graph.call import NodeCall
from modelkiln.graph.inference import SMALL, Array
from modelkiln.graph.nesting import owner_of
from modelkiln.graph.size_arithmetic import Arithmetic, evaluate

_ARITHMETIC: Arithmetic = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "And": np.logical_and,
}  # fmt: skip
"""For most of a graph's work on sizes. ONNX's own evaluator takes a hundred times as long."""
_NO_LONGER_THAN_THE_INPUT = ("Slice", "TopK", "Compress", "Split")


@dataclass(frozen=True)
class Outline:
    """Of a sequence, it is that of the items."""

    dtype: ir.DataType | None = None
    shape: tuple[int | None, ...] | None = None
    content: Array | None = None
    is_certain: bool = True
    """False if `content` is only what it would be with every element kept."""
    loose: frozenset[int] = frozenset()
    """The axes whose size is only what it would be with every element kept."""
    reached: bool = True
    """False in a branch that these shapes do not take."""

    @property
    def key(self) -> Hashable:
        content = None if self.content is None else self.content.tobytes()
        return self.dtype, self.shape, content, self.is_certain, self.loose

    def size(self, axis: int) -> int | None:
        shape = self.shape
        return shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None

    def follows_data(self, axis: int | None) -> bool:
        if not self.shape:
            return self.shape is None
        axes = range(len(self.shape)) if axis is None else [axis % len(self.shape)]
        return any(axis in self.loose or self.shape[axis] is None for axis in axes)

    @property
    def elements(self) -> int | None:
        if self.shape is None or None in self.shape:
            return None
        return math.prod(size or 0 for size in self.shape)


def either(one: Outline, other: Outline) -> Outline:
    if one.shape is None or other.shape is None or len(one.shape) != len(other.shape):
        return Outline(one.dtype or other.dtype)
    pairs = list(zip(one.shape, other.shape, strict=True))
    shape = tuple(None if a is None or b is None else max(a, b) for a, b in pairs)
    differing = {axis for axis, (a, b) in enumerate(pairs) if a != b}
    return Outline(one.dtype, shape, loose=one.loose | other.loose | differing)


def step(node: ir.Node, given: Sequence[Outline | None]) -> list[Outline]:
    op, first = node.op_type, given[0] if given else None
    if op in ("Shape", "Size") and first and first.shape is not None:
        start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
        sizes = first.shape[start:end]
        content = None if None in sizes else np.array(sizes, np.int64)
        is_certain = first.loose.isdisjoint(range(len(first.shape))[start:end])
        if op == "Size":
            total = None if content is None else np.array(content.prod())
            return [Outline(ir.DataType.INT64, (), total, is_certain)]
        return [Outline(ir.DataType.INT64, (len(sizes),), content, is_certain)]
    if "Sequence" in op and op != "ReverseSequence":
        return [_of_a_sequence(node, given)]
    if kept := _with_everything_kept(node, given):
        return kept
    present = [outline for outline in given if outline]
    is_certain = all(outline.is_certain for outline in present)
    is_known = all(outline.content is not None for outline in present)
    is_loose = any(outline.loose for outline in present)
    if is_known and not is_loose and (is_certain or op in _ARITHMETIC):
        with np.errstate(all="ignore"):
            result = evaluate(
                NodeCall(node), [o.content if o else None for o in given], _ARITHMETIC
            )
        if result is not None:
            dtype = ir.DataType.from_numpy(result.dtype)
            content = np.array(result) if result.size <= SMALL else None
            return [Outline(dtype, result.shape, content, is_certain)]
    found = _inferred(node, given)
    if is_loose or not is_certain:
        emptier = _inferred(node, [outline and _blurred(outline) for outline in given])
        found = [replace(a, loose=_lost(a, b)) for a, b in zip(found, emptier, strict=True)]
    if op in _NO_LONGER_THAN_THE_INPUT and first and first.shape is not None:
        found = [_within(outline, first, node, given) for outline in found]
    is_small = all(o.elements is not None and o.elements <= SMALL for o in found)
    if is_small and is_known and "Random" not in op:
        feed = {f"i{n}": o.content for n, o in enumerate(given) if o}
        with np.errstate(all="ignore"):
            arrays = _evaluator(inference.bare(node).SerializeToString(), _opset(node)).run(
                None, feed
            )
        found = [
            replace(outline, content=np.asarray(array), is_certain=is_certain)
            for outline, array in zip(found, arrays, strict=True)
        ]
    return found


def _of_a_sequence(node: ir.Node, given: Sequence[Outline | None]) -> Outline:
    op, items = node.op_type, [replace(o, content=None) for o in given if o and o.shape is not None]
    if op == "SequenceLength":
        return Outline(ir.DataType.INT64, ())
    if op in ("SequenceAt", "SequenceErase", "ConcatFromSequence", "SplitToSequence"):
        items = items[:1] if given[0] and given[0].shape is not None else []
    elif op == "SequenceInsert":
        items = [replace(o, content=None) for o in given[:2] if o and o.shape is not None]
    if not items:
        return Outline()
    item, axis = reduce(either, items), node.attributes.get_int("axis", 0)
    shape = list(item.shape or ())
    if op == "ConcatFromSequence" and node.attributes.get_int("new_axis"):
        shape.insert(axis % (len(shape) + 1), None)
    elif op == "ConcatFromSequence" or (op == "SplitToSequence" and any(given[1:])):
        shape[axis] = None
    elif op == "SplitToSequence":
        axis %= len(shape)
        shape[axis : axis + 1] = [1] * node.attributes.get_int("keepdims", 1)
    else:
        return item
    return Outline(item.dtype, tuple(shape))


@lru_cache(maxsize=1024)
def _evaluator(node: bytes, opset: int) -> ReferenceEvaluator:
    proto = onnx.NodeProto.FromString(node)
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names if name]
        for names in (proto.input, proto.output)
    )
    return ReferenceEvaluator(onnx.helper.make_graph([proto], "", inputs, outputs), {"": opset})


def _opset(node: ir.Node) -> int:
    graph = node.graph
    while owner := owner_of(graph):
        graph = owner.graph
    return node.version or (graph.opset_imports.get("") if graph is not None else None) or 18


def _inferred(node: ir.Node, given: Sequence[Outline | None]) -> list[Outline]:
    types = [
        onnx.helper.make_tensor_type_proto(o.dtype or 0, o.shape) if o else None for o in given
    ]
    contents = [outline.content if outline else None for outline in given]
    found = []
    for result in inference.infer(node, _opset(node), types, contents):
        tensor = (result or onnx.TypeProto()).tensor_type
        shape = tuple(d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim)
        dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
        found.append(Outline(dtype, shape if tensor.HasField("shape") else None))
    return found


def _blurred(outline: Outline) -> Outline:
    """Without what is only a bound."""
    shape = outline.shape and tuple(
        None if axis in outline.loose else size for axis, size in enumerate(outline.shape)
    )
    return Outline(outline.dtype, shape, outline.content if outline.is_certain else None)


def _lost(full: Outline, blurred: Outline) -> frozenset[int]:
    return frozenset(axis for axis in range(len(full.shape or ())) if blurred.size(axis) is None)


def _within(
    outline: Outline, source: Outline, node: ir.Node, given: Sequence[Outline | None]
) -> Outline:
    assert source.shape is not None
    rank = len(source.shape)
    if node.op_type == "Compress" and "axis" not in node.attributes:
        return Outline(outline.dtype, (source.elements,), loose=frozenset({0}))
    cut = set(range(rank))
    if node.op_type != "Slice":
        cut = {NodeCall(node).attribute("axis") % rank}
    elif len(given) > 3 and given[3] and given[3].content is not None:
        cut = {int(axis) % rank for axis in given[3].content}
    unknown = {axis for axis in range(rank) if outline.size(axis) is None}
    shape = tuple((source if a in unknown else outline).size(a) for a in range(rank))
    loose = ((outline.loose | unknown) & cut) | source.loose
    return replace(outline, shape=shape, loose=frozenset(loose))


def _with_everything_kept(node: ir.Node, given: Sequence[Outline | None]) -> list[Outline] | None:
    first, int64, rows = given[0] if given else None, ir.DataType.INT64, frozenset({0})
    if first is None or first.shape is None:
        return None
    if node.op_type == "NonZero":
        return [Outline(int64, (len(first.shape), first.elements), loose=frozenset({1}))]
    if node.op_type == "NonMaxSuppression" and given[1]:
        return [Outline(int64, (given[1].elements, 3), loose=rows)]
    if node.op_type == "Unique":
        axis = node.attributes.get_int("axis")
        count = first.elements if axis is None else first.size(axis)
        values = Outline(first.dtype, (count,), loose=rows)
        if axis is not None:
            values = Outline(first.dtype, first.shape, loose=frozenset({axis % len(first.shape)}))
        some, every = Outline(int64, (count,), loose=rows), Outline(int64, (count,))
        return [values, some, every, some][: len(node.outputs)]
    return None
