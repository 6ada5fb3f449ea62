import pytest

from app.backend import Backend
from app.blobs import Staged
from app.forms import Received
from app.settings import Settings
from tests.running import Service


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


@pytest.fixture
def backend(tmp_path, urls):
    with Backend(Settings(data_dir=tmp_path / "data", **urls())) as opened:
        yield opened


@pytest.fixture
def model(backend):
    (file := backend.scratch.path / "model").write_text("model")
    return Received("model.pt", Staged.from_file(file))
