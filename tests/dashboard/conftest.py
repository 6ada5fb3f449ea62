import json

import pytest
import torch
from torch import Tensor, nn

from tests import making
from tests.conftest import missing
from tests.dashboard import browsing
from tests.dashboard.staging import full_failure, standing_in
from tests.running import ROOT, Service


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 3))

    def forward(self, x: Tensor, scale: float) -> Tensor:
        return torch.relu(x @ self.weight) * scale


@pytest.fixture(scope="module")
def browser():
    """No wider a scope: while Playwright is open, no other event loop can run in this thread."""
    if not browsing.program():
        missing("Chromium", browsing.INSTALL)
    with browsing.chromium() as shared:
        yield shared


@pytest.fixture
def open_tab(browser):
    """Each tab fails its test on a console error or a request to another host."""
    tabs = []

    def opened(service, **options):
        tabs.append(browsing.Tab(browser, service, **options))
        return tabs[-1]

    yield opened
    faults = [fault for tab in tabs for fault in tab.faults]
    for tab in tabs:
        tab.context.close()
    assert faults == []


@pytest.fixture(scope="session")
def idle(tmp_path_factory):
    """A service with no worker, whose jobs are moved by `worker`."""
    with Service(tmp_path_factory.mktemp("idle"), "--no-worker", max_upload="5MB") as service:
        yield service


@pytest.fixture(scope="session")
def worker(idle):
    with standing_in(idle) as stand_in:
        yield stand_in


@pytest.fixture
def web(idle):
    with browsing.signed_in(idle) as client:
        yield client


@pytest.fixture(scope="session")
def failed(worker):
    job = worker.start(worker.queue("detector.pt", labels={"team": "vision"}))
    worker.log(job, "build", "Parsing.\nerror: NonZero is not supported\n")
    worker.dump(job, "export", "graph(\n  %a = ::Relu(%x)\n)\n")
    worker.dump(job, "optimize", "graph(\n  %a = ::Tanh(%x)\n)\n")
    return worker.finish(job, **full_failure())


@pytest.fixture(scope="session")
def head(tmp_path_factory):
    """It takes rows of 6, and a `scale`."""
    return making.scripted(Head().eval(), tmp_path_factory.mktemp("models") / "head.pt")


@pytest.fixture(scope="session")
def converted(service, tensorrt):
    spec = json.loads((ROOT / "examples/spec.json").read_text())
    job = service.convert(ROOT / "app/dashboard/example/classifier.pt", **spec)
    assert job["status"] == "succeeded", job["report"]["failure"]
    return job
