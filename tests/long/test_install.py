"""modelkiln[rtx], installed outside the checkout. The git URL installs the last commit."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.running import ROOT, Service, environment

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    venv = tmp_path_factory.mktemp("install") / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    yield venv / "bin"
    shutil.rmtree(venv)


def from_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return f"{next(folder.glob('*.whl'))}[rtx]"


def from_git(_folder):
    return f"modelkiln[rtx] @ git+file://localhost{ROOT}"  # older pips need a host


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_convert_and_serve_work_beside_another_app_package(tools, tmp_path, linear, requirement):
    subprocess.run([tools / "pip", "uninstall", "--yes", "--quiet", "modelkiln"], check=True)
    subprocess.run([tools / "pip", "install", "--quiet", requirement(tmp_path)], check=True)
    for shadow in ("app", "workers", "migrations"):
        (tmp_path / shadow).mkdir()
        (tmp_path / shadow / "__init__.py").write_text("raise SystemExit('imported from here')")

    command = [tools / "modelkiln", "convert", linear, "--out", "out", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment()))
    assert report["engine"]["runtime"] == "tensorrt-rtx"
    with Service(tmp_path, program=tools / "modelkiln", cwd=tmp_path) as service:
        assert service.convert(linear)["report"]["engine"] == report["engine"]
