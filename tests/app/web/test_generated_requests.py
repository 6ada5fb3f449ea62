"""Schemathesis, against the service's own OpenAPI document."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.dashboard.staging import standing_in
from tests.running import KEY, Service, environment


@pytest.fixture(params=["embedded", "production"])
def target(request, tmp_path):
    """Not shared, as the requests leave jobs behind. PostgreSQL refuses more than SQLite."""
    urls = request.getfixturevalue("servers").fresh() if request.param == "production" else {}
    with Service(tmp_path, "--no-worker", **urls) as service:
        yield service


@pytest.mark.long
def test_no_generated_request_gets_a_5xx(target, tmp_path):
    """Nothing that they name is ever fetched or called, since this service has no worker."""
    with standing_in(target) as stand_in:
        job = stand_in.start(stand_in.queue())
        stand_in.dump(job, "export", "graph")
        stand_in.finish(job, {"model.onnx": b"graph"})
    # The job has ended, so no request waits for it. An upload would wait for a worker.
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.job_id" = "{job}"\nwait = 0\n'
        '[[operations]]\ninclude-name = "DELETE /v1/jobs/{job_id}"\n'
        'parameters = { "path.job_id" = "none" }\n'
    )
    flags = "--checks not_a_server_error --phases coverage,fuzzing --seed 1 --max-examples 10"
    flags += " --generation-database none --suppress-health-check all --request-timeout 60"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{target.url}/openapi.json"]
    command += [*flags.split(), "-H", f"Authorization: Bearer {KEY}"]
    options = {"cwd": tmp_path, "env": environment() | {"NO_PROXY": "*"}, "text": True}
    run = subprocess.run(command, capture_output=True, check=False, **options)
    assert run.returncode == 0, run.stdout[-6000:]
    operations = sum(map(len, json.loads(target.api.get("/openapi.json").text)["paths"].values()))
    assert f"Tested: {operations}" in run.stdout, run.stdout
