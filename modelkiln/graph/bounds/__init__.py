"""Bounds on the values of an ONNX graph, over every input of the domain.

    bounds = Bounds(model, shapes)
    if bounds.of(pooling.inputs[0]).neg_inf:
        ...

`Bounds` says what is assumed.
"""

from modelkiln.graph.bounds.analysis import Bounds, Known
from modelkiln.graph.bounds.interval import ANYTHING, FINITE, Interval, hull

__all__ = ["ANYTHING", "FINITE", "Bounds", "Interval", "Known", "hull"]
