"""A node's attributes and axes are read as ONNX defines them."""

import pytest

from modelkiln.graph.call import NodeCall
from tests.padding import graph


def call_of(step):
    return NodeCall(graph("float[2,3,4] x, int64[1] n", f"y = {step}").graph[0])


def test_an_attribute_that_is_left_out_has_the_operators_default():
    assert call_of("TopK(x, n)").attribute("axis") == -1
    assert call_of("TopK<axis=0>(x, n)").attribute("axis") == 0
    assert call_of("Resize(x)").attribute("mode") == "nearest"
    assert call_of("Unique(x)").attribute("axis") is None
    assert call_of("example.Unknown(x)").attribute("axis", 2) == 2


@pytest.mark.parametrize(
    ("step", "axes"),
    [
        ("ReduceSum(x)", [0, 1, 2]),
        ("ReduceSum(x, m1)", [2]),
        ("ReduceSum(x, n)", None),
        ("ReduceSum<noop_with_empty_axes=1>(x)", []),
        ("ReduceMean<axes=[-1, 0]>(x)", [0, 2]),
        ("GlobalMaxPool(x)", [2]),
        ("CumSum(x, i1)", [1]),
    ],
)
def test_the_reduced_axes(step, axes):
    assert call_of(step).reduced_axes(3) == axes
