"""Rewrites the nodes whose ONNX kernels differ from torch's, where such values can reach them.

Some ONNX operators agree with torch on noise, and differ on masks, constant regions or large
numbers. A node is corrected only if the bounds of its operands, over the whole domain, allow such a
value, so an ordinary image classifier gains no node.

Corrections are not repairs: they belong to the export, whatever the target and `repairs` are. They
serve every route from a torch model. An ONNX upload is its own reference, and is left alone. A
correction is written in the graph's own opset. If that cannot express it, the node stays as it was
exported, the log says so, and verification decides.

A new correction is a function under `@corrects` that says when it is needed, and a case in
tests/hard_values.py. tests/long/test_structured_values.py looks for missing ones, by comparing each
operator with torch on zeros, ties, offsets, infinities, NaN and large integers.
"""

from modelkiln.numerics import (  # noqa: F401  (importing registers their corrections)
    boxes,
    extremes,
    formulas,
    integers,
    last_items,
    sampling,
    sums,
    tails,
    zeros,
)
from modelkiln.numerics.corrector import match_torch

__all__ = ["match_torch"]
