import pytest

from tests.running import Service
from tests.serving import Server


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
