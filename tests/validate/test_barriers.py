import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.graph import graphs
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.repair_trials import outputs_of
from modelkiln.targets.tensorrt.target import TensorRtTarget
from modelkiln.validate import parts
from modelkiln.validate.barriers import Barriers
from modelkiln.verify import onnx_reference
from tests import classic

CHAIN = """g (float[N,64] x) => (float[N,64] y)
    {{ h = Cast<to={}>(x) a = Sin(h) b = Mul(a, h) [at] c = Tanh(b) y = Cast<to=1>(c) }}"""
QUANTIZED = """g (float[N,64] x) => (float[N,64] y) <float s = {0.1}, int8 z = {0}>
    { a = Sin(x) b = Mul(a, x) q = QuantizeLinear(b, s, z) d = DequantizeLinear(q, s, z)
      [at] y = Tanh(d) }"""
X = Input(name="x", shape=[2, 64], min_shape=[1, 64], max_shape=[8, 64])


def parsed(text, opset=18):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    return parts.typed(ir.serde.deserialize_model(proto))


def parted(model):
    Barriers(model := model.clone()).put_before({"at"})
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model


@pytest.mark.parametrize(("dtype", "opset"), [(1, 11), (10, 11), (10, 13), (10, 18), (16, 22)])
def test_a_barrier_changes_no_value(tmp_path, dtype, opset):
    text = f"""g (float[N] x) => (float[N] y)
        {{ h = Cast<to={dtype}>(x) [at] n = Neg(h) y = Cast<to=1>(n) }}"""
    model = parsed(text, opset)
    assert "CumSum" in {node.op_type for node in parted(model).graph}
    for x in ([np.inf, 1.5, np.nan, -np.inf, 6e-8, 65504], []):
        feed = {"x": np.array(x, np.float32)}
        wanted = onnx_reference.runner_of(model, tmp_path).run(feed)["y"]
        got = onnx_reference.runner_of(parted(model), tmp_path).run(feed)["y"]
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_barrier_keeps_an_infinity_in_the_parsers_that_start_a_sum_at_0_times_x():
    model = parsed("g (float[N] x) => (float[N] y) { [at] y = Neg(x) }")
    [got] = classic.run(parted(model), {"x": np.array([-np.inf, 2], np.float32)})
    assert got.tolist() == [np.inf, -2]


@pytest.mark.parametrize(
    ("text", "opset"),
    [(CHAIN.format(1), 18), (CHAIN.format(10), 13), (CHAIN.format(16), 22), (QUANTIZED, 18)],
    ids=["fp32", "fp16 at opset 13", "bf16", "int8"],
)
def test_tensorrt_builds_a_barrier_and_fuses_nothing_across_it(tensorrt, tmp_path, text, opset):
    def is_fused(model):
        """TensorRT names a kernel after the operators in it."""
        file, outputs = graphs.save(model, tmp_path / "model.onnx")[0], outputs_of(model)
        order = BuildOrder(file, ShapeRange([X]), outputs, [], False, tmp_path, lambda *_: None)
        engine = TensorRtTarget().build(order).file.read_bytes()
        return bool(re.search(rb"__myl_[A-Za-z]*Sin[A-Za-z]*Tanh", engine))

    model = parsed(text, opset)
    assert (is_fused(model), is_fused(parted(model))) == (True, False)


def test_a_quantized_layer_is_not_parted_from_its_scales():
    order = [node.op_type for node in parted(parsed(QUANTIZED)).graph]
    assert order[-4:] == ["Gather", "QuantizeLinear", "DequantizeLinear", "Tanh"]


def test_weights_and_sizes_get_no_barrier():
    text = """g (float[N] x) => (float[1] y) <float w = {2}>
        { s = Shape(x) f = Cast<to=1>(s) [at] y = Mul(f, w) }"""
    assert len(parted(parsed(text)).graph) == 3


def test_a_node_in_a_loop_can_have_one(tmp_path):
    text = """g (float[2] x) => (float[2] y) <int64 n = {3}, bool t = {1}> { y = Loop(n, t, x)
        <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] w)
            { on = Identity(go) s = Sin(v) [at] w = Add(s, x) }> }"""
    model, feed = parsed(text), {"x": np.array([1, 2], np.float32)}
    assert [node.op_type for node in parted(model).graph.all_nodes()].count("CumSum") == 2
    got, wanted = (onnx_reference.runner_of(m, tmp_path).run(feed) for m in (parted(model), model))
    np.testing.assert_array_equal(got["y"], wanted["y"])
