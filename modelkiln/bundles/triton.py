"""triton.zip: a model repository for Triton Inference Server.

`models/model/` holds `config.pbtxt` and `1/model.plan`. If the job has no engine that Triton can
load, it holds `1/model.onnx` instead, for the ONNX Runtime back end. That back end does not hold
requests to the spec's shape range, outside which nothing was verified.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.bundles.batching import largest_batch
from modelkiln.bundles.bundle import Contents, Outcome, published
from modelkiln.bundles.triton_config import MODEL, Config
from modelkiln.contracts.codes import Caution
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.refusal import caution, gist, lacks_memory
from modelkiln.contracts.report import Report
from modelkiln.graph import stripping
from modelkiln.render import diagnostics
from modelkiln.render.lines import printable
from modelkiln.runners.engines import DYNAMIC, Binding, EngineRunner
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.runners.simulation import has_halves, simulated
from modelkiln.runners.split_session import SplitSession

_FOLDER = f"models/{MODEL}"


class _NoPlan(Exception):
    """Why Triton's TensorRT back end cannot serve the engine."""


class _Session(OnnxRuntimeRunner):
    def __init__(self, file: Path) -> None:
        super().__init__(file, rewrites=False)
        self.output_shapes, self.lacks = {}, ""
        if isinstance(self._session, SplitSession):
            self.lacks = (
                f" That back end lacks {', '.join(self._session.in_torch)}, and loads the file "
                "only with a library of custom operators for ONNX Runtime, in model_operations."
            )
        else:
            self.output_shapes = {out.name: out.shape for out in self._session.get_outputs()}


@dataclass(frozen=True)
class _Onnx:
    files: dict[str, Path]
    runner: _Session | None
    note: str = ""


def contents(outcome: Outcome) -> Contents:
    order, onnx, notes, warnings = outcome.order, _loadable_onnx(outcome), [], []
    try:
        bindings = _of_the_engine(outcome)
        files, is_plan = {"model.plan": published(outcome, "model.engine")["model.engine"]}, True
    except _NoPlan as why:
        bindings, files, is_plan = _of_the_onnx_file(onnx), onnx.files, False
        notes.append(f"The Triton bundle holds the ONNX file, for ONNX Runtime. {why}{onnx.note}")
        if outcome.made or onnx.note:
            warnings.append(caution(Caution.TRITON_GETS_ONNX, notes[0]))
    batch, because = largest_batch(outcome, bindings)
    profiles, options = len(profiles_of(order.shapes, order.options)), order.options
    config = Config(is_plan, bindings, batch, profiles, options.dla_core, options.tf32)
    notes.append(f"Triton {'batches' if batch else 'does not batch'} requests: {because}.")
    members: dict[str, Path | str] = {
        "README.txt": "\n".join(map(printable, _readme(outcome, config, notes))) + "\n",
        f"{_FOLDER}/config.pbtxt": config.text(),
        **{f"{_FOLDER}/1/{name}": file for name, file in files.items()},
    }
    return Contents(members, {"platform": config.platform, "notes": notes}, is_plan, warnings)


def _of_the_engine(outcome: Outcome) -> list[Binding]:
    """Triton holds config.pbtxt to the engine itself, whose types may not be the ONNX file's."""
    if outcome.made is None or (engine := outcome.made[1].engine) is None:
        raise _NoPlan("The job built no engine.")
    if engine.runtime != "tensorrt":
        raise _NoPlan("Triton's TensorRT back end does not load engines of TensorRT-RTX.")
    if any(plugin.loaded_as == "python" for plugin in engine.plugins):
        raise _NoPlan("Triton's TensorRT back end loads no plugin that is written in Python.")
    target, built = outcome.made
    with target.runner(replace(built, file=outcome.folder / built.file.name)) as runner:
        assert isinstance(runner, EngineRunner)
        bindings = runner.bindings()
    for binding in bindings:
        if not binding.dims:
            raise _NoPlan(
                f"'{binding.name}' has no axes, which Triton's TensorRT back end does not take."
            )
    return bindings


def _loadable_onnx(outcome: Outcome) -> _Onnx:
    files = published(outcome, "model.onnx", "model.onnx.data")
    model = ir.load(files["model.onnx"])

    def saved(changed: ir.Model, name: str) -> dict[str, Path]:
        (folder := outcome.order.folder / name).mkdir()
        return {file.name: file for file in stripping.save(changed, folder / "model.onnx")}

    if _declare_ranks(model, outcome.report):
        files = saved(model, "with-ranks")
    try:
        return _Onnx(files, session := _Session(files["model.onnx"]), session.lacks)
    except Exception as error:
        if lacks_memory(error):
            raise
        reason = gist(error).replace(str(files["model.onnx"]), "model.onnx")
    if has_halves(model):
        rounding = saved(simulated(model), "simulated")
        with suppress(Exception):
            return _Onnx(
                rounding,
                session := _Session(rounding["model.onnx"]),
                f" ONNX Runtime lacks {outcome.spec.precision} kernels for it, so this is "
                "the simulation that was verified: it rounds in the same way, and is slower than "
                f"fp32.{session.lacks}",
            )
    return _Onnx(
        files, None, f" It does not load in ONNX Runtime here, and may not in Triton: {reason}"
    )


def _declare_ranks(model: ir.Model, report: Report) -> bool:
    """The back end takes an output with no declared shape for one with no axes."""
    ranks = {output.name: len(output.shape) for output in report.outputs if output.shape}
    undeclared = [v for v in model.graph.outputs if v.shape is None and v.name in ranks]
    for value in undeclared:
        value.shape = ir.Shape([None] * ranks[str(value.name)])
    return bool(undeclared)


def _of_the_onnx_file(onnx: _Onnx) -> list[Binding]:
    """The back end wants each size that ONNX Runtime has inferred, and -1 for no other."""
    graph = ir.load(onnx.files["model.onnx"]).graph
    inferred = onnx.runner.output_shapes if onnx.runner else {}
    bindings = []
    for value in (*graph.inputs, *graph.outputs):
        assert value.dtype is not None
        name = str(value.name)
        sizes = inferred.get(name) or value.shape or ()
        dims = tuple(size if isinstance(size, int) else DYNAMIC for size in sizes)
        bindings.append(Binding(name, value.dtype.numpy().name, dims, value in graph.inputs))
    return bindings


def _readme(outcome: Outcome, config: Config, notes: list[str]) -> Iterator[str]:
    report, command = outcome.report, ["tritonserver", "--model-repository=models"]
    if config.is_plan and (engine := report.engine):
        libraries = dict.fromkeys(f"plugins/{p.library}" for p in engine.plugins if p.library)
        command += [f"--backend-config=tensorrt,plugins={';'.join(libraries)}"] * bool(libraries)
        if outcome.order.options.version_compatible:
            command.append("--backend-config=tensorrt,version-compatible=true")
        built = f"The engine was built by TensorRT {engine.version} on {engine.gpu}."
        notes = [f"{built} Use a release of Triton that has that TensorRT.", *notes]
        notes += [f"Put the plugin library at {library}." for library in libraries]
    yield from ("In this folder:", "", f"    {shlex.join(command)}", "", *notes)
    if scalars := [repr(binding.name) for binding in config.bindings if not binding.dims]:
        yield f"These tensors have no axes, and are sent with the shape [1]: {', '.join(scalars)}."
    yield from diagnostics.interface(report)
    yield "manifest.json has the hashes, the versions and the checks that ran. None ran in Triton."
