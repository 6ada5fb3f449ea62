"""Applies rules to small graphs, runs them before and after, and builds the result."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.report import Output
from modelkiln.contracts.spec import Input, Spec
from modelkiln.repairs.applying import applied
from modelkiln.repairs.context import Context
from modelkiln.targets.tensorrt import flavour
from modelkiln.targets.tensorrt.building import Network, Objection, ranges_of


def parse(text, opset=18, **weights):
    """A graph in ONNX's text format: `g (float[n,3] x) => (float[n,3] y) { y = Relu(x) }`."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return ir.from_proto(proto)


def context_of(model, ranges=None, **spec):
    """`ranges` gives each named dimension's least, usual and greatest size; the default is 1, 4, 9."""
    passes.NameFixPass()(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    inputs = []
    for value in model.graph.inputs:
        axes = [None if isinstance(size, int) else size.value for size in value.shape]
        sizes = [
            (ranges or {}).get(axis, (1, 4, 9)) if axis else (size,) * 3
            for axis, size in zip(axes, value.shape, strict=True)
        ]
        least, usual, most = ([size[end] for size in sizes] for end in range(3))
        shapes = {"shape": usual, "min_shape": least, "max_shape": most, "axes": axes}
        inputs.append(Input(name=value.name, dtype=value.dtype.numpy().name, **shapes))
    outputs = [Output(name=v.name, dtype=v.dtype.numpy().name) for v in model.graph.outputs]
    return Context(model, Spec(**spec), ShapeRange(inputs), outputs)


def repaired(rules, model, ranges=None, **spec):
    """The context after each rule in turn. Its `changes` and `declined` are those of them all."""
    context, changes, declined = context_of(model, ranges, **spec), [], []
    for rule in rules if isinstance(rules, list | tuple) else [rules]:
        context = applied(rule, context)
        changes += context.changes
        declined += context.declined
    context.changes, context.declined = changes, declined
    return context


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return session.run(None, {name: np.asarray(value) for name, value in feed.items()})


def assert_same(rules, model, *feeds, ranges=None, rtol=0, atol=0, **spec):
    """Asserts that the rules change the graph and not its results. Returns the context."""
    context = repaired(rules, model, ranges, **spec)
    assert context.changes, [decline.reason for decline in context.declined]
    for feed in feeds:
        for got, wanted in zip(run(context.model, feed), run(model, feed), strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol, atol, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)
    return context


def refusal(context):
    """TensorRT's first complaint, at the usual shape and at both ends, or None if it builds."""
    shapes = context.shapes
    with tempfile.TemporaryDirectory() as folder:
        ir.save(context.model, file := Path(folder) / "model.onnx")
        ends = [{d: getattr(d, end) for d in shapes.free} for end in ("least", "most")]
        try:
            network = Network(flavour.installed()[-1], file)
            for sizes in [{}, *ends] if shapes.free else [{}]:
                network.build(ranges_of(shapes, sizes, ()), tuned=False)
        except Objection as objection:
            return objection.complaints[0]
    return None


def assert_builds(context):
    assert (complaint := refusal(context)) is None, complaint.detail
