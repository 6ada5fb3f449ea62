import gc
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports ONNX Runtime
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a thread that spins takes the core of the other half
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["no_proxy"] = f"127.0.0.1,localhost,{os.environ.get('no_proxy', '')}"
gc.set_threshold(50_000)  # each full collection walks all of torch

import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import settings

from modelkiln import Converter, Limits, Report, Spec
from tests import making
from tests.running import ROOT, Service
from tests.servers import INSTALL, Servers, program

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# TorchScript knows builtins by id() and keeps the ids of freed operators, so a module's list that
# happens to get such an address would be taken for one.
_find_builtin = torch.jit._builtins._find_builtin
torch.jit._recursive._find_builtin = lambda item: _find_builtin(item) if callable(item) else None

OF_THE_SERVICE = {"app", "client", "dashboard"}
FURTHER_SERVICES = {"kiln", "strict"}
"""`make test` starts these only on SQLite. `make test-long` has them on the production servers."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs two halves at once: one shares a warm parent, and the other a service.

    `make test-long` starts with the slowest files, so that its two processes end together.
    """
    items.sort(key=lambda item: item.path.parent.name != "long")
    for item in items:
        part, fixtures = item.path.relative_to(ROOT / "tests").parts[0], set(item.fixturenames)
        half = "service" if part in OF_THE_SERVICE or "service" in fixtures else "library"
        item.add_marker(pytest.mark.xdist_group(half))
        on_servers = "urls" in fixtures and item.callspec.params.get("urls") == "production"
        if on_servers and fixtures & FURTHER_SERVICES:
            item.add_marker(pytest.mark.long)


def missing(what, install):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing. Run: {install}")
    pytest.skip(f"{what} is missing. Run: {install}")


@pytest.fixture(scope="session")
def need():
    def path_of(name):
        return program(name) or missing(name, INSTALL.get(name, f"apt-get install {name}"))

    return path_of


@pytest.fixture(scope="session")
def servers(need):
    for name in ("initdb", "redis-server", "weed"):
        need(name)
    with Servers() as running:
        yield running


@pytest.fixture(scope="session", params=["embedded", "production"])
def urls(request):
    """Gives the URL settings of a new, empty service. A test that takes it runs on both sets."""
    return dict if request.param == "embedded" else request.getfixturevalue("servers").fresh


@pytest.fixture(scope="session")
def tensorrt():
    if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        missing("TensorRT", 'pip install ".[rtx]"')


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def converter():
    with Converter() as shared:
        yield shared


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service"), max_upload="200MB") as shared:
        yield shared


@pytest.fixture(scope="session")
def linear(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "linear.pt"
    return making.traced(torch.nn.Linear(4, 3).eval(), path, torch.zeros(2, 4))


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    return making.scripted(making.Endless().eval(), tmp_path_factory.mktemp("models") / "loop.pt")


@pytest.fixture(scope="session")
def corpus():
    import registry

    return registry.load(ROOT / "tests/corpus/cases")


@dataclass
class Conversion:
    report: Report
    out: Path
    events: list

    @property
    def code(self):
        return self.report.failure and self.report.failure.code

    @property
    def warnings(self):
        return {finding.code: finding for finding in self.report.warnings}

    @property
    def files(self):
        """The names of all that lies beside the report."""
        return sorted({path.name for path in self.out.iterdir()} - {"report.json"})

    def log(self, stage):
        return "".join(e.text for e in self.events if e.type == "log" and e.stage == stage)

    def dump(self, stage, name):
        dumps = [event for event in self.events if event.type == "dump"]
        return [dump.text for dump in dumps if (dump.stage, dump.name) == (stage, name)][-1]

    def run(self, **feed):
        assert self.report.status == "succeeded", self.report.failure
        session = onnxruntime.InferenceSession(self.out / "model.onnx")
        results = session.run(None, {name: np.asarray(value) for name, value in feed.items()})
        return dict(zip((output.name for output in session.get_outputs()), results, strict=True))


@pytest.fixture
def convert(converter, tmp_path):
    """Takes a file, or a module to script. The target is `onnx` unless given."""

    def run(model, *inputs, samples=None, limits=None, sidecars=True, on_event=None, **spec):
        if isinstance(model, torch.nn.Module):
            model = making.scripted(model.eval(), tmp_path / "model.pt")
        if isinstance(samples, dict):
            np.savez(tmp_path / "samples.npz", **samples)
            samples = tmp_path / "samples.npz"
        spec = Spec.model_validate({"inputs": list(inputs) or None, "target": "onnx"} | spec)
        events, out = [], tmp_path / "out"

        def record(event):
            events.append(event)
            if on_event:
                on_event(event)

        report = converter.convert(
            model, out, spec, samples=samples, on_event=record, limits=limits, sidecars=sidecars
        )
        return Conversion(report, out, events)

    return run


@pytest.fixture
def diagnose(convert):
    """With so much time for diagnosis that a busy machine finds as much as an idle one."""

    def run(*arguments, **spec):
        result = convert(*arguments, limits=Limits(diagnosis_seconds=120), **spec)
        logs = "".join(event.text for event in result.events if event.type == "log")
        assert "Diagnosis stopped" not in logs, logs[logs.index("Diagnosis stopped") :]
        return result

    return run


@pytest.fixture
def convert_case(convert, corpus, tmp_path):
    """Converts one of tests/corpus/cases by name."""
    import build

    def run(name, **spec):
        build.save(corpus[name], tmp_path)
        fields = corpus[name].spec() | spec
        return convert(tmp_path / f"{name}.pt", *fields.pop("inputs"), **fields)

    return run


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 24 MB, and a way to fill it for a while."""
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        missing("The right to mount a small file system", "sudo make test")

    @contextmanager
    def filled():
        with suppress(OSError), (folder / "filler").open("wb") as filler:
            filler.writelines(bytes(4096) for _ in count())
        try:
            yield
        finally:
            (folder / "filler").unlink()

    yield folder, filled
    subprocess.run(["umount", "--lazy", folder], check=True)
