"""The samples through the lifter alone, in the forms that a trace of floats does not reach.

Those are scripted with dynamic axes, in place, and on integers and masks.
"""

import tempfile
import warnings
from pathlib import Path

import onnx_ir as ir
import torch

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Output
from modelkiln.export import interface
from modelkiln.export.lifter.route import Lifter
from modelkiln.export.route import Goal
from modelkiln.numerics import match_torch
from modelkiln.runners.simulation import has_halves, simulated
from modelkiln.sources.torchscript import TorchScriptSource
from modelkiln.verify import compare
from tests.census.samples import Call, chosen
from tests.lifting import Lifted

SAMPLES = {torch.float32: 3, torch.int64: 1, torch.bool: 1}
# Where values repeat, torch leaves open whose place these give.
ANY_PLACE_OF_A_TIE = ("kthvalue", "mode", "topk")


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
        interface.conform(model, goal, trust_shapes=False, correct=match_torch)
        for output, example in zip(
            model.graph.outputs, source.run(call.feed).values(), strict=True
        ):
            output.shape = ir.Shape([None] * example.ndim) if output.shape is None else output.shape
        has_bfloat16 = has_halves(model, [ir.DataType.BFLOAT16])  # which NumPy lacks
        lifted = Lifted(source, goal, simulated(model) if has_bfloat16 else model)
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
            fixed = [call.in_place] * (index % 2) + [call.traced] * (dtype != torch.float32)
            for free, makers in ((False, fixed), (True, [call.scripted, call.traced])):
                with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    tries = (loaded(make, call, free, Path(folder)) for make in makers)
                    if ready := next(filter(None, tries), None):
                        kind, why = verdict(call, *ready)
                        yield free, kind, f"{dtype} {why} <- {sample.summary()}"
