"""The traced program against ONNX Runtime. Lowering is slow, and tests/long does it for these."""

import numpy as np
import pytest
import torch

from modelkiln import Spec
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.targets.executorch.translation.program import Translation, load, tracing
from modelkiln.targets.executorch.translation.ranges import bounds_of, exceptions
from modelkiln.targets.executorch.translation.values import NoBound, Untranslatable
from tests import edge_graphs, making

# A traced loop means what emitting.py makes of it, so torch itself cannot run these.
WITH_LOOPS = {"recurrent", "boxes", "branches_and_loops"}
QUICK = {"activations", "integers", "sizes", "pools", "resizes", "reductions"}
COUNTED = """g (int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }"""


def translated(file, inputs):
    translation = Translation(load(file), ShapeRange(inputs))
    with tracing():
        return translation, translation.exported()


def inputs_of(*items):
    return Spec.model_validate({"inputs": items}).inputs


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.long)
        for name in edge_graphs.GRAPHS
        if name not in WITH_LOOPS
    ],
)
def test_the_program_gives_the_graphs_results_across_the_range(name, tmp_path):
    file, inputs = edge_graphs.saved(name, tmp_path)
    _, program = translated(file, inputs)
    kinds = program.graph_signature.input_specs
    constants = [program.constants[kind.target] for kind in kinds if kind.target]
    runner = OnnxRuntimeRunner(file)
    for feed in edge_graphs.feeds(ShapeRange(inputs)):
        results = program.graph_module(*constants, torch.from_numpy(feed["x"]))
        for got, (output, wanted) in zip(results, runner.run(feed).items(), strict=True):
            np.testing.assert_allclose(got.numpy(), wanted, 1e-4, 1e-5, err_msg=output, strict=True)


def test_a_free_dimension_keeps_its_bounds_even_from_one(tmp_path):
    file = making.onnx_file("g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }", tmp_path / "m")
    [bounds] = translated(file, inputs_of(making.FREE_X))[1].range_constraints.values()
    assert (bounds.lower, bounds.upper) == (1, 8)


def test_the_sizes_at_which_an_assumption_of_tracing_is_false_are_found(tmp_path):
    text = """g (float[n, 4] x) => (float[?, 8] y) {
        to = Constant<value_ints = [-1, 8]>()
        y = Reshape(x, to)
    }"""
    translation, _ = translated(making.onnx_file(text, tmp_path / "m"), inputs_of(making.FREE_X))
    guards, free = translation.assumptions()
    found = {size for guard in guards for at in exceptions(guard, free) for size in at.values()}
    assert found >= {1, 3, 5, 7}
    assert 8 not in found


def test_a_size_from_an_inputs_values_needs_a_bound(tmp_path):
    file, count = making.onnx_file(COUNTED, tmp_path / "m"), {"name": "n", "shape": [1]}
    with pytest.raises(NoBound) as refused:
        translated(file, inputs_of(count | {"dtype": "int64"}))
    assert refused.value.node.op_type == "ConstantOfShape"
    _, program = translated(file, inputs_of(count | {"dtype": "int64", "low": 2, "high": 7}))
    assert {(b.lower, b.upper) for b in program.range_constraints.values()} == {(2, 7)}


def test_a_size_that_is_computed_from_values_is_bounded_by_how(tmp_path):
    text = """g (float[4, 3] x, int32[1] n) => (int64[?] a, int32[?] b, int64[?] c) {
        zero = Constant<value_int = 0>() one = Constant<value_int = 1>()
        places = ArgMax<axis = 1>(x) place = ReduceMax<keepdims = 0>(places)
        a = Range(zero, place, one)
        low = Constant<value = int32 {0}>() step = Constant<value = int32 {1}>()
        high = Constant<value = int32[1] {5}>()
        few = Min(n, high) some = Max(few, low) count = ReduceSum<keepdims = 0>(some)
        b = Range(low, count, step)
        shares = Sigmoid(x) roots = Sqrt(shares) most = ReduceMax<keepdims = 0>(roots)
        whole = Cast<to = 7>(most) c = Range(zero, whole, one)
    }"""
    items = {"name": "x", "shape": [4, 3]}, {"name": "n", "shape": [1], "dtype": "int32"}
    inputs = inputs_of(*({"dtype": "float32"} | item for item in items))
    _, program = translated(making.onnx_file(text, tmp_path / "m"), inputs)
    results = program.graph.output_node().args[0]
    assert [bounds_of(node.meta["val"].shape[0])[1] for node in results] == [2, 5, 1]


def test_the_least_of_what_may_be_no_rows_has_no_bound(tmp_path):
    text = """g (uint8[4] x, bool[4] keep) => (float[?] y) {
        wide = Cast<to = 7>(x) rows = Compress(wide, keep) least = ReduceMin(rows)
        y = ConstantOfShape(least)
    }"""
    kinds = {"x": "uint8", "keep": "bool"}
    items = [{"name": name, "shape": [4], "dtype": dtype} for name, dtype in kinds.items()]
    with pytest.raises(NoBound):
        translated(making.onnx_file(text, tmp_path / "m"), inputs_of(*items))


def test_what_one_side_of_a_branch_needs_does_not_fix_a_size_outside_it(tmp_path):
    text = """g (float[8, 4] x, bool[8] keep, bool three) => (float[?, 4] rows, float y) {
        rows = Compress<axis = 0>(x, keep)
        y = If(three) <
            then_branch = a () => (float p) {
                w = Constant<value_floats = [1.0, 2.0, 3.0]>()
                product = MatMul(w, rows)
                p = ReduceSum<keepdims = 0>(product)
            },
            else_branch = b () => (float q) { q = ReduceSum<keepdims = 0>(rows) }
        >
    }"""
    shapes = {"x": [8, 4], "keep": [8], "three": []}
    items = [
        {"name": name, "shape": shape, "dtype": "float32" if name == "x" else "bool"}
        for name, shape in shapes.items()
    ]
    _, program = translated(making.onnx_file(text, tmp_path / "m"), inputs_of(*items))
    assert bounds_of(program.graph.output_node().args[0][0].meta["val"].shape[0]) == (0, 8)


def test_what_a_loop_that_may_not_run_needs_does_not_fix_a_size_outside_it(tmp_path):
    file = making.onnx_file(edge_graphs.NEEDS_THREE_ROWS, tmp_path / "m")
    _, program = translated(file, inputs_of(*edge_graphs.ROWS_AND_TURNS))
    assert bounds_of(program.graph.output_node().args[0][0].meta["val"].shape[0]) == (0, 8)


def test_a_rank_that_follows_a_free_size_is_refused(tmp_path):
    file = making.onnx_file("g (float[n, 4] x) => (y) { y = Squeeze(x) }", tmp_path / "m")
    with pytest.raises(Untranslatable, match="axes of its result"):
        translated(file, inputs_of(making.FREE_X))
