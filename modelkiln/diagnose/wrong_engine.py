"""The reproducer of a wrong engine: the smallest part of the graph whose engine still differs.

That part is the fewest steps before the first wrong layer, at fixed shapes. If no such steps
differ, it is the graph up to that layer, or the whole graph, with the job's profiles. Only a graph
that was seen to differ is packed.

Its weights are replaced by random ones if the fault still shows then. So are inputs that may come
from the user's samples or from earlier layers. The report says whether real ones remain. `_README`
describes the archive's files.
"""

from __future__ import annotations

import json
import logging
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from time import monotonic

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.bundles import scripts
from modelkiln.bundles.trtexec import Commands
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.contracts.report import Engine, Report, Reproducer
from modelkiln.diagnose import reproducer
from modelkiln.diagnose.scripts import build_and_run
from modelkiln.graph import graphs, stripping
from modelkiln.graph.cuts import STAND_IN, reads
from modelkiln.graph.feeds import Feed
from modelkiln.runners import gpu
from modelkiln.targets.input_ranges import Range, ranges_of
from modelkiln.validate import barriers, parts
from modelkiln.validate.parts import Difference, Probe
from modelkiln.validate.size_inputs import size_inputs
from modelkiln.validate.validation import Fault
from modelkiln.verify import tally
from modelkiln.verify.compare import atol_for

log = logging.getLogger(__name__)

_STEPS_BACK = (1, 2, 3, 4, 8, 16, 32, 64)
_UNKNOWN = Difference("", None, {})
_README = """\
{title} builds an engine from model.onnx whose results are wrong.
GPU: {gpu}. Driver: {driver}. {difference}

    python reproduce.py

builds the engine, runs it on inputs.npz and compares it with expected.npz. It needs only numpy and
TensorRT's Python module, and exits with 1 if they differ. The expected results are ONNX Runtime's
on a CPU, with each node computed in float32 and then rounded to its own type.

With Polygraphy, against ONNX Runtime's own kernels:

    {polygraphy}
"""
_TRTEXEC = """
With trtexec, whose command is in build.sh:

    sh build.sh && python reproduce.py model.engine
"""


@dataclass(frozen=True)
class Part:
    """A graph whose engine was seen to differ on those inputs."""

    model: ir.Model
    feed: Feed
    probe: Probe
    difference: Difference
    real_inputs: bool
    real_weights: bool = True
    exhaustive: bool = True


class _OutOfTime(Exception):
    pass


def smallest(fault: Fault, deadline: float, seconds_for_one: float) -> Part | None:
    """Cuts the graph down, and then tries to do without the user's weights and samples."""

    def tried(part: Part) -> Part | None:
        if monotonic() + seconds_for_one > deadline:
            raise _OutOfTime
        try:
            found = part.probe.difference(part.model, part.feed)
        except Exception as error:
            log.info("A part of the graph cannot be tried by itself: %s", gist(error))
            return None
        return replace(part, difference=found) if found and _is_alike(found, part) else None

    model = stripping.load(fault.probe.order.onnx)
    model.metadata_props.clear()
    model.doc_string = None
    whole = Part(model, fault.feed, fault.probe, _UNKNOWN, bool(fault.probe.order.samples))
    best = None
    if layer := fault.layer:
        prefix = parts.ending_at(parts.typed(model), layer.cut)
        best = replace(whole, model=prefix, difference=layer.difference)
    try:
        if (best := best or tried(whole)) is None:
            return None
        best = next(filter(None, map(tried, _windows(best))), best)
        for disguise in (_with_random_weights, _with_random_inputs):
            best = ((other := disguise(best)) and tried(other)) or best
    except _OutOfTime:
        return best and replace(best, exhaustive=False)
    return best


def _is_alike(found: Difference, part: Part) -> bool:
    """Other values may overflow, or index out of range, and so differ for another reason."""
    if part.difference is _UNKNOWN:
        return True
    finite = [
        all(np.isfinite(a).all() for a in d.wanted.values()) for d in (found, part.difference)
    ]
    has_run = found.output is not None
    return has_run == (part.difference.output is not None) and finite[0] >= finite[1]


