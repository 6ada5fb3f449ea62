"""Runs what a graph was lowered to on values that noise lacks, against what the graph means."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F

from modelkiln.graph.graphs import subgraphs
from modelkiln.repairs.application import applied
from modelkiln.targets import TARGETS, repair_trials
from modelkiln.targets.base import BuildOrder, TargetRefusal
from modelkiln.targets.dlc.simulator import excerpt
from modelkiln.verify.padded_outputs import Padding
from tests import repairing

LOWEST = float(np.finfo(np.float32).min)
ODD = {
    "finite": [],
    "infinite": [-np.inf, np.inf],
    "masked": [-np.inf, LOWEST, -1e9],
    "nan": [np.nan, np.inf, -np.inf],
}
"""What the graph puts among the values of `x`, since an input is itself always finite."""

FLOATS = {
    "noise": lambda rng, shape: rng.normal(size=shape),
    "zeros": lambda rng, shape: np.zeros(shape),
    "sparse": lambda rng, shape: np.where(rng.random(shape) < 0.3, rng.normal(size=shape), 0),
    "constant": lambda rng, shape: np.full(shape, rng.choice([220 / 24000, 0.7, -3.3, 255])),
    "regions": lambda rng, shape: np.sort(rng.integers(0, 3, shape), None).reshape(shape) * 0.6,
    "ties": lambda rng, shape: rng.integers(-1, 2, shape),
    "halves": lambda rng, shape: rng.integers(-9, 10, shape) / 2,
    "pixels": lambda rng, shape: rng.integers(0, 256, shape),
    "offset 1000": lambda rng, shape: 1000 + rng.normal(size=shape),
    "offset -19": lambda rng, shape: rng.normal(size=shape) - 19,
    "tiny": lambda rng, shape: rng.normal(size=shape) * 1e-6,
}
WEIGHTS = {
    **{f"i{n}": np.int64(n) for n in range(8)},
    **{f"v{n}": np.array([n]) for n in range(8)},
    "m1": np.array([-1]),
    **{name: np.float32(n) for name, n in (("zero", 0), ("half", 0.5), ("one", 1), ("six", 6))},
}


@dataclass(frozen=True)
class Case:
    """`body` makes y, y1 and so on. `ranges` has the low and the high of inputs."""

    inputs: str
    body: str
    weights: dict = field(default_factory=dict)
    ranges: dict = field(default_factory=dict)
    odd: tuple = tuple(ODD)
    """The kinds of `x` for which torch's result is more than an accident of its kernel."""
    relative: bool = False
    """Whether a small result must be right for its own size, and not only beside the largest."""
    spares_nan: bool = False
    """Whether a NaN that comes of an infinity times a weight of zero may be anything."""

    @property
    def kinds(self):
        return self.odd if re.search(r"float\[[^\]]*\] x\b", self.inputs) else ("finite",)

    def model(self, odd):
        inputs, body, words = self.inputs, self.body, set(re.findall(r"\w+", self.body))
        weights = {name: a for name, a in (WEIGHTS | self.weights).items() if name in words}
        if ODD[odd]:
            inputs = re.sub(r"float(\[[^\]]*\]) x\b", r"float\1 plain, int32\1 kind", inputs)
            body = f"put = Gather(odd, kind) x = Add(plain, put) {body}"
            weights["odd"] = np.float32([0, *ODD[odd]])
        outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d*\b", body)))
        return repairing.parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", 20, **weights)

    def context(self, odd):
        ranges = {"plain": self.ranges.get("x", ()), "kind": (0, len(ODD[odd]))} | self.ranges
        return repairing.context_of(self.model(odd), ranges, repairs="all")


def feeds(context, rounds=1):
    """One for each family of values in each round, within the inputs' bounds."""
    rng = np.random.default_rng(0)
    for turn, (label, family) in enumerate([*FLOATS.items()] * rounds):
        feed = {}
        for item in context.shapes.inputs:
            if item.name == "kind":
                values = _odd_places(rng, item, turn)
            elif item.dtype == "bool":
                values = rng.random(item.shape) < (0, 1, 0.5)[turn % 3]
            elif item.dtype == "float32":
                values = family(rng, item.shape)
                values = values if item.high is None else _folded(values, item.low, item.high)
            else:
                values = _integers(rng, item, turn)
            feed[item.name] = np.asarray(values, item.dtype)
        yield label, feed


