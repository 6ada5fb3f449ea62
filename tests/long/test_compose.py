"""The compose file's stack with no engine: its own commands and environment, on loopback.

Host names, ports and folders are replaced. The API runs from a venv that the Dockerfile's own
commands install, and the worker from this one.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests import containers
from tests.running import ROOT, eventually
from tests.servers import Postgres, Server, free_port, program

pytestmark = pytest.mark.long


def build(stage, root):
    """Runs a stage's COPY and RUN instructions, with `root` for /."""
    (work := root / stage).mkdir()
    for word, rest in containers.stages()[stage].steps:
        if word == "COPY" and not rest.startswith("--from"):
            *sources, to = rest.split()
            for source in (ROOT / name for name in sources):
                (shutil.copytree if source.is_dir() else shutil.copy)(source, work / to)
        elif word == "RUN":
            script = re.sub(r"(?<= )/(opt/venv|wheels)", rf"{root}/\1", f" {rest}")
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            subprocess.run(
                script, shell=True, check=True, cwd=work, env=os.environ | {"PATH": path}
            )


@pytest.fixture(scope="module")
def api_venv(tmp_path_factory):
    root = tmp_path_factory.mktemp("image")
    for stage in ("wheel", "api-venv"):
        build(stage, root)
    yield root / "opt/venv/bin"
    shutil.rmtree(root)


class Container(Server):
    def __init__(self, command, environment, health, ports):
        super().__init__()
        self._ports = ports
        self.command, self._health = self.local(command), self.local(health)
        self.environment = dict(zip(environment, self.local(environment.values()), strict=True))

    def local(self, words):
        def moved(word):
            word = re.sub(r"\b(postgres|redis|storage):(?=\d{4}\b)", "127.0.0.1:", str(word))
            word = re.sub(r"\b\d{4}\b", lambda port: self._ports.get(port[0], port[0]), word)
            return re.sub(r"(^|=)/data$", rf"\1{self.folder}", word).replace("0.0.0.0", "127.0.0.1")

        return list(map(moved, words))

    def run(self, command):
        environment = {"PATH": os.environ["PATH"], "HOME": self.folder, **self.environment}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def answers(self):
        return self.run(self._health).returncode == 0


def postgres(service, ports):
    """What the image's entry point makes of the environment."""
    settings, health = service["environment"], service["healthcheck"]["test"]
    command = [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", "5432", "-k", ""]
    server = Container(command, {}, [program(health[1]), *health[2:]], ports)
    server.user, server.stop_signal = Postgres.user, Postgres.stop_signal
    (server.folder / "password").write_text(settings["POSTGRES_PASSWORD"])
    if server.user:
        shutil.chown(server.folder, server.user)
    options = {"cwd": server.folder, "user": server.user, "check": True, "text": True}
    flags = f"-D data -U {settings['POSTGRES_USER']} -A scram-sha-256 --pwfile password -E UTF8"
    subprocess.run([program("initdb"), *flags.split()], **options)
    creation = f"CREATE DATABASE {settings['POSTGRES_DB']}"
    subprocess.run([*command[:1], "--single", "-D", "data", "postgres"], input=creation, **options)
    return server


def theirs(service, ports, *entry_point):
    command = [*entry_point, *service["command"]]
    return Container(command, service["environment"], service["healthcheck"]["test"][1:], ports)


def storage(service, ports):
    server = theirs(service, ports, program("weed"))
    own = ["master.port", "volume.port", "filer.port"]
    unnamed = [*own, *(f"{name}.grpc" for name in (*own, "s3.port"))]
    server.command += [f"-{name}={free_port()}" for name in unnamed]
    server.command += [
        f"-{part}.localSocket={server.folder}/{part}.sock" for part in ("filer", "s3")
    ]
    return server


def ours(service, ports, venv):
    (name, *arguments), environment = containers.process_of(service)
    python, *check = containers.stages()[service["build"]["target"]].last("HEALTHCHECK")
    # As `cap_drop` and `security_opt` ask. Only root has capabilities to drop.
    limits = ["setpriv", "--no-new-privs", *(["--bounding-set=-all"] if os.geteuid() == 0 else [])]
    return Container(
        [*limits, venv / name, *arguments], environment, [venv / python, *check], ports
    )


def test_the_apis_image_has_nothing_that_touches_a_model(api_venv):
    installed = subprocess.check_output([api_venv / "pip", "freeze"], text=True)
    assert not re.findall(r"(?im)^(torch|onnx|numpy|nvidia|tensorrt).*", installed)


def test_the_stack_converts_a_model_and_is_backed_up(need, api_venv, linear, tensorrt, tmp_path):
    for name in ("initdb", "redis-server", "weed", "wget"):
        need(name)
    services = containers.services(need("docker-compose"))
    ports = {port: str(free_port()) for port in ("5432", "6379", "8333", "8000")}
    with ExitStack() as stack:
        for server in (
            postgres(services["postgres"], ports),
            theirs(services["redis"], ports),
            storage(services["storage"], ports),
        ):
            stack.push(server).start()
        migrate = stack.push(ours(services["migrate"], ports, api_venv))
        done = migrate.run(migrate.command)
        assert done.returncode == 0, done.stderr
        stack.push(ours(services["api"], ports, api_venv)).start()
        worker = stack.push(ours(services["worker"], ports, Path(sys.executable).parent)).start()

        key = {"Authorization": f"Bearer {containers.SECRETS['MODELKILN_ADMIN_KEY']}"}
        address = f"http://127.0.0.1:{ports['8000']}"
        api = httpx.Client(base_url=address, headers=key, timeout=600, trust_env=False)
        stack.enter_context(api)
        job = api.post("/v1/jobs", files={"model": linear.read_bytes()}).raise_for_status().json()
        job = api.get(f"/v1/jobs/{job['id']}", params={"wait": 500}).json()
        assert job["status"] == "succeeded", job
        assert api.get(f"/v1/jobs/{job['id']}/artifacts/model.engine").raise_for_status().content
        assert eventually(lambda: api.get("/v1/workers").json()["items"])[0]["confined"]
        for path in ("/metrics", "/openapi.json", "/login", "/v1/codes", f"/jobs/{job['id']}"):
            assert api.get(path, follow_redirects=True).status_code < 500, path
        anonymous = httpx.get(f"http://127.0.0.1:{ports['8333']}/modelkiln", trust_env=False)
        assert anonymous.status_code == 403

        def doctor(container, venv):
            done = container.run([venv / "modelkiln", "doctor", "--json"])
            assert done.returncode == 0, done.stdout + done.stderr
            return {
                found["check"]: found["status"] for found in json.loads(done.stdout)["findings"]
            }

        assert doctor(migrate, api_venv)["machine"] == "skipped"
        assert doctor(worker, Path(sys.executable).parent)["confinement"] == "ok"
        done = migrate.run([api_venv / "modelkiln", "backup", tmp_path / "backup"])
        assert "Jobs: 1. Files: 3 " in done.stdout, done.stderr
