import os

import pytest
from modelkiln_client import Client, retrying

from tests.client.proxy import Proxy
from tests.running import KEY


@pytest.fixture(autouse=True)
def _no_settings_and_short_pauses(monkeypatch):
    for name in [name for name in os.environ if name.startswith("MODELKILN_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(retrying, "_FIRST_SECONDS", 0.001)


@pytest.fixture
def client(service):
    with Client(service.url, KEY) as direct:
        yield direct


@pytest.fixture
def proxy(service):
    with Proxy(service.url) as between:
        yield between


@pytest.fixture
def proxied(proxy):
    with Client(proxy.url, KEY, retries=3) as indirect:
        yield indirect


@pytest.fixture(scope="session")
def done(service, linear):
    """The id of a job that succeeded, with model.onnx."""
    job = service.convert(linear, target="onnx")
    assert job["status"] == "succeeded"
    return job["id"]


@pytest.fixture(scope="session")
def failed(service, linear):
    job = service.convert(linear, target="onnx", inputs=["x:2x5"])
    assert job["failure_code"] == "model-rejects-input"
    return job["id"]


@pytest.fixture
def running(service, endless):
    job_id = service.queue(endless, target="onnx", inputs=["x:2x4"])
    yield job_id
    service.api.post(f"/v1/jobs/{job_id}/cancel")
    service.wait(job_id)
