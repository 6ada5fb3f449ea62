"""Reads a graph's own preprocessing, which says where the values of real inputs lie."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modelkiln.graph.feeds import Array
from modelkiln.graph.inference import constant

_MOST_STEPS = 6


def centres(graph: ir.Graph) -> dict[str, tuple[Array, Array]]:
    """For each input that constants shift: the mean and the spread that they make 0 and 1."""
    found = {}
    for value in graph.inputs:
        with np.errstate(all="ignore"):
            for scale, shift in _affine(value, np.ones(()), np.zeros(()), _MOST_STEPS):
                mean, spread = -shift / scale, np.abs(1 / scale)
                if np.isfinite(mean).all() and np.isfinite(spread).all() and mean.any():
                    found[str(value.name)] = mean, spread
    return found


def _affine(
    value: ir.Value, scale: Array, shift: Array, steps: int
) -> Iterator[tuple[Array, Array]]:
    """`value` is `scale * input + shift`. Gives the same for each later value, in order."""
    yield scale, shift
    for node, index in value.uses() if steps else ():
        numbers = [constant(other) for other in node.inputs if other is not value]
        if any(number is None for number in numbers):
            continue
        c = [np.asarray(number, np.float64) for number in numbers if number is not None]
        match node.op_type, index, len(c):
            case ("Cast" | "Identity", _, _):
                a, b = np.ones(()), np.zeros(())
            case ("Add" | "Sub", _, 1):
                sign = np.array(-1.0 if node.op_type == "Sub" else 1.0)
                a, b = (sign, c[0]) if index else (np.ones(()), sign * c[0])
            case ("Mul", _, 1) | ("Div", 0, 1):
                a, b = c[0] if node.op_type == "Mul" else 1 / c[0], np.zeros(())
            case ("BatchNormalization", 0, 4) if value.shape is not None:
                mean, variance = (x.reshape(-1, *[1] * (len(value.shape) - 2)) for x in c[2:])
                a = 1 / np.sqrt(variance + 1e-5)
                b = -mean * a
            case _:
                continue
        yield from _affine(node.outputs[0], scale * a, shift * a + b, steps - 1)
