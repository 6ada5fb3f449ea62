"""modelkiln-client, installed alone in a fresh environment, which has no torch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import KEY, ROOT, environment

pytestmark = pytest.mark.long

PROGRAM = """
import importlib.util, pathlib, sys
import modelkiln_client as kiln

assert not any(map(importlib.util.find_spec, ["torch", "numpy", "modelkiln"]))
assert pathlib.Path(kiln.__file__).with_name("py.typed").exists()
print(kiln.convert(sys.argv[1], out="library").engine)
try:
    kiln.convert(sys.argv[1], spec={"inputs": ["x:2x5"]})
except kiln.ConversionFailed as error:
    print(error.code)
try:
    kiln.convert(object())
except TypeError as error:
    print(error)
"""


def python(version):
    """pyenv's shims exist for versions that they will not run, so its own folders come first."""
    found = [*Path.home().glob(f".pyenv/versions/{version}.*/bin/python")]
    for program in filter(None, [*found, shutil.which(f"python{version}")]):
        if subprocess.run([program, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return program
    pytest.skip(f"Python {version} is not installed.")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT / "client"], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(
    ("version", "pins"), [(None, []), ("3.8", ["httpx==0.24.0"]), ("3.13", [])], ids=str
)
def test_it_installs_and_converts_with_no_torch(
    service, tensorrt, linear, wheel, tmp_path, version, pins
):
    base = python(version) if version else sys.executable
    subprocess.run([base, "-m", "venv", tmp_path / "venv"], check=True)
    tools = tmp_path / "venv/bin"
    subprocess.run([tools / "pip", "install", "--quiet", wheel, *pins], check=True)
    assert "\nRequires: httpx\n" in subprocess.check_output(
        [tools / "pip", "show", "modelkiln-client"], text=True
    )

    def run(*command):
        env = environment(url=service.url, key=KEY)
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    library = run(tools / "python", "-I", "-c", PROGRAM, linear)
    assert library.stdout.splitlines() == [
        "library/model.engine",
        "model-rejects-input",
        "The model must be a path or a torch module, not object.",
    ], library.stderr

    good = run(tools / "modelkiln-client", "convert", linear, "--json")
    assert good.returncode == 0, good.stderr
    sizes = {item["name"]: item["bytes"] for item in json.loads(good.stdout)["artifacts"]}
    assert (tmp_path / "out/model.engine").stat().st_size == sizes["model.engine"] > 0

    bad = run(tools / "modelkiln-client", "convert", linear, "--input", "x:2x5")
    assert (bad.returncode, "error[model-rejects-input]" in bad.stdout) == (1, True)
