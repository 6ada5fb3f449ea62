"""Holds the padding rules against ONNX Runtime on the unrepaired graph."""

import tempfile
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.repairs.padding.data_dependence import makes_a_count
from modelkiln.repairs.padding.rules import HiddenCounts, PaddedOutputs
from modelkiln.repairs.registry import rules_in
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.verify.padded_outputs import Padding
from tests.repairing import parse, repaired

RULES = rules_in("modelkiln.repairs.padding")
ROWS = {"n": (0, 5, 7)}
WEIGHTS = {
    **{f"i{n}": np.int64(n) for n in range(6)},
    **{f"v{n}": np.array([n]) for n in range(6)},
    **{f"m{n}": np.array([-n]) for n in (1, 2, 3)},
    "far": np.array([2**63 - 1]),
    "near": np.array([-(2**63)]),
    "zero": np.float32(0),
    "one": np.float32(1),
    "yes": np.True_,
}


def graph(inputs, body, opset=18, **weights):
    """`body` makes y, and perhaps y1 and y2. Whole numbers and a few others have names."""
    outputs = [name for name in ("y", "y1", "y2", "y3") if name in _words(body)]
    given = {name: array for name, array in (WEIGHTS | weights).items() if name in _words(body)}
    return parse(f"g ({inputs}) => ({', '.join(outputs)}) {{ {body} }}", opset, **given)


def _words(text):
    return "".join(c if c.isalnum() else " " for c in text).split()


def pad(model, ranges=ROWS, **spec):
    rule = HiddenCounts() if spec.get("repairs") == "safe" else PaddedOutputs()
    context = repaired(rule, model, ranges, **{"repairs": "all"} | spec)
    assert context.changes, [decline.reason for decline in context.declined]
    assert not [n for n in context.model.graph.all_nodes() if makes_a_count(n, context)]
    return context


@lru_cache(maxsize=2)
def _runner(model):
    with tempfile.TemporaryDirectory() as folder:
        ir.save(model, file := Path(folder) / "model.onnx")
        return OnnxRuntimeRunner(file, rewrites=False)


def outputs_of(context, feed):
    return _run(context.model, feed)


def _run(model, feed):
    return _runner(model).run({name: np.asarray(value) for name, value in feed.items()})


def assert_same_when_trimmed(model: ir.Model, feeds, ranges=ROWS, **spec):
    context = pad(model, ranges, **spec)
    padding = Padding({o.name: o.count for o in context.outputs if o.count}, context.overflow)
    for feed in feeds:
        got = padding.trimmed(outputs_of(context, feed))
        for output, wanted in zip(context.outputs, _run(model, feed).values(), strict=True):
            np.testing.assert_allclose(got[output.name], wanted, 1e-5, 1e-5, strict=True)
    return context


def selections(least=0, awkward=False):
    """Rows `x`, places `k` in 0..2, and a `mask` that keeps `least`, one more, some and all.

    What is dropped holds values that must not leak. With `awkward`, kept rows are infinite too.
    """
    rng = np.random.default_rng(0)
    for n, kept in ((5, least), (7, 7), (6, least + 1), (7, 4), (5, 3), (least, least), (4, 4)):
        mask = rng.permutation(n) < kept
        x = rng.integers(-3, 4, (n, 4)).astype(np.float32) / 2
        if awkward:
            x[rng.random(x.shape) < 0.4] = -np.inf
            x[rng.random(x.shape) < 0.2] = np.inf
        x[~mask] = rng.choice([np.nan, np.inf, -np.inf, 1e30], x[~mask].shape)
        k = np.where(mask, rng.integers(-3, 3, n), rng.choice([0, 2**40, -(2**40)], n))
        yield {"x": x, "k": k, "mask": mask}


def after_a_mask(body, opset=18, **weights):
    """`a` and `j` are the kept rows of `x` and of `k`. Their count is `c`, or `s` as a vector."""
    start = (
        "nz = NonZero(mask) at = Gather(nz, i0) a = Gather(x, at) j = Gather(k, at) "
        "s = Shape(at) c = Squeeze(s) "
    )
    return graph("float[n,4] x, int64[n] k, bool[n] mask", start + body, opset, **weights)
