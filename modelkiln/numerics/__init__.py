"""Rewrites the nodes whose ONNX kernels differ from torch's, where such values can reach them.

It serves every route from a torch model. An ONNX upload is its own reference, and is left alone.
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
