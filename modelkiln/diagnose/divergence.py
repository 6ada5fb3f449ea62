"""Finds the first node whose result is not the model's.

No map ties the model's tensors to the graph's, and exporters fuse and split steps. So both are run
with every tensor kept, and a value of the graph is right if the model made its like. The search
goes back from the wrong output as far as right values, and takes the first step on that way which
the graph has no right value for.

A step that only reads a size is never named. For a difference inside a Loop, the loop is named.
"""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.report import AppliedTolerance, Location, Reproducer
from modelkiln.diagnose import graph_values, model_steps, reproducer
from modelkiln.diagnose.case import Case
from modelkiln.diagnose.scripts import run
from modelkiln.graph import cuts, origins
from modelkiln.graph.feeds import Array, Feed
from modelkiln.precision import tolerances
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.verify import channels, torch_noise
from modelkiln.verify.compare import applied, atol_for, compare, largest_error
from modelkiln.verify.running import running_for

_MOST_NESTED_BRANCHES = 8
_OF_THE_RUNTIME = (
    "Step by step the graph is right, so it is ONNX Runtime's own graph optimizations that change "
    "this result. Please report that as a bug, with this report."
)
_CLOSE = AppliedTolerance(rtol=1e-5, atol=0, atol_of_max=1e-6)
_SIZES = ("Shape", "Size")


@dataclass(frozen=True)
class _Found:
    node: str
    op: str
    operator: str
    location: Location
    difference: str
    reproducer: Reproducer | None


def examine(case: Case, model: ir.Model, feed: Feed, wanted: Array, *, is_sample: bool) -> None:
    divergence = case.failure.divergence
    assert divergence is not None
    staged = case.empty_folder("zip")
    found = case.budget.run(partial(_search, case, model, feed, str(divergence.output), wanted))
    if isinstance(found, str):
        case.restate(case.failure.model_copy(update={"hints": [found]}), None)
    if not isinstance(found, _Found):
        return
    about = {"node": found.node, "op": found.op, "difference": found.difference}
    divergence = divergence.model_copy(update=about)
    changes = {"op": found.operator, "location": found.location, "divergence": divergence}
    case.restate(case.failure.model_copy(update=changes), None)
    if found.reproducer:
        is_real = is_sample or found.reproducer.real_inputs
        summary = found.reproducer.model_copy(update={"real_inputs": is_real})
        case.publish(staged, Path(run.__file__), found.difference, summary)


def _search(
    case: Case, model: ir.Model, feed: Feed, output: str, wanted: Array
) -> _Found | str | None:
    """Returns the first step that differs, or a hint if no single step does."""
    source = case.source()
    tolerance = applied(case.request.spec.tolerance, tolerances.own_precision(model))
    with torch_noise.in_onnx_order():  # or a tie, which is no fault, would be the first to differ
        steps = model_steps.steps(source, feed, case.folder)
    values = _values_on_the_path(case, model, feed)
    by_channel = _agrees(values[output], wanted, tolerance)
    agrees = partial(_agrees, tolerance=tolerance, by_channel=by_channel)
    if agrees(values[output], wanted):
        spec = case.request.spec  # an error may also have added up over calls in a row
        is_theirs = running_for(case.report.model).rewrites and spec.state != "explicit"
        return (
            _OF_THE_RUNTIME
            if is_theirs and compare(values[output], wanted, _CLOSE).agrees
            else None
        )
    by_kind = defaultdict(list)
    for step in steps:
        by_kind[step.result.dtype, step.result.shape].append(step.result)

    def is_right(value: ir.Value) -> bool:
        if (got := values.get(str(value.name))) is None:
            return False
        return any(agrees(got, other) for other in by_kind[got.dtype, got.shape])

    [last] = (value for value in model.graph.outputs if value.name == output)
    wrong, waiting = {last}, [last]
    while waiting:
        # A size is no tensor of the model's, and what it is the size of may be right.
        if (maker := waiting.pop().producer()) and maker.op_type not in _SIZES:
            new = {v for v in cuts.reads(maker) if v.producer() and v not in wrong}
            waiting += (fresh := [value for value in new if not is_right(value)])
            wrong.update(fresh)

    def origin(value: ir.Value) -> str:
        maker = value.producer()
        assert maker is not None
        is_upload = isinstance(source, OnnxSource)
        return str(value.name) if is_upload else maker.metadata_props.get(origins.STACK, "")

    # The last wrong value that each step leaves stands for its result.
    made = [v for node in model.graph for v in node.outputs if v in wrong and v.name in values]
    results = defaultdict(list)
    for value in made:
        users = [out for user, _ in value.uses() for out in user.outputs if out in wrong]
        if not users or any(origin(user) != origin(value) for user in users):
            results[origin(value)].append(value)

    def can_stand_for(value: ir.Value, result: Array) -> bool:
        """Another shape is the fault only if the output has another one too."""
        got, maker = values[str(value.name)], value.producer()
        may_differ = values[output].shape != wanted.shape and got.ndim == result.ndim
        is_alike = got.dtype == result.dtype and (may_differ or got.shape == result.shape)
        return is_alike and maker is not None and maker.op_type not in _SIZES

    for step in steps:
        alike = [v for v in results[step.origin] if can_stand_for(v, step.result)]
        if alike and not any(agrees(array, step.result) for array in values.values()):
            value, wanted = alike[0], step.result
            break
    else:
        value = last
        while (copy := value.producer()) and copy.op_type == "Identity" and copy.inputs[0] in made:
            value = next(cuts.reads(copy))
    node = value.producer()
    assert node is not None
    within = {v.producer() for v in made if origin(v) == origin(value)}
    keep = cuts.ancestors([value]) & cuts.names(filter(None, within))
    return _Found(
        str(node.name),
        node.op_type,
        origins.operator_of(node),
        origins.place_of(node),
        _difference(values[str(value.name)], wanted),
        _stage(case, model, keep, values, value, wanted, tolerance),
    )


