"""Takes the census of ONNX's own operator tests: one test for each operator, to a checked engine.

python -m tests.census.onnx_operators RESULTS.jsonl [--shard 0/2] [--docs FILE] [OPERATOR...]
"""

import tempfile
import textwrap
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from modelkiln import Spec
from modelkiln.contracts.inputs import DType
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.pipeline import loop
from tests.census import forks
from tests.census.to_engine import described

PATIENCE_S, IN_A_PROCESS = 120, 20
_LEFT_OUT = ("Random", "Bernoulli", "Multinomial", "Optional")
_PLAIN = set(get_args(DType)) - {"bfloat16"}


@cache
def cases():
    """For each operator, its first test by name in float32, or else its first plain one."""
    found = {}
    with np.errstate(all="ignore"):
        every = collect_testcases(None)
    for case in sorted(every, key=lambda case: case.name):
        [node, *more], arrays = (
            case.model.graph.node,
            [*case.data_sets[0][0], *case.data_sets[0][1]],
        )
        is_inference = not (
            node.domain or node.op_type.startswith(_LEFT_OUT) or "training" in case.name
        )
        is_plain = all(
            isinstance(a, np.ndarray | np.generic) and a.dtype.name in _PLAIN for a in arrays
        )
        is_plain &= all(value.type.HasField("tensor_type") for value in case.model.graph.input)
        is_plain = is_plain and not any(np.isnan(array).any() for array in case.data_sets[0][0])
        if is_inference and is_plain and not more and "expanded" not in case.name and node.input:
            is_odd = any(a.dtype.name in ("float16", "float64") or not a.size for a in arrays)
            found.setdefault(node.op_type, {}).setdefault(is_odd, case)
    return {op: own[min(own)] for op, own in sorted(found.items())}


def _is_a_setting(array):
    """Such as axes, sizes and scales, which exporters write as constants."""
    return array.ndim <= 1 and array.size <= 8 and np.isfinite(array).all()


def _results(file, feed):
    with suppress(Exception):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(file, options).run(None, feed)
    return ReferenceEvaluator(str(file)).run(None, feed)


def disagreement(report, out, feed, expected):
    """A check of its own: the test's expected results."""
    graph = onnx.load(out / "model.onnx").graph
    given = {item.name: feed[item.name].astype(item.dtype) for item in report.inputs}
    got = dict(
        zip((v.name for v in graph.output), _results(out / "model.onnx", given), strict=True)
    )
    for output, wanted in zip(report.outputs, expected, strict=True):
        result = got[output.name]
        if output.count:
            result = result.take(range(int(got[output.count.output])), output.count.axis)
        scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1e-3)
        bounds = (2e-3, 2e-4 * scale) if wanted.dtype.kind == "f" else (0, 0)
        if result.shape != wanted.shape or not np.allclose(result, wanted, *bounds, equal_nan=True):
            return f"{output.name} is {result.flat[:4]}, not {wanted.flat[:4]}"
    return None


def examine(op):
    case = cases()[op]
    arrays, expected = ([*map(np.asarray, side)] for side in case.data_sets[0])
    (first, data), *others = zip((v.name for v in case.model.graph.input), arrays, strict=True)
    constants = {name: array.tolist() for name, array in others if _is_a_setting(array)}
    feed = {first: data} | {name: array for name, array in others if name not in constants}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(case.model, file := Path(folder, "model.onnx"))
        np.savez(samples := Path(folder, "samples.npz"), **feed)
        inputs = [described(name, array) for name, array in feed.items()]
        spec = Spec(inputs=inputs, constants=constants, repairs="all")
        (out := Path(folder, "out")).mkdir()
        request = ConvertRequest(model=file, folder=out, spec=spec, samples=samples)
        report = loop.convert(request, lambda message: None)
        record = {"test": case.name, "repairs": sorted({each.code for each in report.repairs})}
        if failure := report.failure:
            why = " ".join([failure.cause, *failure.hints[:1]])
            return record | {"verdict": "refused", "code": failure.code, "why": why}
        if not report.checks:
            return record | {"verdict": "unchecked"}
        why = disagreement(report, out, feed, expected)
    return record | ({"verdict": "WRONG", "why": why} if why else {"verdict": "engine"})


def summary(records):
    tally = Counter(record["verdict"] for record in records)
    return (
        f"{tally['engine']} of {tally.total()} operators ({tally['engine'] / tally.total():.1%}) "
        f"become a checked engine, and {tally['WRONG']} are reported as a success while wrong."
    )


def page(records, tensorrt):
    method = (
        f"**{summary(records)}** They are the operators of ONNX {onnx.__version__} that have a "
        "test of their own on plain tensors, less those of training, the random ones, "
        "and those with no input or an optional one. "
        "Each counts by its first test, in the order of their names, that has no NaN input; one in "
        "float32 with no empty tensor is preferred. An input other than the first that is a vector "
        "of up to 8 numbers is fixed by `constants`, as exporters write axes, sizes and scales. "
        f'The file must pass verification and build on {tensorrt} with `"repairs": "all"`, and '
        "`model.onnx` must give the test's expected results. No engine was run. Other attributes, "
        "or dynamic axes, can still be refused."
    )
    groups = {}
    for record in sorted(records, key=lambda record: record["name"]):
        if record["verdict"] != "engine":
            result = f"Fails with `{record.get('code', record['verdict'])}`"
        else:
            result = f"An engine, {'after a' if record['repairs'] else 'with no'} repair"
        groups.setdefault(result, []).append(record["name"])
    rows = [f"| {result} | {', '.join(names)} |" for result, names in sorted(groups.items())]
    parts = [
        "<!-- Generated by `python -m tests.census.onnx_operators census.jsonl --docs FILE`. -->",
        "# ONNX's operators",
        textwrap.fill(method, 100),
        "\n".join(["| Result | Operators |", "| --- | --- |", *rows]),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    forks.main(__doc__, cases(), examine, PATIENCE_S, summary, page, IN_A_PROCESS)