def _windows(part: Part) -> Iterator[Part]:
    """The last steps before the output that differs, ever more of them, at the feed's shapes."""
    index = -1 if part.difference.output is None else part.difference.output
    model = parts.typed(part.model.clone())
    model.graph.outputs[:] = [end := model.graph.outputs[index]]
    passes.RemoveUnusedNodesPass()(model)
    for steps in _STEPS_BACK:
        starts = _starts(model.graph, end, steps + 1)  # a cut ends in a cast of its own
        try:
            window = _starting_at(replace(part, model=model), starts)
        except Exception as error:
            log.info("The graph cannot be cut there: %s", gist(error))
        else:
            yield window
        if not starts:
            return


def _starts(graph: ir.Graph, end: ir.Value, steps: int) -> list[str]:
    """The values that many steps back. What comes from the weights alone stays whole."""
    varying = set(graph.inputs)
    for node in graph:
        varying.update(node.outputs if not varying.isdisjoint(reads(node)) else ())
    starts, wave, seen = list[str](), [end], {end}
    while wave:
        steps -= 1
        makers = filter(None, (value.producer() for value in wave))
        new = dict.fromkeys(
            v for node in makers for v in reads(node) if v in varying and v not in seen
        )
        seen.update(new)
        wave = [value for value in new if value.producer()]
        if steps <= 0:
            starts += [str(value.name) for value in wave if _can_be_start(value)]
            wave = [value for value in wave if not _can_be_start(value)]
    return starts


def _can_be_start(value: ir.Value) -> bool:
    """Without the Q and DQ before it, a quantized layer would get another kernel."""
    maker = value.producer()
    return parts.can_be_output(value) and maker is not None and maker.op_type != "DequantizeLinear"


def _starting_at(part: Part, starts: Sequence[str]) -> Part:
    """Makes those values inputs, or constants if they hold sizes, and fixes every shape."""
    arrays = part.probe.wanted(parts.ending_at(part.model, starts), part.feed) if starts else {}
    graph, feed = (model := part.model.clone()).graph, dict(part.feed)
    data, made = barriers.data_of(graph), {v.name: v for node in graph for v in node.outputs}
    for index, (name, array) in enumerate(zip(starts, arrays.values(), strict=True)):
        old, dtype = made[name], ir.DataType.from_numpy(array.dtype)
        new = ir.val(own := f"{STAND_IN}{index}", dtype, array.shape)
        if old in data:
            feed[own] = array
            graph.inputs.append(new)
        else:
            new.const_value = ir.tensor(array, name=own)
            graph.register_initializer(new)
        if old.dtype and old.dtype != dtype:  # half precision travels as float32
            graph.insert_before(graph[0], cast := graphs.cast(new, old.dtype))
            new = cast.outputs[0]
        old.replace_all_uses_with(new)
    passes.RemoveUnusedNodesPass()(model)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    feed = {str(value.name): feed[str(value.name)] for value in graph.inputs}
    for value in graph.inputs:
        value.shape = ir.Shape(feed[str(value.name)].shape)
    for value in (each for node in graph.all_nodes() for each in node.outputs):
        value.shape = None  # it may name the dimensions of inputs that are gone
    described = ({"name": n, "shape": a.shape, "dtype": a.dtype.name} for n, a in feed.items())
    order = part.probe.order
    order = replace(
        order,
        shapes=ShapeRange([*map(Input.model_validate, described)]),
        samples=[feed],
        options=order.options.model_copy(update={"profiles": []}),
    )
    probe = replace(part.probe, order=order, profile=0)
    # What earlier layers give can show their weights, as an embedding's rows do.
    is_real = part.real_inputs or bool(starts)
    return replace(part, model=model, feed=feed, probe=probe, real_inputs=is_real)


def _with_random_weights(part: Part) -> Part | None:
    names = reproducer.weights(model := reproducer.anonymous(part.model.clone()))
    hidden = replace(part, model=reproducer.with_random(model, names), real_weights=False)
    return hidden if names else None


def _with_random_inputs(part: Part) -> Part | None:
    rng = np.random.default_rng(0)
    feed = {name: reproducer.random_like(a.dtype, a.shape, rng) for name, a in part.feed.items()}
    return replace(part, feed=feed, real_inputs=False) if part.real_inputs else None


