"""Whatever a graph computes lies within its bounds."""

import warnings
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.graph.bounds import Bounds, hull
from modelkiln.graph.bounds.weights import of_array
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
