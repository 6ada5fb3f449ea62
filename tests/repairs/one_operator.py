"""Holds the rules about operators against ONNX Runtime, on graphs of one node."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from modelkiln.repairs.registry import rules_in
from tests.repairing import assert_builds, assert_same, context_of, refusal

RULES = rules_in("modelkiln.repairs.operators")


class Fixed:
    """An input that is a weight."""

    def __init__(self, content, dtype=None):
        self.array = np.asarray(content, dtype)


def seeds(count):
    return pytest.mark.parametrize("seed", range(count))


def one_of(rng, *options):
    return options[rng.integers(len(options))]


def floats(rng, *shape, odd=()):
    """Halves, so that many are tied and their sums are exact, and a few `odd` values."""
    values = (rng.integers(-6, 7, shape) / 2).astype(np.float32)
    for value in odd if values.size else ():
        values.flat[rng.integers(values.size)] = value
    return values


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def graph_of(op, rows, outputs=1, opset=18, **attributes):
    """The model, its feeds and its ranges. An axis whose size differs by row is dynamic."""
    names = ["" if given is None else f"x{index}" for index, given in enumerate(rows[0])]
    inputs, weights, ranges, casts, feeds = [], [], {}, [], [{} for _ in rows]
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        if isinstance(column[0], Fixed):
            weights.append(onnx.numpy_helper.from_array(column[0].array, name))
        elif name:
            shape = []
            for sizes in zip(*(array.shape for array in column), strict=True):
                shape.append(f"n{'_'.join(map(str, sizes))}" if len({*sizes}) > 1 else sizes[0])
                ranges[shape[-1]] = (max(min(sizes), 1), sizes[0], max(sizes))
            kind = onnx.helper.np_dtype_to_tensor_dtype(dtype := column[0].dtype)
            if dtype.kind == "u" and dtype.itemsize > 1:  # no input may have these types
                casts.append(onnx.helper.make_node("Cast", [f"{name}_wide"], [name], to=kind))
                name, kind, dtype = f"{name}_wide", onnx.TensorProto.INT64, np.int64
            for feed, array in zip(feeds, column, strict=True):
                feed[name] = array.astype(dtype)
            inputs.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    results = [onnx.ValueInfoProto(name=f"y{index}") for index in range(outputs)]
    node = onnx.helper.make_node(op, names, [result.name for result in results], **attributes)
    graph = onnx.helper.make_graph([*casts, node], "g", inputs, results, weights)
    opsets = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return ir.from_proto(onnx.shape_inference.infer_shapes(model)), feeds, ranges


def holds(op, rows, *, builds, close=0.0, **options):
    """The repaired node agrees on each row of inputs. With `builds`, TensorRT is asked too."""
    model, feeds, ranges = graph_of(op, rows, **options)
    rules = [rule for rule in RULES if op in getattr(rule, "operators", [op])]
    context = assert_same(rules, model, *feeds, ranges=ranges, rtol=close, atol=close)
    if builds:
        assert refusal(context_of(model, ranges))
        assert_builds(context)
    return context