def _folded(values, low, high):
    return np.where((values < low) | (values > high), low + (values - low) % (high - low), values)


def _odd_places(rng, item, turn):
    """A few, a region of one kind, most, or all."""
    kinds = rng.integers(1, item.high + 1, item.shape if turn % 2 == 0 else ())
    if turn % 4 == 1:
        return kinds * np.sort(rng.random(item.shape) < 0.5, None).reshape(item.shape)
    return kinds * (rng.random(item.shape) < (0.05, 0, 0.3, 1 if turn == 7 else 0.8)[turn % 4])


def _integers(rng, item, turn):
    """Any, a few that repeat, or the ends and the neighbours of the powers that floats lose."""
    low, high = item.integer_bounds
    if turn % 3 == 0:
        return rng.integers(low, high, item.shape, endpoint=True)
    near = [sign * (2**bits + n) for bits in (24, 31, 53) for n in (0, 1, 3) for sign in (1, -1)]
    pool = [n for n in (low, high, -1, 0, 1, *near) if low <= n <= high]
    return rng.choice(rng.choice(pool, 2) if turn % 3 == 1 else pool, item.shape)


def _reducing(reduce):
    def run(of, x, axes=None):
        axes = range(x.ndim) if axes is None else axes.tolist()
        for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
            x = reduce(x, axis, bool(of("keepdims", 1)))
        return x

    return run


def _max_pool(of, x):
    rank = x.ndim - 2
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[rank - 1]
    window = of("strides", [1] * rank), of("pads", [0] * rank)[:rank], of("dilations", 1)
    y, at = pool(x, of("kernel_shape"), *window, bool(of("ceil_mode")), True)
    planes = torch.arange(x.shape[0] * x.shape[1]).view(*x.shape[:2], *[1] * rank)
    return y, at + planes * x[0, 0].numel()


def _top_k(of, x, k):
    ordered = x.sort(dim=of("axis", -1), descending=bool(of("largest", 1)), stable=True)
    return tuple(part.narrow(of("axis", -1), 0, int(k)) for part in ordered)


def _running_sum(of, x, axis):
    assert not of("reverse")
    assert not of("exclusive")
    return x.cumsum(int(axis))


_IN_TORCH = {
    "ArgMax": lambda of, x: x.argmax(of("axis", 0), bool(of("keepdims", 1))),
    "ArgMin": lambda of, x: x.argmin(of("axis", 0), bool(of("keepdims", 1))),
    "CumSum": _running_sum,
    "Elu": lambda of, x: F.elu(x, of("alpha", 1.0)),
    "Selu": lambda of, x: F.selu(x),
    "Celu": lambda of, x: F.celu(x, of("alpha", 1.0)),
    "Gelu": lambda of, x: F.gelu(x, approximate=of("approximate", "none")),
    "GlobalAveragePool": lambda of, x: x.mean([*range(2, x.ndim)], True),
    "GlobalMaxPool": lambda of, x: x.amax([*range(2, x.ndim)], True),
    "GridSample": lambda of, x, grid: F.grid_sample(
        x, grid, of("mode").replace("linear", "bilinear"), of("padding_mode"), False
    ),
    "InstanceNormalization": lambda of, x, w, b: F.group_norm(x, x.shape[1], w, b),
    "LayerNormalization": lambda of, x, w: F.layer_norm(x, w.shape, w),
    "MaxPool": _max_pool,
    "Pow": lambda of, x, n: x**n,
    "ReduceLogSumExp": _reducing(torch.logsumexp),
    "ReduceMax": _reducing(torch.amax),
    "ReduceMean": _reducing(torch.mean),
    "ReduceMin": _reducing(torch.amin),
    "ReduceProd": _reducing(torch.prod),
    "ReduceSum": _reducing(torch.sum),
    "Sigmoid": lambda of, x: x.sigmoid(),
    "Sign": lambda of, x: x.sign().where(x == x, x),
    "Softplus": lambda of, x: F.softplus(x),
    "ThresholdedRelu": lambda of, x: x.where(x > of("alpha", 1.0), 0),
    "TopK": _top_k,
}
"""The operators of which ONNX Runtime loses a NaN, an infinity, a tail or an integer's low bits."""


