"""Applies rules to small graphs, runs them before and after, and builds the result."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes

from modelkiln.contracts.complaint import GraphRejected
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.report import Output
from modelkiln.contracts.spec import Spec
from modelkiln.repairs.application import applied
from modelkiln.repairs.context import Context
from modelkiln.targets import repair_trials
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.input_ranges import ranges_of
from modelkiln.targets.tensorrt import flavour
from modelkiln.targets.tensorrt.network import Network
from modelkiln.targets.tensorrt.target import TensorRtTarget


def parse(text, opset=18, **weights):
    """A graph in ONNX's text format: `g (float[n,3] x) => (float[n,3] y) { y = Relu(x) }`."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return ir.from_proto(proto)


def context_of(model, ranges=None, **spec):
    """`ranges` has each named dimension's least, usual and greatest size: by default 1, 4, 9.

    A fourth number is what its sizes are multiples of. An input's name gives its low and high.
    """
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
        shapes["multiple_of"] = [size[3] if len(size) > 3 else 1 for size in sizes]
        shapes |= dict(zip(("low", "high"), (ranges or {}).get(value.name, ()), strict=False))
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
    assert_agree(context.model, model, feeds, rtol, atol)
    return context


def assert_agree(after, before, feeds, rtol=0, atol=0):
    for feed in feeds:
        for got, wanted in zip(run(after, feed), run(before, feed), strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol, atol, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)


def refusal(context):
    """TensorRT's first complaint, at the usual shape and at both ends, or None if it builds."""
    shapes = context.shapes
    with tempfile.TemporaryDirectory() as folder:
        ir.save(context.model, file := Path(folder) / "model.onnx")
        ends = [{d: getattr(d, end) for d in shapes.dynamic} for end in ("least", "most")]
        try:
            network = Network(flavour.installed()[-1], file)
            for sizes in [{}, *ends] if shapes.dynamic else [{}]:
                network.build(ranges_of(shapes, sizes, ()), tuned=False)
        except GraphRejected as rejected:
            return rejected.complaints[0]
    return None


def assert_builds(context):
    assert (complaint := refusal(context)) is None, complaint.detail


def through_the_loop(model, *feeds, ranges=None, folder, **spec):
    """Asserts that TensorRT builds the graph after repairs, with the same results.

    Returns the codes of the rules that were needed, and the last context.
    """
    start = context_of(model.clone(), ranges, **spec)
    order = BuildOrder(folder, start.shapes, [], (), True, folder, lambda *_: None)
    rules = repair_trials.rules_for(start.spec.model_copy(update={"target": "tensorrt"}))
    repairer, built = repair_trials.until_built(start, rules, TensorRtTarget(), order)
    assert built, (refusal(repairer.current), repairer.declined)
    assert_agree(repairer.current.model, model, feeds, 1e-5, 1e-6)
    return [step.rule.code for step in repairer.steps], repairer.current
