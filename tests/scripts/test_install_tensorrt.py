"""The installer chooses TensorRT by the driver. pip is not run."""

import os
import subprocess
import tempfile
import venv
from functools import partial
from pathlib import Path

import pytest

from scripts import install_tensorrt, requirements
from tests.running import ROOT
from tests.targets.tensorrt import classic
from tests.targets.tensorrt.classic import Driver

OF_CUDA_13 = ["tensorrt", "tensorrt-cu13", "tensorrt-cu13-libs"]


def calls_of_pip(*versions, failing="", installed=OF_CUDA_13):
    """Gives the last run's exit status, what it removes first, and each TensorRT that it tries."""
    os.chdir(ROOT)
    install_tensorrt.pip = lambda *words: calls.append(words) or failing not in words
    install_tensorrt.imports = lambda module: True
    install_tensorrt.wheels = lambda: installed
    with tempfile.TemporaryDirectory() as folder:
        install_tensorrt.REMEMBERED = Path(folder, "version")
        for version in versions:
            calls = []
            os.environ.pop("TENSORRT_VERSION", None)
            os.environ |= {} if version is None else {"TENSORRT_VERSION": version}
            status = install_tensorrt.main()
    removed = next(([*words[2:]] for words in calls if words[0] == "uninstall"), [])
    return status, removed, [words[3] for words in calls if words[0] == "install"]


@pytest.mark.parametrize(
    ("facts", "version", "wanted"),
    [
        ({}, "", "tensorrt>=10,<12"),
        ({"fails": {"cuInit": 803}}, "", "tensorrt>=10,<12"),
        ({"cuda": 12040}, "", "tensorrt-cu12>=10,<12"),
        ({"cuda": 12040}, "10.9", "tensorrt-cu12>=10,<12,==10.9.*"),
        ({"sm": 70}, "", "tensorrt-cu12>=10,<12,==10.4.*"),
        ({"cuda": 12000}, "", "tensorrt-rtx-cu12>=1.7,<2"),
        ({"sm": 61}, "", "tensorrt-rtx>=1.7,<2"),
    ],
)
def test_the_wheels_suit_the_driver_and_others_are_removed_first(facts, version, wanted):
    status, removed, tried = classic.run(None, calls_of_pip, version, driver=Driver(**facts))
    assert (status, tried) == (None, [wanted])
    assert removed == ([] if wanted.startswith("tensorrt>") else OF_CUDA_13)


def test_rtx_takes_the_place_of_a_tensorrt_that_does_not_install_unless_a_version_was_named():
    _, _, tried = classic.run(None, partial(calls_of_pip, failing="tensorrt>=10,<12"), "")
    assert tried == ["tensorrt>=10,<12", "tensorrt-rtx>=1.7,<2"]
    status, _, tried = classic.run(
        None, partial(calls_of_pip, failing="tensorrt>=10,<12,==10.9.*"), "10.9"
    )
    assert (status, len(tried)) == (1, 1)


def test_a_tensorrt_that_is_there_stays_with_no_gpu_in_sight_or_no_replacement():
    hidden = Driver(fails={"cuInit": 100})
    assert classic.run(None, calls_of_pip, "", driver=hidden) == (None, [], [])
    fresh = classic.run(None, partial(calls_of_pip, installed=[]), "", driver=hidden)
    assert fresh == (None, [], ["tensorrt-rtx>=1.7,<2"])
    offline = partial(calls_of_pip, failing="wheel")
    assert classic.run(None, offline, "", driver=Driver(cuda=12040)) == (None, [], [])
    assert not any(map(install_tensorrt.WHEEL.fullmatch, ("tensorrt-llm", "tensorrt-lean")))


def test_a_version_is_remembered_until_it_is_set_to_nothing():
    assert classic.run(None, calls_of_pip, "10.9", None)[2] == ["tensorrt>=10,<12,==10.9.*"]
    assert classic.run(None, calls_of_pip, "10.9", "", None)[2] == ["tensorrt>=10,<12"]


@pytest.mark.parametrize("extra", ["tensorrt", "tensorrt-cu12", "rtx", "rtx-cu12", "jetpack"])
def test_each_package_of_an_extra_is_pinned(extra, monkeypatch):
    monkeypatch.chdir(ROOT)
    pinned = {requirements.name_of(pin).replace("_", "-") for pin in requirements.constraints(None)}
    assert set(map(requirements.name_of, requirements.of_extra(extra, None))) <= pinned


@pytest.mark.parametrize("is_for_this_python", [True, False])
def test_a_jetson_keeps_jetpacks_tensorrt_and_the_environment_sees_only_that(
    is_for_this_python, tmp_path
):
    venv.create(tmp_path / "venv", symlinks=True)
    python = next((tmp_path / "venv/lib").iterdir()).name if is_for_this_python else "python3.10"
    for name in ("tensorrt", "other"):
        (package := tmp_path / "lib" / python / "dist-packages" / name).mkdir(parents=True)
        (package / "__init__.py").touch()
    code = f"""import importlib.util, pathlib, site, sys, types
sys.modules["modelkiln"] = types.ModuleType("modelkiln")  # whose dependencies are not here
sys.modules["modelkiln"].__path__ = ["modelkiln"]
from scripts import install_tensorrt as it
it.SYSTEM, it.driver.is_jetson = pathlib.Path({str(tmp_path / "lib")!r}), lambda: True
it.pip = lambda *words: print(*words[3:])
it.main()
site.main()
print(*(name for name in ("tensorrt", "other") if importlib.util.find_spec(name)))"""
    command = [tmp_path / "venv/bin/python", "-c", code]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    installed, *_, seen = done.stdout.splitlines()
    assert (installed, seen) == ("polygraphy>=0.53", "tensorrt" * is_for_this_python)
    assert ("is for python3.10" in done.stderr) != is_for_this_python
