"""Tells whether the elements that a layer norm takes together may share a large offset.

Readings of 1013 ± 0.5 do, and a kernel's plain float32 sums lose their variance. The features that
a layer of weights makes do not: an offset of its input moves each of them by another amount.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modelkiln.graph.inference import Array, constant
from modelkiln.repairs.lifted import attribute, operand

_MOST_DEVIATIONS = 4
"""A mean within so many standard deviations costs a variance only four bits."""
_ELEMENTWISE = {"Add", "Sub", "Identity", "Cast", "Dropout", "Relu", "Gelu", "Tanh", "Expand"}
_ALONG_OTHER_AXES = {"Slice", "Split", "Pad", "MaxPool", "AveragePool", "GlobalAveragePool"}
_REARRANGING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "ReduceMean", "Gather"}

_Line = tuple[ir.Value, int]
"""A tensor and one of its axes, counted from the end."""


class _Unknown(Exception):
    """Nothing shows that the values are spread out."""


def may_share_an_offset(norm: ir.Node) -> bool:
    """Follows the norm's input back to layers and constants. True unless they rule it out."""
    x = norm.inputs[0]
    if x is None or x.shape is None or (attribute(norm, "axis", -1) + 1) % len(x.shape):
        return True
    waiting, seen = [(x, -1)], set[_Line]()
    try:
        while waiting:
            if (line := waiting.pop()) not in seen:
                seen.add(line)
                waiting += _sources(*line)
    except _Unknown:
        return True
    return False


def _sources(value: ir.Value, axis: int) -> Iterator[_Line]:
    """What must be spread along an axis for this value to be so."""
    if (array := constant(value)) is not None:
        _require(_is_spread(array, axis))
        return
    node = value.producer()
    if node is None or node.domain or value.shape is None or not node.inputs:
        raise _Unknown
    op, rank, given = node.op_type, len(value.shape), [v for v in node.inputs if v is not None]
    if op in ("Conv", "Gemm", "MatMul"):
        _require(axis == (1 - rank if op == "Conv" else -1) and _spreads(node))
    elif op == "LayerNormalization":
        _require(axis == -1)
        yield from ((bias, -1) for bias in given[2:])
    elif op == "Gather" and constant(given[0]) is not None:  # a table of embeddings
        _require(axis == -1 and attribute(node, "axis", 0) == 0)
        yield given[0], axis
    elif op in ("Mul", "Div") and constant(given[1]) is not None:
        yield given[0], axis
    elif op == "Mul" and constant(given[0]) is not None:
        yield given[1], axis
    elif op in ("Add", "Sub", "Concat"):
        yield from ((each, axis) for each in given)
    elif op in _ELEMENTWISE or op in _ALONG_OTHER_AXES:
        _require(op == "Split" or _size(given[0], axis) == _size(value, axis))
        yield given[0], axis
    elif op == "Transpose":
        yield given[0], attribute(node, "perm", range(rank)[::-1])[axis] - rank
    else:
        _require(op in _REARRANGING)
        yield given[0], _same_axis(given[0], _size(value, axis), axis)


def _same_axis(source: ir.Value, size: int, axis: int) -> int:
    """Where an axis was before others were merged, split or removed."""
    axes = range(-len(source.shape or ()), 0)
    found = [each for each in axes if source.shape and source.shape[each] == size]
    _require(len(found) == 1 or axis in found)
    return axis if axis in found else found[0]


def _size(value: ir.Value, axis: int) -> int:
    size = value.shape[axis] if value.shape and len(value.shape) >= -axis else None
    if not isinstance(size, int):
        raise _Unknown
    return size


def _spreads(layer: ir.Node) -> bool:
    """Whether a flat input, of any size, gives features that differ."""
    weight, bias = constant(layer.inputs[1]), operand(layer, 2)
    if weight is None or weight.ndim < 2 or (layer.op_type == "MatMul" and weight.ndim > 2):
        return False
    is_by_row = layer.op_type == "Conv" or attribute(layer, "transB")
    gains = weight.reshape(len(weight), -1).sum(1 if is_by_row else 0)
    shift = np.zeros(1) if bias is None else constant(bias)
    return shift is not None and _is_spread(gains, -1) and _is_spread(shift, -1)


def _is_spread(array: Array, axis: int) -> bool:
    if array.ndim < -axis or not array.size:
        return not array.any()
    array = array.astype(np.float32, copy=False)
    return bool((np.abs(array.mean(axis)) <= _MOST_DEVIATIONS * array.std(axis)).all())


def _require(condition: bool) -> None:
    if not condition:
        raise _Unknown