def pack(part: Part, engine: Engine, report: Report, destination: Path) -> tuple[Path, Reproducer]:
    order, checker, wanted = part.probe.order, part.probe.checker, part.difference.wanted
    shutil.rmtree(staged := order.folder / "reproducer", ignore_errors=True)
    staged.mkdir()
    order = replace(order, onnx=graphs.save(part.model, staged / "model.onnx", stripping.strip)[0])
    np.savez(staged / "inputs.npz", *part.feed.values())
    np.savez(staged / "expected.npz", *wanted.values())
    holds_sizes = size_inputs(order)
    profiles = [
        {
            name: Range(each.shapes, each.values if name in holds_sizes else None)
            for name, each in ranges_of(order.shapes, p.usual, order.samples, p).items()
        }
        for p in profiles_of(order.shapes, order.options)
    ]
    atols = [atol_for(a, checker.tolerance) if a.dtype.kind == "f" else 0 for a in wanted.values()]
    settings = {
        "module": engine.runtime.replace("-", "_"),
        "options": order.options.model_dump(exclude={"profiles", "timing_cache"}),
        "profiles": [{name: asdict(each) for name, each in p.items()} for p in profiles],
        "profile": part.probe.profile,
        "inputs": [*part.feed],
        "atol": dict(zip(wanted, atols, strict=True)),
        "rtol": checker.tolerance.rtol,
        "is_quantized": checker.budget is not None,
    }
    (staged / "settings.json").write_text(json.dumps(settings, indent=2) + "\n")
    shutil.copy(Path(scripts.__file__).with_name("engine.py"), staged)
    if checker.budget:
        shutil.copy(tally.__file__, staged)
    machine = {"gpu": engine.gpu or "unknown", "driver": gpu.driver_version() or "unknown"}
    command = _polygraphy(part, engine, profiles[part.probe.profile], max(atols))
    title, difference = f"{engine.runtime} {engine.version}", part.difference.sentence
    readme = _README.format(title=title, difference=difference, polygraphy=command, **machine)
    with suppress(Refusal):  # trtexec cannot take every name and plugin
        (staged / "build.sh").write_text(Commands(order, part.model, engine.plugins).script())
        readme += _TRTEXEC
    if libraries := ", ".join(sorted({each.library for each in engine.plugins if each.library})):
        readme += f"\nThe whole model needs {libraries}. If this part does, put that in plugins/.\n"
    (staged / "README.txt").write_text(readme)
    versions = report.versions | {engine.runtime: engine.version} | machine
    report, script = report.model_copy(update={"versions": versions}), Path(build_and_run.__file__)
    has_weights = bool(reproducer.weights(reproducer.anonymous(part.model.clone())))
    return reproducer.pack(staged, script, report, difference, destination), reproducer.summary(
        part.model,
        real_weights=part.real_weights and has_weights,
        real_inputs=part.real_inputs,
        exhaustive=part.exhaustive,
    )


def _polygraphy(part: Part, engine: Engine, ranges: dict[str, Range], atol: float) -> str:
    options, rtol = part.probe.order.options, part.probe.checker.tolerance.rtol
    words = ["polygraphy", "run", "model.onnx", "--trt", "--onnxrt", "--strongly-typed"]
    words += ["--data-loader-script", "reproduce.py", "--rtol", f"{rtol:g}", "--atol", f"{atol:g}"]
    words += ["--tf32"] * options.tf32
    if options.optimization_level is not None:
        words += ["--builder-optimization-level", str(options.optimization_level)]
    ends = {name: each.values or each.shapes for name, each in ranges.items()}
    if any(each.values or each.shapes[0] != each.shapes[2] for each in ranges.values()):
        for index, flag in enumerate(("min", "opt", "max")):
            words.append(f"--trt-{flag}-shapes")
            words += [f"{name}:[{','.join(map(str, at[index]))}]" for name, at in ends.items()]
    flavour = "POLYGRAPHY_USE_TENSORRT_RTX=1 " * (engine.runtime == "tensorrt-rtx")
    return flavour + shlex.join(words)
