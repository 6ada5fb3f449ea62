import pytest

from app.settings import Settings
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.web.forms import Received
from tests.dashboard.staging import standing_in
from tests.running import Service
from tests.serving import Server


@pytest.fixture(scope="session")
def production(servers, tmp_path_factory):
    """An API, and a worker that shares no disk with it."""
    folder, settings = tmp_path_factory.mktemp("production"), servers.fresh()
    with Service(folder, "--no-worker", max_upload="200MB", **settings) as shared:
        shared.add_worker()
        yield shared


@pytest.fixture(scope="session")
def service(service, urls, request):
    return service if urls is dict else request.getfixturevalue("production")


@pytest.fixture(scope="session")
def strict(tmp_path_factory, urls):
    """With no worker, and small limits."""
    limits = {"max_upload": "1MB", "max_queued": 4, "max_storage": "2MB"}
    with Service(tmp_path_factory.mktemp("strict"), "--no-worker", **limits, **urls()) as shared:
        yield shared


@pytest.fixture(scope="session")
def stand_in(strict):
    with standing_in(strict) as worker:
        yield worker


@pytest.fixture
def backend(tmp_path, urls):
    with Backend(Settings(data_dir=tmp_path / "data", **urls())) as opened:
        yield opened


@pytest.fixture
def model(backend):
    (file := backend.scratch.path / "model").write_text("model")
    return Received("model.pt", Staged.from_file(file))


@pytest.fixture(scope="session")
def kiln(tmp_path_factory, urls):
    """A service that may reach loopback, and whose pauses are short."""
    settings = {"allowed_hosts": "127.0.0.1", "retry_seconds": 0.02, "max_upload": "1MB"}
    with Service(tmp_path_factory.mktemp("kiln"), **settings, **urls()) as shared:
        yield shared


@pytest.fixture
def server():
    with Server() as running:
        yield running
