"""PyTorch's own samples for each of its operators, through the lifter and held against torch.

Each sample is traced at its own shapes, every other one in place, and scripted with free axes.
"""

import itertools
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.utils import _pytree as pytree

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.report import Output
from modelkiln.contracts.spec import Input
from modelkiln.diagnose.refusal import Refusal
from modelkiln.export import interface
from modelkiln.export.lifter.route import Lifter
from modelkiln.export.route import Goal
from modelkiln.sources.torchscript import TorchScriptSource
from modelkiln.verify import compare
from tests.lifting import Lifted

pytestmark = pytest.mark.long

SAMPLES = {torch.float32: 3, torch.int64: 1, torch.bool: 1}
LEAST_CONVERTED = 520
FAULTS = ("wrong", "invalid", "crashed")
# What they return is whatever the memory held.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_")
# Where values repeat, torch leaves open whose place these give.
ANY_PLACE_OF_A_TIE = ("kthvalue", "mode", "topk")


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if not op.name.startswith(UNDEFINED)]


def chosen(op, dtype, count):
    """Spread over the operator's samples, which begin with the simplest."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 500))
    places = {(2 * index + 1) * len(samples) // (2 * count) for index in range(count)}
    return [samples[place] for place in sorted(places)] if samples else []


class Call:
    """A sample as a function of its tensors. A complex one is passed as pairs of floats."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in self.tensors]
        self.feed = {f"t{i}": t.detach().numpy().copy() for i, t in enumerate(real)}

    def _arguments(self, given):
        waiting = iter(given)
        leaves = [next(waiting) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return pytree.tree_unflatten(leaves, self.tree)

    def traced(self, operator=None):
        def function(*given):
            pairs = zip(given, self.tensors, strict=True)
            given = [torch.view_as_complex(x) if t.is_complex() else x for x, t in pairs]
            positions, keywords = self._arguments(given)
            return tuple(pytree.tree_leaves((operator or self.op.op)(*positions, **keywords)))

        example = tuple(torch.tensor(array) for array in self.feed.values())
        return torch.jit.trace(function, example, check_trace=False)

    def in_place(self):
        def operator(x, *others, **keywords):
            self.op.inplace_variant(target := x.clone(), *others, **keywords)
            return target

        return self.traced(operator)

    def scripted(self):
        class Name(str):
            __repr__ = str.__str__

        positions, keywords = self._arguments(
            Name(f"torch.view_as_complex({name})" if tensor.is_complex() else name)
            for name, tensor in zip(self.feed, self.tensors, strict=True)
        )
        text = ", ".join([*map(repr, positions), *(f"{k}={v!r}" for k, v in keywords.items())])
        source = f"def f({', '.join(self.feed)}):\n    return torch.{self.op.name}({text})"
        names = {"torch": torch, "inf": float("inf"), "nan": float("nan")}
        unit = torch._C.CompilationUnit()
        unit.define(source, torch._jit_internal.createResolutionCallbackFromEnv(Names(names)))
        return unit.find_function("f")

    def inputs(self, free):
        """With `free`, the axes of each size above 2 are one dimension, from 1 to 3 above it."""
        for (name, array), tensor in zip(self.feed.items(), self.tensors, strict=True):
            varies = [free and size > 2 for size in tensor.shape] + [False] * tensor.is_complex()
            axes = list(zip(array.shape, varies, strict=True))
            yield Input(
                name=name,
                dtype=array.dtype.name,
                shape=list(array.shape),
                min_shape=[1 if is_free else size for size, is_free in axes],
                max_shape=[size + 3 * is_free for size, is_free in axes],
                axes=[f"n{size}" if is_free else None for size, is_free in axes],
            )

    def feeds(self, shapes):
        """The sample, and at other sizes its values again, so that they stay in the domain."""
        yield self.feed
        rng = np.random.default_rng(0)
        choices = [{d: d.least for d in shapes.free}, {d: d.most for d in shapes.free}]
        choices += [{d: int(rng.integers(1, d.most)) for d in shapes.free} for _ in range(3)]
        for sizes in choices if shapes.free else ():
            yield {n: refilled(self.feed[n], s, rng) for n, s in shapes.shapes_at(sizes).items()}


class Names:
    def __init__(self, names):
        vars(self).update(names)


def refilled(array, shape, rng):
    values = np.resize(rng.permutation(array.reshape(-1)), shape)
    if array.dtype.kind == "f":  # without ties, whose order torch leaves open
        values[np.isnan(values)] = 0.5  # runtimes' max and sort do not pass NaN on
        values *= 1 - 0.01 * rng.random(shape)
    return values


def difference(got, wanted):
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    differing = compare.compare(got, wanted, compare.applied(None)).differing[:4]
    return f"{got.flat[differing]} for {wanted.flat[differing]}" if differing.size else None


def loaded(make, call, free, folder):
    """The source and the goal; None if TorchScript cannot hold the call."""
    try:
        make().save(str(path := folder / "model.pt"))
        source, shapes = TorchScriptSource(path, folder), ShapeRange(list(call.inputs(free)))
        source.bind(shapes.inputs, {})
        results = source.run(call.feed).values()
    except Exception:
        return None
    outputs = [Output(name=f"out_{i}", dtype=r.dtype.name) for i, r in enumerate(results)]
    return (source, Goal(shapes, outputs, call.feed, None, folder)) if outputs else None


def verdict(call, source, goal):
    try:
        model = Lifter(source).export(goal)
    except Refusal as refusal:
        return "crashed" if "this use of it is not" in str(refusal) else "refused", str(refusal)
    try:
        interface.conform(model, goal, trust_shapes=False)
        for output, example in zip(
            model.graph.outputs, source.run(call.feed).values(), strict=True
        ):
            output.shape = ir.Shape([None] * example.ndim) if output.shape is None else output.shape
        lifted = Lifted(source, goal, model)
    except Exception as error:
        return "invalid", str(error)
    for feed in call.feeds(goal.shapes):
        shapes = [list(array.shape) for array in feed.values()]
        try:
            wanted = source.run(feed).values()
        except Exception:  # these sizes do not suit the operator's other arguments
            continue
        try:
            got = lifted.run(**feed)
        except Exception as error:
            return "invalid", f"at {shapes}: {error}"
        if call.op.name in ANY_PLACE_OF_A_TIE:
            got = got[:1] if call.op.name == "mode" or got[0].dtype.kind != "f" else got
        for found in filter(None, map(difference, got, wanted)):
            return "wrong", f"at {shapes}: {found}"
    return "converted", ""


def sweep(op, samples=SAMPLES):
    """For each run: whether its axes were free, its verdict, and what to know about it."""
    for dtype, count in samples.items():
        for index, sample in enumerate(chosen(op, dtype, count)):
            try:
                call = Call(op, sample)
            except (TypeError, RuntimeError):  # sparse, or of a type that no input can have
                continue
            fixed = [call.in_place, call.traced] if index % 2 else [call.traced]
            for free, makers in ((False, fixed), (True, [call.scripted, call.traced])):
                with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    tries = (loaded(make, call, free, Path(folder)) for make in makers)
                    if ready := next(filter(None, tries), None):
                        kind, why = verdict(call, *ready)
                        yield free, kind, f"{dtype} {why} <- {sample.summary()}"


def test_no_operator_gives_a_wrong_graph_and_most_convert():
    torch.set_num_threads(1)
    verdicts, faults = {False: defaultdict(set), True: defaultdict(set)}, []
    for op in operators():
        for free, kind, why in sweep(op):
            verdicts[free][op.full_name].add(kind)
            if kind in FAULTS:
                faults.append(f"{op.full_name}: {kind}: {why}")
    for free, by_name in verdicts.items():
        tally = Counter(" and ".join(sorted(kinds)) for kinds in by_name.values())
        print("free axes:" if free else "fixed shapes:", len(by_name), "operators,", dict(tally))
        assert not faults, "\n".join(faults)
        assert tally["converted"] >= LEAST_CONVERTED
