"""The container files. tests/long/test_compose.py runs the whole stack from them."""

import json
import os
import re
import subprocess
import sys
import time
import tomllib

import pytest
from packaging.requirements import Requirement

from app.cli.arguments import parser
from app.settings import Settings
from tests import containers
from tests.running import MODELKILN, ROOT
from tests.servers import free_port
from workers.presence import ALIVE_FILE


@pytest.fixture(scope="module")
def services(need):
    return containers.services(need("docker-compose"), "--profile", "gpu")


@pytest.fixture(scope="module")
def ours(services):
    return {name: service for name, service in services.items() if "build" in service}


def is_healthy(target, **environment):
    _python, *arguments = containers.stages()[target].last("HEALTHCHECK")
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
    return done.returncode == 0


def requirements(*arguments, **variables):
    command = [sys.executable, "scripts/requirements.py", *arguments]
    return subprocess.check_output(command, cwd=ROOT, text=True, env=variables).splitlines()


def test_hadolint_finds_nothing():
    command = [MODELKILN.with_name("hadolint"), "--failure-threshold=style", "Dockerfile"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("target", ["api", "worker"])
def test_an_image_does_not_run_as_root(target):
    assert int(containers.stages()[target].all("USER")[-1]) > 0


def test_a_build_sees_what_it_copies_and_nothing_else():
    first, *rules = re.findall(r"(?m)^[^#].*", (ROOT / ".dockerignore").read_text())
    copies = [line.split() for stage in containers.stages().values() for line in stage.all("COPY")]
    copied = {source for words in copies if "--from" not in words[0] for source in words[:-1]}
    assert (first, {rule[1:] for rule in rules if rule.startswith("!")}) == ("*", copied)


def test_the_worker_gets_every_dependency_and_the_api_none_that_touches_a_model():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    everything = project["dependencies"] + project["optional-dependencies"]["rtx"]
    assert set(requirements("worker", "rtx")) >= set(everything)
    api = "\n".join(requirements("api"))
    assert "fastapi" in api
    assert not re.search("torch|onnx|numpy", api)


def test_a_worker_takes_the_tensorrt_of_its_triton(services):
    assert services["gpu-worker"]["build"]["args"].keys() == {"TENSORRT", "TENSORRT_VERSION"}
    lines = requirements("worker", "tensorrt-cu12", TENSORRT_VERSION="10.3.0.26")
    [wanted] = (Requirement(line) for line in lines if line.startswith("tensorrt"))
    assert wanted.name == "tensorrt-cu12"
    assert list(wanted.specifier.filter(["10.3.0", "10.4.0", "11.4.0.106"])) == ["10.3.0"]
    pins, freed = requirements("constraints"), requirements("constraints", TENSORRT_VERSION="10.3")
    assert {line[:8] for line in {*pins} - {*freed}} == {"tensorrt"}


@pytest.mark.parametrize("secret", containers.SECRETS)
def test_no_secret_has_a_default(need, secret):
    others = {name: value for name, value in containers.SECRETS.items() if name != secret}
    done = containers.compose(need("docker-compose"), **others)
    assert done.returncode != 0
    assert secret in done.stderr


def test_only_the_api_is_published_and_only_it_has_the_admin_key(services):
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    assert [port["host_ip"] for port in services["api"]["ports"]] == ["127.0.0.1"]
    key = containers.SECRETS["MODELKILN_ADMIN_KEY"]
    assert [name for name, service in services.items() if key in str(service)] == ["api"]


def test_only_the_gpu_profile_reserves_a_gpu(need, services):
    [device] = services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])
    assert "nvidia" not in str(containers.services(need("docker-compose")))


def test_our_services_have_no_privileges_and_keep_the_default_profile(ours):
    for service in ours.values():
        assert service["cap_drop"] == ["ALL"]
        assert service["security_opt"] == ["no-new-privileges:true"]
        assert not service.keys() & {"privileged", "cap_add", "user"}


def test_each_command_and_setting_is_one_that_modelkiln_takes(ours, monkeypatch):
    assert len(ours) == 4
    for service in ours.values():
        (_, *arguments), environment = containers.process_of(service)
        parser().parse_args(arguments)
        for name, value in environment.items():
            if name.startswith("MODELKILN_"):
                assert name.removeprefix("MODELKILN_").lower() in Settings.model_fields
                monkeypatch.setenv(name, value)
        assert Settings().storage_url


def test_each_variable_of_the_example_is_used():
    listed = re.findall(r"(?m)^#?(\w+)=", (ROOT / ".env.example").read_text())
    assert set(listed) == set(re.findall(r"\$\{(\w+)", (ROOT / "docker-compose.yml").read_text()))


def test_the_apis_health_check_asks_the_api(service):
    assert is_healthy("api", MODELKILN_PORT=str(service.api.base_url.port))
    assert not is_healthy("api", MODELKILN_PORT=str(free_port()))


def test_a_worker_is_healthy_while_it_touches_its_file(tmp_path):
    assert not is_healthy("worker", MODELKILN_DATA_DIR=tmp_path)
    (tmp_path / ALIVE_FILE).touch()
    assert is_healthy("worker", MODELKILN_DATA_DIR=tmp_path)
    os.utime(tmp_path / ALIVE_FILE, (time.time() - 60,) * 2)
    assert not is_healthy("worker", MODELKILN_DATA_DIR=tmp_path)
    assert is_healthy("worker", MODELKILN_DATA_DIR=tmp_path, MODELKILN_LEASE_SECONDS="600")


def test_the_api_trusts_a_proxy_on_its_own_network_alone(need, services):
    done = containers.compose(need("docker-compose"), **containers.SECRETS)
    [own] = json.loads(done.stdout)["networks"]["default"]["ipam"]["config"]
    assert services["api"]["environment"]["FORWARDED_ALLOW_IPS"] == own["subnet"]


def test_a_private_authority_and_a_proxy_reach_each_of_our_services(need):
    given = {"CA_FILE": "/etc/ssl/company.pem", "OUTGOING_PROXY": "http://proxy.test:3128"}
    found = containers.services(need("docker-compose"), "--profile", "gpu", **given)
    for service in (service for service in found.values() if "build" in service):
        [mounted], settings = service["volumes"], service["environment"]
        assert (mounted["source"], mounted["target"]) == (
            given["CA_FILE"],
            settings["MODELKILN_CA_FILE"],
        )
        assert (settings["HTTPS_PROXY"], settings["NO_PROXY"]) == (
            given["OUTGOING_PROXY"],
            "storage,",
        )
