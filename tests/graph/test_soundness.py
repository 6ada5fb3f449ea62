"""Whatever a graph computes lies within its bounds."""

import warnings
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.graph.bounds import Bounds, Interval, hull
from modelkiln.graph.bounds.size_bounds import SizeBounds
from modelkiln.graph.bounds.weights import of_array
from modelkiln.graph.inference import constant
from tests.random_graphs import RandomGraph


def seen_in(array):
    return of_array(array, array.dtype.kind in "iub")


def escapes(seed):
    graph = RandomGraph(seed)
    bounds, values = Bounds(graph.model, graph.shapes), graph.model.graph.outputs
    for results in graph.runs():
        for value, array in zip(values, results, strict=True):
            if hull(bounds.of(value), seen := seen_in(array)) != bounds.of(value):
                return [(seed, value.producer().op_type, seen, bounds.of(value))]
    return []


def is_by_slack(operator, seen, bound):
    """The one exception: arithmetic that overflows after a layer, a quotient or a loop."""
    unbounded = {"neg_inf": bound.low == -np.inf, "pos_inf": bound.high == np.inf}
    excused = replace(bound, **{side: True for side, is_so in unbounded.items() if is_so})
    return operator in ("Mul", "Pow", "PRelu", "If", "Loop") and hull(excused, seen) == excused


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.long)]
)
def test_random_graphs_stay_within_their_bounds(seeds):
    found = [each for seed in seeds for each in escapes(seed)]
    assert [each for each in found if not is_by_slack(*each[1:])] == []
    assert len(found) <= len(seeds) // 500


class OfOneRun(SizeBounds):
    """Knows the types and shapes of one run, and of the inputs only their `low`."""

    def __init__(self, graph, results):
        super().__init__()
        self.arrays = dict(zip(graph.model.graph.outputs, results, strict=True))
        self.lows = {item.name: item.low for item in graph.shapes.inputs}

    def dtype(self, value):
        array = self.arrays.get(value, constant(value))
        return value.dtype if array is None else ir.DataType.from_numpy(array.dtype)

    def shape(self, value):
        return self.arrays[value].shape if value in self.arrays else None

    def extremes(self, size):
        return size, size

    def given(self, value):
        if value.name in self.lows:
            return Interval(self.lows[value.name], np.inf)
        return None if constant(value) is None else seen_in(constant(value))


@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 1000), marks=pytest.mark.long)]
)
def test_the_rules_hold_for_inputs_that_are_bounded_on_one_side(seeds):
    for graph in map(RandomGraph, seeds):
        for results in graph.runs():
            if any(a.dtype == np.int64 and (a == -(2**63)).any() for a in results):
                continue  # a float that no int64 holds was cast to one, which ONNX leaves open
            bounds = OfOneRun(graph, results)
            for value, array in bounds.arrays.items():
                found = bounds.of(value)
                assert hull(found, seen_in(array)) == found, value.producer()


@pytest.mark.long
def test_the_results_of_onnxs_own_operator_tests_are_within_bounds():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    escaped, judged = [], 0
    for case in cases:
        inputs, outputs = case.data_sets[0]
        if not all(
            isinstance(a, np.ndarray) and a.dtype.kind in "fiub" for a in (*inputs, *outputs)
        ):
            continue
        for as_constants in (False, True):
            model = ir.serde.deserialize_model(case.model)
            given = dict(zip(model.graph.inputs, inputs, strict=False))
            for value, array in given.items() if as_constants else ():
                value.const_value = ir.tensor(array)
            overrides = {} if as_constants else {v.name: seen_in(a) for v, a in given.items()}
            bounds = Bounds(model, ShapeRange([]), overrides)
            for value, array in zip(model.graph.outputs, outputs, strict=True):
                judged += 1
                if hull(bounds.of(value), seen_in(array)) != bounds.of(value):
                    escaped.append((case.name, seen_in(array), bounds.of(value)))
    assert judged > 2000
    assert not escaped, "\n".join(map(str, escaped))
