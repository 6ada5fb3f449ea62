"""The bounds are tight enough to be of use, and tell an infinity from a loose bound."""

import math
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.graph.bounds import Bounds, Interval
from tests.edge_graphs import floats, ints

ROWS = {"shape": [4, 3], "min_shape": [2, 3], "max_shape": [500, 3]}
SHAPES = ShapeRange([
    Input(name="x", low=-2, high=8, **ROWS),
    Input(name="n", dtype="int64", low=0, high=2**20, **ROWS),
])  # fmt: skip
NUMBERS = floats(zero=0.0, one=1.0, small=1e-6, large=50.0, lowest=-3.4e38) + ints(
    first=0, last=[1]
)
NUMBERS += "never = Log(zero) hidden = Greater(x, one)\n"


def bounded(body, **overrides):
    """The interval of each value of a graph whose types are not declared, by name."""
    text = f"""<ir_version: 10, opset_import: ["" : 21]>
        g (float[r, 3] x, int64[r, 3] n) => (y) {{ {NUMBERS} {body} }}"""
    model = ir.serde.deserialize_model(onnx.parser.parse_model(text))
    bounds = Bounds(model, SHAPES, overrides)
    return {v.name: bounds.of(v) for node in model.graph.all_nodes() for v in node.outputs}


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ("y = Where(hidden, never, x)", "-"),
        ("a = Where(hidden, never, x) y = Exp(a)", ""),
        ("a = Where(hidden, never, x) b = IsInf(a) y = Where(b, zero, a)", ""),
        ("a = Where(hidden, never, x) y = Mul(a, zero)", "n"),
        ("a = Abs(x) y = Log(a)", "-"),
        ("y = Log(x)", "-n"),
        ("y = Div(one, x)", "-+"),
        ("a = Mul(x, x) b = Add(a, small) y = Div(x, b)", ""),
        ("a = Where(hidden, x, one) y = Log(a)", ""),
        ("y = Exp(x)", ""),
        ("a = Mul(x, large) y = Exp(a)", "+"),
        ("a = Mul(x, large) b = ReduceMax(a, last) c = Sub(a, b) y = Exp(c)", ""),
        ("a = Sigmoid(x) y = Log(a)", ""),
        ("a = Mul(x, large) b = Sigmoid(a) y = Log(b)", "-"),
        ("a = Where(hidden, lowest, zero) y = Add(a, x)", ""),
        ("a = Where(hidden, lowest, zero) y = Add(a, a)", "-"),
        ("a = Mul(x, large) b = Mul(a, a) y = Cast<to = 10>(b)", "+"),
        ("y = example.Unknown(x)", "-+n"),
    ],
)
def test_an_infinity_or_nan_is_flagged_only_where_it_has_a_source(body, kinds):
    y = bounded(body)["y"]
    assert "-" * y.neg_inf + "+" * y.pos_inf + "n" * y.nan == kinds


def test_integers_are_exact_past_what_a_float64_holds():
    found = bounded(ints(stride=2**42 + 1) + "a = Mul(n, stride) y = Add(a, n) z = Mul(a, n)")
    assert found["y"] == Interval(0, 2**62 + 2**21)
    assert isinstance(found["y"].high, int)
    assert found["z"] == Interval(-(2**63), 2**63 - 1), "it may wrap"


def test_the_dimensions_bound_sizes_positions_and_sums():
    found = bounded("""
        both = Concat<axis = 0>(x, x) sizes = Shape(both) rows = Gather(sizes, first)
        step = Constant<value_int = 1>() y = Range(first, rows, step)
        sums = CumSum(n, first) across = ReduceSum(n, last)
    """)
    assert found["rows"] == Interval(4, 1000)
    assert found["y"] == Interval(0, 999)
    assert found["sums"] == Interval(0, 500 * 2**20)
    assert found["across"] == Interval(0, 3 * 2**20)


def test_the_rows_left_after_a_selection_are_not_taken_for_none():
    found = bounded(ints(axis=[0], end=[1000]) + """
        kept = NonZero(hidden) sizes = Shape<start = 1>(kept)
        rest = Slice(x, sizes, end, axis) y = Size(rest)
    """)  # fmt: skip
    assert found["sizes"] == Interval(0, 1500)
    assert 1500 in found["y"]


def test_a_sum_of_zeros_and_ones_is_bounded_by_its_length_exactly():
    assert bounded("ones = Cast<to = 1>(hidden) y = ReduceSum(ones)")["y"] == Interval(0, 1500)


def test_an_axis_that_is_computed_from_constants_is_known():
    found = bounded("axis = Reshape(last, last) y = ReduceSum(n, axis)")
    assert found["y"] == Interval(0, 3 * 2**20)


def test_an_override_replaces_an_inputs_domain():
    assert bounded("y = Log(x)", x=Interval(1, 2))["y"].is_within(0, 0.7)


def test_a_branch_that_cannot_be_taken_adds_nothing():
    found = bounded("""
        top = ReduceMax<keepdims = 0>(x) is_low = Less(top, large)
        y = If(is_low) <then_branch = a () => (b) { b = Neg(x) },
                        else_branch = c () => (d) { d = Log(x) }>
    """)
    assert found["y"] == Interval(-8, 2)


def test_a_loops_counters_are_bounded_by_its_iterations():
    found = bounded("""
        rows = Shape<end = 1>(x) two = Constant<value_int = 2>()
        y, z = Loop(rows, , first, x) <body = b (i, go, count, h) => (on, more, next) {
            on = Identity(go) more = Add(count, two) at = Identity(i)
            mixed = Add(h, x) next = Sigmoid(mixed)
        }>
    """)
    assert (found["at"], found["y"]) == (Interval(0, 499), Interval(0, 1000))
    assert found["next"].is_within(0.01, 1)


def stack(layers, width):
    tape, rng = ir.tape.Tape(), np.random.default_rng(0)
    weight = ir.tensor(rng.standard_normal((width, width, 3, 3), np.float32), name="w")
    values = [ir.val("x", ir.DataType.FLOAT, [1, width, 8, 8])]
    weight = tape.initializer(weight)
    for _ in range(layers):
        layer = tape.op("Conv", [values[-1], weight], {"pads": [1] * 4})
        values += [layer, tape.op("Relu", [layer])]
    graph = ir.Graph(values[:1], values[-1:], nodes=tape.nodes, initializers=[weight])
    shapes = ShapeRange([Input(name="x", shape=[1, width, 8, 8], low=0, high=255)])
    return Bounds(ir.Model(graph, ir_version=10), shapes), values, weight.const_value.numpy()


def test_a_first_layer_is_bounded_by_its_worst_channel():
    bounds, values, weight = stack(1, 8)
    worst = 255 * np.maximum(weight, 0).sum((1, 2, 3)).max()
    assert worst <= bounds.of(values[1]).high < 1.001 * worst


def test_a_deep_stack_is_unbounded_but_finite():
    bounds, values, _ = stack(2000, 8)
    assert bounds.of(values[-1]) == Interval(0, math.inf)


def test_weights_are_not_copied():
    bounds, values, weight = stack(2, 1024)
    tracemalloc.start()
    bounds.of(values[-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 10
