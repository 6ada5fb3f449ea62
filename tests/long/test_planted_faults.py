"""The check is itself tested: of the faults that change a result, it must find 99%."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest

from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Check
from tests import checking, planted

pytestmark = pytest.mark.long

MOST_OF_A_KIND, MOST_BYTES = 2, 2**30
DIFFERS, AT_TIES = "differs", "differs only where the right graph has a tie"
LOW_SCALE, COLUMN_ERROR = 1e-4, 1.1


def outcomes(models, folder, bench=checking.bench):
    """For each fault: its model and itself, how it changes a result, and if it was found."""
    for spec in sorted(models.glob("*.spec.json")):
        name, fields = spec.name.removesuffix(".spec.json"), json.loads(spec.read_text())
        try:
            found = bench(models / f"{name}.pt", *fields.pop("inputs"), folder=folder, **fields)
            graph = found.graph()
        except Refusal:
            continue
        if isinstance(found.verdict(graph), Check):
            yield from ((name, *each) for each in _of_one_model(found, ir.to_proto(graph)))


def _of_one_model(found, model):
    right, rng = planted.Session(model), np.random.default_rng(0)
    calls, noisy = list(_calls(found, right)), planted.Session(planted.with_noise(model))

    @cache
    def is_tie(index):
        feed, results = calls[index]
        return any(planted.differ(noisy.run(feed), results) for _ in range(16))

    every, counts = list(planted.faults(model)), Counter()
    for fault in (every[index] for index in rng.permutation(len(every))):
        if counts[fault.kind] == MOST_OF_A_KIND:
            continue
        if "column" in fault.kind:
            outcome = _of_a_column(found, fault, calls)
        else:
            outcome = _of_a_graph(found, fault, calls, is_tie)
        if outcome:
            counts[fault.kind] += 1
            yield replace(fault, model=None), *outcome


def _calls(found, right):
    """Inputs that the model takes, and on which the right graph is shown to be right."""
    room = MOST_BYTES
    for feed in planted.draws(found.report.inputs):
        if (results := right.run(feed)) is None:
            continue
        if (room := room - sum(array.nbytes for array in (*feed.values(), *results))) < 0:
            return
        try:
            wanted = list(found.inspected.source.run(feed).values())
        except Exception:
            continue
        has_nan = any(array.dtype.kind == "f" and np.isnan(array).any() for array in wanted)
        if not (has_nan or planted.differ(results, wanted)):
            yield feed, results


def _of_a_graph(found, fault, calls, is_tie):
    try:
        wrong = planted.Session(fault.model)
    except Exception:
        return None  # not even a graph
    effect = None
    for index, (feed, results) in enumerate(calls):
        if planted.differ(wrong.run(feed), results):
            effect = AT_TIES if is_tie(index) else DIFFERS
        if effect == DIFFERS:
            break
    if not effect:
        return None, False
    if wrong.has_loops and any(wrong.run(feed) is None for feed, _ in calls[:20]):
        return None  # it may never end, which only a job's time limit would find
    return effect, not isinstance(found.verdict(ir.from_proto(fault.model)), Check)


def _of_a_column(found, fault, calls):
    """Both model and graph get a small last column, as a score beside boxes; the graph's is off."""
    index = int(fault.where.split()[1])
    shapes = {results[index].shape[-1:] for _, results in calls}
    if len(shapes) != 1 or shapes <= {(), (0,), (1,)}:
        return None
    differs = any(np.any(np.abs(results[index][..., -1]) > 0.1) for _, results in calls)

    def scaled(results, factor):
        key = list(results)[index]
        array = results[key].copy()
        array[..., -1] *= factor
        return results | {key: array}

    source = found.inspected.source
    run, source.run = source.run, lambda feed: scaled(run(feed), LOW_SCALE)
    try:
        small = found.again()
        verdicts = [
            small.verdict(ir.from_proto(fault.model), change=lambda r, _, f=f: scaled(r, f))
            for f in (LOW_SCALE, LOW_SCALE * COLUMN_ERROR)
        ]
    finally:
        source.run = run
    if not isinstance(verdicts[0], Check):
        print("A right graph with a small column was refused.", verdicts[0].cause)
        return None
    return DIFFERS if differs else None, not isinstance(verdicts[1], Check)


def summary(results):
    differing = [(name, f, is_found) for name, f, effect, is_found in results if effect == DIFFERS]
    at_ties = [is_found for *_, effect, is_found in results if effect == AT_TIES]
    print(f"{len(at_ties)} more differ only at ties, and {sum(at_ties)} of those were found")
    for kind in sorted({fault.kind for _, fault, _ in differing}):
        own = [is_found for _, fault, is_found in differing if fault.kind == kind]
        print(f"{kind}: {sum(own)} of {len(own)}")
    missed = [f"{name}: {f.kind} at {f.where}" for name, f, is_found in differing if not is_found]
    print(
        f"{len(results)} planted, {len(differing)} differ, {len(missed)} missed", *missed, sep="\n"
    )
    return len(differing), len(missed)


def test_it_finds_the_faults_that_a_far_longer_search_does(built, tmp_path):
    sets = map(built, ("cases", "everyday", "newcomers"))
    results = [outcome for models in sets for outcome in outcomes(models, tmp_path)]
    differing, missed = summary(results)
    assert len(results) >= 500
    assert differing >= 400
    assert missed <= 0.01 * differing