def meaning(model, feed):
    """The graph's results, from ONNX Runtime, or from torch in float64 where that is inexact."""
    if any(map(subgraphs, model.graph)):
        return repairing.run(model, feed)
    values = {name: v.const_value.numpy() for name, v in model.graph.initializers.items()} | feed
    for node in model.graph:
        if rule := _IN_TORCH.get(node.op_type):
            given = [value and torch.tensor(values[value.name]) for value in node.inputs]
            wide = (x.double() if x is not None and x.is_floating_point() else x for x in given)
            attributes = {name: a.value for name, a in node.attributes.items()}
            found = rule(attributes.get, *wide)
            pairs = zip(node.outputs, found if isinstance(found, tuple) else [found], strict=False)
            with np.errstate(over="ignore"):
                values |= {v.name: x.numpy().astype(v.dtype.numpy()) for v, x in pairs}
        else:
            session = _session(node, model)
            found = session.run(None, {v.name: values[v.name] for v in session.get_inputs()})
            values |= zip((v.name for v in session.get_outputs()), found, strict=True)
    return [values[value.name] for value in model.graph.outputs]


@lru_cache(256)
def _session(node, model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(excerpt([node], model), options)


def assert_equal_on_structured_values(case, odd, run, context, rounds=1):
    """`run` takes a feed and gives the outputs by name. `context` is that of what it runs."""
    start, faults = case.context(odd), []
    padding = Padding({o.name: o.count for o in context.outputs if o.count}, context.overflow)
    for label, feed in feeds(start, rounds):
        got = padding.trimmed(run(feed))
        for output, wanted in zip(start.outputs, meaning(start.model, feed), strict=True):
            if fault := _difference(got[output.name], wanted, case):
                faults.append(f"{output.name} on {label}: {fault}")
    assert not faults, "\n".join([*faults, f"of {case.body}, with x {odd}"])


def _difference(got, wanted, case):
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"{got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}"
    wrong = got != wanted
    if wanted.dtype.kind == "f":
        scale = np.abs(wanted[np.abs(wanted) < 1e7]).max(initial=0)
        with np.errstate(all="ignore"):
            near = 1e-30 if case.relative else 1e-6 + 2e-4 * scale
            wrong = ~np.isclose(got, wanted, 5e-4, near, equal_nan=True)
        wrong &= ~(np.isnan(wanted) & case.spares_nan)
    return wrong.any() and f"{got[wrong][:3]} for {wanted[wrong][:3]}, in {wrong.sum()}"


def assert_repairs_equal(case, odd, rounds=1):
    """Applies each of TensorRT's rules that matches, refused or not. Tells whether any did."""
    context, is_changed = case.context(odd), False
    for rule in [rule for rule in repair_trials.RULES["tensorrt"] if not rule.is_loose] * 2:
        context = applied(rule, context)
        is_changed |= bool(context.changes)
    names = [value.name for value in context.model.graph.outputs]

    def run(feed):
        return dict(zip(names, repairing.run(context.model, feed), strict=True))

    if is_changed:
        assert_equal_on_structured_values(case, odd, run, context, rounds)
    return is_changed


def built_for(target, start, folder):
    """The repairer and what the target built after its repairs, or raises the last refusal."""
    outcomes = []

    def build(order):
        try:
            outcomes.append(target.build(order))
        except TargetRefusal as refused:
            outcomes.append(refused)
            raise

    order = BuildOrder(folder, start.shapes, [], (), True, folder, lambda *_: None)
    name = next(name for name, kind in TARGETS.items() if isinstance(target, kind))
    start.spec = start.spec.model_copy(update={"target": name, "repairs": "all"})
    rules = repair_trials.rules_for(start.spec)
    recording = SimpleNamespace(complaints=target.complaints, build=build)
    repairer, is_built = repair_trials.until_built(start, rules, recording, order)
    if not is_built:
        raise outcomes[-1]
    return repairer, outcomes[-1]


def assert_target_equal(target, case, odd, folder, rounds=1):
    """Repairs and builds the case for an edge target, and really runs the result."""
    repairer, built = built_for(target, case.context(odd), folder)
    with target.runner(built) as runner:
        assert_equal_on_structured_values(case, odd, runner.run, repairer.current, rounds)
    return repairer, built
