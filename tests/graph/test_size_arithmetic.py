"""Tensors of sizes come out as ONNX Runtime has them, as numpy's numbers and as objects."""

import operator

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from modelkiln.graph.call import NodeCall
from modelkiln.graph.size_arithmetic import elementwise, evaluate
from tests.padding import graph

TABLE = np.arange(-2, 4).reshape(2, 3)
WEIGHTS = {"copied": [0, -1, 1], "wider": [2, 1, 1], "column": [[7], [8]]}
FUNCTIONS = {"Add": operator.add, "Mul": operator.mul, "Min": min, "Max": max, "Less": operator.lt}
UFUNCS = {"Add": np.add, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum, "Less": np.less}


@pytest.mark.parametrize(
    "step",
    [
        "Slice(x, near, near, v1, m1)",
        "Slice(x, m1, near, m1, m2)",
        "Slice(x, v1, far)",
        "Gather<axis=-1>(x, m1)",
        "Gather(x, i1)",
        "Reshape(x, copied)",
        "Flatten<axis=0>(x)",
        "Unsqueeze(x, m2)",
        "Expand(x, wider)",
        "Concat<axis=-1>(x, column)",
        "Clip(x, , i1)",
        "Clip(x, i2, i1)",
        "Max(x, i0, v1)",
        "Greater(x, i1)",
        "ReduceSum(x, m1)",
        "ReduceProd<keepdims=0>(x)",
        "ReduceMin<keepdims=0>(x, v0)",
        "ReduceMax<noop_with_empty_axes=1>(x)",
    ],
)
def test_a_node_is_evaluated_as_the_runtime_does(step):
    model = graph("int64[2,3] x", f"y = {step}", **WEIGHTS)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    [wanted], [node] = session.run(None, {"x": TABLE}), model.graph
    for kind, arithmetic in ((np.int64, UFUNCS), (object, elementwise(FUNCTIONS))):
        arrays = [TABLE, *(value and value.const_value.numpy() for value in node.inputs[1:])]
        operands = [None if array is None else array.astype(kind) for array in arrays]
        assert evaluate(NodeCall(node), operands, arithmetic).tolist() == wanted.tolist()


def test_an_index_out_of_range_is_not_followed():
    [node] = graph("int64[2,3] x", "y = Gather(x, i5)").graph
    assert evaluate(NodeCall(node), [TABLE, np.array(5)], UFUNCS) is None
