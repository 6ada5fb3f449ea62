"""A real MLflow server on loopback, with its artifacts on a real S3 server.

MLflow gets an environment of its own, to keep its pins from ours. `MLFLOW_VENV` names one to reuse.
"""

import base64
import os
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.app.hook import Hook
from tests.running import Service, eventually
from tests.servers import BUCKET

pytestmark = pytest.mark.long

MLFLOW = "mlflow==3.18.2"
TRAINING = """
import sys

hook, secret, our_packages = sys.argv[1:]
sys.path.append(our_packages)  # for torch

import mlflow
import onnx
import torch
from mlflow.models import infer_signature

client = mlflow.MlflowClient()
made = client.create_webhook(
    "modelkiln", hook, ["model_version.created", "model_version_tag.set"], secret=secret
)
assert client.test_webhook(made.webhook_id).success
model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU()).eval()
example = torch.randn(2, 64).numpy()
common = {"pip_requirements": ["torch"], "signature": infer_signature(example)}
with mlflow.start_run() as run:
    for name, saved, options in [
        ("scripted", torch.jit.script(model), {"serialization_format": "pickle"}),
        ("exported", model, {"serialization_format": "pt2", "input_example": example}),
        ("pickled", model, {"serialization_format": "pickle"}),
    ]:
        mlflow.pytorch.log_model(saved, name=name, registered_model_name=name, **common, **options)
    free = {"input_names": ["input"], "dynamic_axes": {"input": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(model, (torch.from_numpy(example),), "net.onnx", **free)
    graph = onnx.load("net.onnx")
    mlflow.onnx.log_model(graph, name="onnx", registered_model_name="onnx", **common)
    # As MLflow 2 keeps a model: among the files of its run.
    scripted = torch.jit.script(model)
    mlflow.pytorch.save_model(scripted, "old", serialization_format="pickle", **common)
    mlflow.log_artifacts("old", "old")
    client.create_registered_model("in-a-run")
    client.create_model_version("in-a-run", f"{run.info.artifact_uri}/old", run.info.run_id)
client.copy_model_version("models:/onnx/1", "copied")
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("mlflow")
    if not (folder := os.environ.get("MLFLOW_VENV")):
        subprocess.run([sys.executable, "-m", "venv", folder := tmp_path / "venv"], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", MLFLOW, "boto3"], check=True)
    return Path(folder, "bin/python")


@pytest.fixture(params=["--artifacts-destination", "--default-artifact-root"])
def tracking(python, servers, tmp_path, request):
    """The server's client, and a script's environment. It uploads through MLflow, or by itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": (url := f"http://127.0.0.1:{port}"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_S3_ENDPOINT_URL": servers.store.endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        **servers.store.environment,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_WEBHOOK_ALLOWED_SCHEMES": "http,https",
        "MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS": "true",
        "MLFLOW_WEBHOOK_SECRET_ENCRYPTION_KEY": base64.urlsafe_b64encode(os.urandom(32)).decode(),
    }
    flags = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///mlflow.db"
    command = [python, "-m", "mlflow", "server", *flags.split()]
    command += [request.param, f"s3://{BUCKET}/{tmp_path.name}"]
    with (
        subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as server,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):

        def is_up():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return client.get("/health").is_success

        try:
            eventually(is_up, 300)
            yield client, environment
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_a_registered_model_is_converted_and_its_version_tagged(
    python, tracking, tmp_path, tensorrt
):
    client, environment = tracking

    def tags_of(name):
        wanted = {"name": name, "version": "1"}
        found = client.get("/api/2.0/mlflow/model-versions/get", params=wanted).json()
        tags = {tag["key"]: tag["value"] for tag in found["model_version"].get("tags", ())}
        return "modelkiln.status" in tags and tags

    with Service(tmp_path, allowed_hosts="127.0.0.1") as kiln:
        endpoint = environment["MLFLOW_TRACKING_URI"]
        hook = Hook(kiln, "mlflow", endpoint=endpoint, ranges={"0": [1, 2, 8]}, spec={})
        arguments = [hook.url, hook.secret, sysconfig.get_path("purelib")]
        subprocess.run(
            [python, "-c", TRAINING, *arguments], cwd=tmp_path, env=environment, check=True
        )
        for name in ("scripted", "exported", "onnx", "in-a-run", "copied"):
            print(name, tags := eventually(lambda name=name: tags_of(name), 300))
            job = kiln.job(tags["modelkiln.job"])
            assert (tags["modelkiln.status"], job["status"]) == ("succeeded", "succeeded")
            assert job["report"]["inputs"][0]["max_shape"] == [8, 64]
            links = tags["modelkiln.artifacts"].split()
            assert {kiln.api.get(link).status_code for link in links} == {200}
            assert any(link.endswith("model.engine") for link in links)
        failure = eventually(lambda: tags_of("pickled"), 300)["modelkiln.failure"]
        assert failure.startswith("pickled-module: ")
        # Our own tags come back as events, and must start nothing.
        eventually(lambda: any(delivery["status"] == "ignored" for delivery in hook.deliveries()))
        assert len(kiln.api.get("/v1/jobs").json()["items"]) == 6
        assert "test delivery" in hook.deliveries()[-1]["reason"]
