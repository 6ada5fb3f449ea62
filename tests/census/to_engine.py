"""An operator's samples, traced into one model, through the whole pipeline to an engine."""

import itertools

import numpy as np
import onnxruntime
import torch

from modelkiln import Spec
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.pipeline import loop
from tests.census.samples import Call, chosen

SAMPLES = 3
RTOL, ATOL = 1e-3, 1e-4


def arrays_of(results):
    real = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results)
    return [x.resolve_neg().detach().numpy() for x in real]


def usable(op, sample):
    """It can be traced, draws nothing, and has a number in each result to compare."""
    try:
        call = Call(op, sample)
        traced = call.traced()
        first, second = (arrays_of(traced(*call.example())) for _ in range(2))
    except Exception:
        return False
    return bool(first) and all(
        np.array_equal(a, b, equal_nan=True) and (np.isfinite(a).any() or not a.size)
        for a, b in zip(first, second, strict=True)
    )


def model_of(calls):
    """It also passes one tensor through, since some operators take none."""

    def forward(spare, *given):
        waiting = iter(given)
        each = (call.results([*itertools.islice(waiting, len(call.feed))]) for call in calls)
        return -spare, *itertools.chain(*each)

    example = (torch.ones(2), *itertools.chain(*(call.example() for call in calls)))
    feed = {f"t{index}": x.numpy().copy() for index, x in enumerate(example)}
    for array in feed.values():
        array[array != array] = 0  # NaN is never an input
    return torch.jit.trace(forward, example, check_trace=False), feed


def described(name, array):
    """Random test values stay within those of the sample, and so in the operator's domain."""
    fields = {"name": name, "shape": list(array.shape), "dtype": array.dtype.name}
    finite = array[np.isfinite(array)]
    if array.dtype == bool or not finite.size:
        return fields
    return fields | {"low": finite.min().item(), "high": finite.max().item()}


def disagreement(model, feed, report, folder):
    """A check of its own: on the sample, and on values a little off it."""
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
    types = {item.name: item.type for item in session.get_inputs()}
    rng = np.random.default_rng(7)
    nearby = {
        name: np.asarray(x * rng.uniform(0.99, 1, x.shape), x.dtype) if x.dtype.kind == "f" else x
        for name, x in feed.items()
    }
    for values in (feed, nearby):
        try:
            with torch.jit.optimized_execution(False):
                wanted = arrays_of(model(*map(torch.tensor, values.values())))
        except RuntimeError:
            assert values is nearby
            continue
        given = {
            name: values[name].astype(np.int32) if kind == "tensor(int32)" else values[name]
            for name, kind in types.items()
        }
        names = [item.name for item in session.get_outputs()]
        got = dict(zip(names, session.run(None, given), strict=True))
        for output, reference in zip(report.outputs, wanted, strict=True):
            result = got[output.name]
            if output.count:
                result = result.take(range(int(got[output.count.output])), output.count.axis)
            if result.shape != reference.shape:
                return f"{output.name} is {result.shape}, not {reference.shape}"
            scale = np.abs(reference[np.isfinite(reference)].astype(float)).max(initial=1)
            tolerance = (RTOL, ATOL * scale) if reference.dtype.kind == "f" else (0, 0)
            if not np.allclose(result, reference, *tolerance, equal_nan=True):
                return f"{output.name} is {result.flat[:4]}, not {reference.flat[:4]}"
    return None


def verdict(op, folder):
    """`engine`, `onnx` (verified, and no engine), `refused`, `untraceable` or `WRONG`."""
    samples = chosen(op, torch.float32, SAMPLES, lambda sample: usable(op, sample))
    if not samples:
        return {"verdict": "untraceable", "why": "No sample traces to dense tensors."}
    model, feed = model_of([Call(op, sample) for sample in samples])
    model.save(str(file := folder / "model.pt"))
    np.savez(folder / "samples.npz", **feed)
    spec = Spec(inputs=[*itertools.starmap(described, feed.items())], repairs="all")
    (out := folder / "out").mkdir()
    request = ConvertRequest(model=file, folder=out, spec=spec, samples=folder / "samples.npz")
    report = loop.convert(request, lambda message: None)
    found = {"samples": len(samples), "repairs": sorted({each.code for each in report.repairs})}
    if failure := report.failure:
        kind = "onnx" if failure.stage == "build" else "refused"
        return found | {"verdict": kind, "code": failure.code, "why": failure.cause}
    why = (
        disagreement(model, feed, report, out) if (out / "model.engine").exists() else "No engine."
    )
    found["padded"] = any(output.count for output in report.outputs)
    return found | ({"verdict": "WRONG", "why": why} if why else {"verdict": "engine"})
