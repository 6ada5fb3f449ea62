import ctypes
import gc
import os
import runpy
import sys
import zipfile
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

from modelkiln import Report, Spec
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.report import Artifact
from modelkiln.contracts.report import Engine as EngineInfo
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.graph import cuts, graphs
from modelkiln.pipeline import loop
from modelkiln.runners.simulation import has_halves, simulated
from modelkiln.targets.tensorrt import flavour, runner, target
from modelkiln.validate import timings
from modelkiln.validate.size_inputs import size_inputs
from tests import making


@dataclass
class Gpu:
    """The stand-in. Each of `faults` turns one operator into another as an engine is built.

    `planted` are the faults of miscompiling.py, which depend on the graph and the options.
    """

    faults: dict = field(default_factory=dict)
    planted: list = field(default_factory=list)
    runtime: str = "tensorrt"
    loads: bool = True
    builds: int = 0

    def engine(self, order):
        from tests.validate import no_gpu

        self.builds += 1
        model, values = ir.load(order.onnx), size_inputs(order)
        for node in model.graph:
            node.op_type = self.faults.get(node.op_type, node.op_type)
        wrong = [
            (n.name, fault) for fault in self.planted for n in fault.finds(model, order.options)
        ]
        ends = (*model.graph.inputs, *model.graph.outputs)
        model.doc_string = " ".join(v.name for v in ends if v.dtype == ir.DataType.BFLOAT16)
        model = simulated(model) if has_halves(model) else model
        for name, fault in wrong:
            fault.plant(cuts.find(model, name))
        profiles = []
        for profile in profiles_of(order.shapes, order.options):
            least, most = map(order.shapes.shapes_at, (profile.least, profile.most))
            shapes = {name: (least[name], most[name]) for name in least}
            profiles.append(shapes | {name: ends[::2] for name, ends in values.items()})
        onnx = graphs.save(model, order.folder / "stand-in.onnx")[0].read_bytes()
        return no_gpu.engine_bytes(onnx, profiles, values, self.loads)


@pytest.fixture
def gpu(tensorrt, monkeypatch):
    """The real target and the real Polygraphy, with tests/validate/no_gpu.py beneath them."""
    from polygraphy import config, cuda
    from polygraphy.mod.trt_importer import lazy_import_trt

    from tests.validate import no_gpu

    stand_in, [installed] = Gpu(), flavour.installed()

    def build(self, order):
        (file := order.folder / "model.engine").write_bytes(stand_in.engine(order))
        engine = EngineInfo(runtime=stand_in.runtime, version="10.3", executed=False, gpu="Card")
        return replace(self.adopt(file, order), engine=engine)

    def load(_flavour, *arguments):
        return runner.engine_runner(Hashable(installed.runtime, no_gpu.api()), *arguments)

    class Hashable(flavour.Flavour):
        __hash__ = object.__hash__

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(config, "USE_TENSORRT_RTX", installed.runtime == "tensorrt-rtx")
    monkeypatch.setattr("polygraphy.datatype.tensorrt.trt", lazy_import_trt())
    monkeypatch.setattr(cuda.cuda, "G_CUDA", wrapper := object.__new__(cuda.Cuda))
    wrapper.handle = no_gpu.CUDA
    monkeypatch.setattr(no_gpu.CUDA, "blocks", {})
    monkeypatch.setattr(no_gpu.real, "ICudaEngine", no_gpu.Engine)
    monkeypatch.setattr(flavour, "choose", lambda gpu: installed)
    monkeypatch.setattr(flavour.Flavour, "why_not_on", lambda *_: None)
    monkeypatch.setattr(target.TensorRtTarget, "build", build)
    monkeypatch.setattr(target, "engine_runner", load)
    monkeypatch.setattr(timings, "_WARM_UP_SECONDS", 0)
    monkeypatch.setattr(timings, "_SECONDS", 0)
    return stand_in


@dataclass
class Job:
    report: Report
    folder: Path
    messages: list

    @property
    def dumps(self):
        return {m.name: m.text for m in self.messages if m.type == "dump"}

    @property
    def warnings(self):
        return {finding.code: finding.summary for finding in self.report.warnings}

    @property
    def validated(self):
        return [check for check in self.report.checks if check.stage == "validate"]

    def unpacked(self, bundle):
        assert self.report.status == "succeeded", self.report.failure
        with zipfile.ZipFile(self.folder / f"{bundle}.zip") as archive:
            archive.extractall(self.folder / bundle)
        return self.folder / bundle


@pytest.fixture
def job(tmp_path):
    """Converts ONNX text or a module in this process, and leaves what a download would."""
    numbers = count()

    def run(model, *inputs, samples=None, terms=None, **spec):
        (folder := tmp_path / f"job-{next(numbers)}").mkdir()
        if isinstance(model, torch.nn.Module):
            model = making.scripted(model.eval(), folder / "upload.pt")
        elif isinstance(model, str):
            model = making.onnx_file(model, folder / "upload.onnx")
        if samples is not None:
            np.savez(folder / "samples.npz", **samples)
        request = ConvertRequest(
            model=model,
            folder=folder,
            spec=Spec.model_validate({"inputs": list(inputs) or None} | spec),
            samples=samples and folder / "samples.npz",
            **terms or {},
        )
        messages = []
        gc.freeze()  # as the warm parent does, or the job's collection would walk all of pytest
        try:
            report = loop.convert(request, messages.append)
        finally:
            gc.unfreeze()
        hashed = [Artifact.of(folder / artifact.name) for artifact in report.artifacts]
        report = report.model_copy(update={"artifacts": hashed})
        (folder / "report.json").write_text(report.model_dump_json())
        return Job(report, folder, messages)

    return run


@pytest.fixture
def on_device(tensorrt, monkeypatch, capsys):
    """Runs an unpacked bundle's check.py on the stand-in. Gives its status and what it printed."""
    from tests.validate import no_gpu

    def run(folder, *arguments, engine=no_gpu.Engine):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
            patch.setitem(sys.modules, "tensorrt", no_gpu.api(engine))
            patch.setattr(ctypes, "CDLL", {"libcuda.so.1": no_gpu.CUDA}.__getitem__)
            patch.setattr(sys, "argv", ["check.py", *map(str, arguments)])
            patch.syspath_prepend(folder)
            runpy.run_path(str(folder / "check.py"), run_name="__main__")
        for script in ("engine", "tally"):
            sys.modules.pop(script, None)
        return ended.value.code, capsys.readouterr().out

    return run