def _values_on_the_path(case: Case, model: ir.Model, feed: Feed) -> dict[str, Array]:
    """Replaces each If with the branch that the feed takes, so that its values can be seen."""
    for _ in range(_MOST_NESTED_BRANCHES):
        values = graph_values.values(model, cuts.names(model.graph), feed, case.folder)
        conditions = {n: n.inputs[0] for n in model.graph if n.op_type == "If"}
        taken = {n: values.get(str(value and value.name)) for n, value in conditions.items()}
        if not (taken := {node: holds for node, holds in taken.items() if holds is not None}):
            return values
        for node, holds in taken.items():
            cuts.open_up(node, node.attributes[f"{'then' if holds else 'else'}_branch"].as_graph())
    return graph_values.values(model, cuts.names(model.graph), feed, case.folder)


def _agrees(
    got: Array, wanted: Array, tolerance: AppliedTolerance, by_channel: bool = False
) -> bool:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return False
    scales = channels.measure([wanted])[0] if by_channel and wanted.dtype.kind == "f" else None
    return compare(got, wanted, tolerance, scales).agrees


def _difference(got: Array, wanted: Array) -> str:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        ours, theirs = (f"{array.dtype}{list(array.shape)}" for array in (got, wanted))
        return f"It is {ours}, and the model's is {theirs}."
    if (np.isfinite(got) != np.isfinite(wanted)).any():
        return "It has NaN or infinities in other places than the model's."
    return f"It differs from the model's by up to {largest_error(got, wanted):.3g}."


def _stage(
    case: Case,
    model: ir.Model,
    keep: set[str],
    values: dict[str, Array],
    result: ir.Value,
    wanted: Array,
    tolerance: AppliedTolerance,
) -> Reproducer | None:
    """Saves the step as a reproducer, with the real weights that gave the expected result."""
    model.graph.outputs[:] = [result]
    own = {value.name for value in model.graph.inputs}
    inputs, staged = cuts.cut(model, keep, graph_values.seen_of(values)), case.folder / "zip"
    model.graph.outputs[:] = [result]
    reproducer.stage_graph(reproducer.anonymous(model), inputs, staged)
    runner = (running := running_for(case.report.model)).open(staged / "model.onnx")
    [got] = runner.run(
        {name: seen.arrays[1] for name, seen in inputs.items() if seen.arrays}
    ).values()
    if _agrees(got, wanted, tolerance):
        return None
    np.save(staged / "expected.npy", wanted)
    is_float = wanted.dtype.kind == "f"
    bounds = {
        "rtol": tolerance.rtol * is_float,
        "atol": atol_for(wanted, tolerance) if is_float else 0,
    }
    settings = {"rewrites": running.rewrites, "tolerance": bounds}
    (staged / "settings.json").write_text(json.dumps(settings))
    return reproducer.summary(
        model,
        real_weights=bool(reproducer.weights(model)),
        real_inputs=not own.issuperset(inputs),  # results of earlier layers can show their weights
        exhaustive=True,
    )
