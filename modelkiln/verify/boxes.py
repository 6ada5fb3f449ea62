"""Finds the outputs of a detector, whose rows a small change of the scores adds, drops or moves.

An output counts as boxes if a threshold, a top-k or non-maximum suppression picks its rows after
the last layer, and if those rows begin with two corners, or are a centre and a size beside a vector
of scores. The outputs that have a row for each box go with it. The first float vector among them is
the score, or else the fifth column is. An integer vector whose values repeat is the label, or else
a sixth column is. `tally.matched` pairs the boxes.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.graph.feeds import Array
from modelkiln.verify.references import Reference
from modelkiln.verify.tally import Detections

_SELECTING = {*graphs.SELECTIONS, "TopK", "Loop", "CumSum"}
"""The last two select in a graph that has been repaired."""
_GATHERS = ("Gather", "GatherElements", "GatherND", "Compress")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Shape", "Softmax")
_MOST_COLUMNS = 128
_PROPER = 0.95


def detections_of(
    model: ir.Model, outputs: Sequence[str], references: Sequence[Reference]
) -> list[Detections]:
    """Groups each output of selected boxes with the outputs that have a row for each box."""
    values = {str(value.name): value for value in model.graph.outputs}
    selections = {name: _selections_before(value) for name, value in values.items()}
    arrays = {
        name: [[*reference.results.values()][index] for reference in references]
        for index, name in enumerate(outputs)
        if selections.get(name)
    }
    samples = [reference.is_sample for reference in references]
    real = {
        n: [a for a, is_real in zip(row, samples, strict=True) if is_real] or row
        for n, row in arrays.items()
    }
    forms = {
        n: f for n, row in real.items() if (f := _form_of(row)) and _has_selected_rows(values[n])
    }
    rows: dict[str, list[str]] = {name: [] for name in forms}
    for name in (name for name in arrays if name not in forms):
        fitting = [boxes for boxes in forms if _has_its_rows(arrays[name], arrays[boxes])]
        if fitting:  # the images of a batch may have equally many boxes
            rows[min(fitting, key=lambda b: len(selections[b] ^ selections[name]))].append(name)
    found = []
    for boxes, others in rows.items():
        rank = arrays[boxes][0].ndim - 1
        vectors = [name for name in others if arrays[name][0].ndim == rank]
        scores = next((name for name in vectors if arrays[name][0].dtype.kind == "f"), None)
        labels = next((name for name in vectors if _holds_labels(real[name])), None)
        if scores or forms[boxes] == "corners":  # any four positive numbers look like a centre
            found.append(Detections(boxes, forms[boxes], scores, labels, others))
    return found


def _selections_before(value: ir.Value | None) -> set[ir.Node]:
    makers = (each.producer() for each in graphs.reaching([value]))
    return {node for node in makers if node and node.op_type in _SELECTING}


def _has_selected_rows(output: ir.Value) -> bool:
    """Whether its rows were picked by a selection, after the last layer. A top-5 picks columns."""
    waiting, seen = [output], set()
    while waiting:
        node = waiting.pop().producer()
        if node is None or node in seen or node.op_type in _LAYERS:
            continue
        seen.add(node)
        if node.op_type in _GATHERS and (data := node.inputs[0]):
            axis = node.attributes.get_int("axis", 0)
            is_last = axis == -1 or (data.shape is not None and axis == len(data.shape) - 1)
            if not is_last and (node.op_type == "Compress" or _selections_before(node.inputs[1])):
                return True
        inner = (value for body in graphs.subgraphs(node) for value in body.outputs)
        waiting += filter(None, (*node.inputs, *inner))
    return False


def _form_of(arrays: Sequence[Array]) -> str | None:
    """Tells whether the rows begin with two corners, or with a centre and a size."""
    first = arrays[0]
    if first.dtype.kind != "f" or first.ndim not in (2, 3):
        return None
    width = first.shape[-1]
    if any(array.shape[-1] != width for array in arrays) or not 4 <= width <= _MOST_COLUMNS:
        return None
    rows = np.concatenate([array.reshape(-1, width)[:, :4] for array in arrays])
    if not len(rows := rows[rows.any(1)]):
        return None
    if (rows[:, 2:] >= rows[:, :2]).all(1).mean() > _PROPER:
        return "corners"
    return "centre" if width == 4 and (rows >= 0).all(1).mean() > _PROPER else None


def _has_its_rows(arrays: Sequence[Array], boxes: Sequence[Array]) -> bool:
    return all(a.shape[: b.ndim - 1] == b.shape[:-1] for a, b in zip(arrays, boxes, strict=True))


def _holds_labels(arrays: Sequence[Array]) -> bool:
    """Integers that never repeat are positions, which a neighbouring box need not share."""
    is_whole = arrays[0].dtype.kind in "iu"
    return is_whole and any(len(np.unique(array)) < array.size for array in arrays)
