import json
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import pytest

from tests.running import KEY, ROOT, Service, environment

CORPUS = ROOT / "tests/corpus"


def script(name, *arguments):
    command = [sys.executable, CORPUS / name, *arguments]
    return subprocess.check_output(command, env=environment(admin_key=KEY), text=True)


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A service with the default limits."""
    with Service(tmp_path_factory.mktemp("roomy")) as service:
        yield service


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Gives the folder of a set's saved models, which tests share."""

    @cache
    def build(folder, *names):
        if not any((CORPUS / folder).glob("*.py")):
            return CORPUS / folder  # its models are saved already
        models = tmp_path_factory.mktemp("models")
        script("build.py", models, *names, "--cases", CORPUS / folder)
        return models

    return build


@pytest.fixture
def replayed(roomy, tmp_path, tensorrt):
    """Sends a folder of recorded cases through the service, and counts each verdict."""

    def replay(folder):
        models, results = tmp_path / "models", tmp_path / "results"
        script("recording.py", CORPUS / folder, models)
        script("run.py", roomy.url, models, results)
        *lines, tally = script("replay.py", models, results).splitlines()
        print(*lines, tally, sep="\n")
        return json.loads(tally)

    return replay


@pytest.fixture
def judged(roomy, tmp_path, tensorrt):
    """Sends a folder through the service, and gives the models of each verdict."""

    def judge(models, target="tensorrt", repairs="all", release=None):
        results = tmp_path / "results"
        flags = ["--target", target, "--repairs", repairs]
        flags += ["--tensorrt-release", release] if release else []
        script("run.py", roomy.url, models, results, *flags)
        *lines, tally = script("judge.py", models, results, "--target", target).splitlines()
        print(*lines, tally, sep="\n")
        verdicts = {line.split()[1]: line.split()[0] for line in lines}
        for name in verdicts:
            report = json.loads((results / name / "report.json").read_text())
            assert report["status"] == "succeeded" or report["failure"]["hints"]
            assert report["status"] == "succeeded" or report["failure"]["code"] != "unclassified"
        assert "WRONG" not in verdicts.values()
        if release or target != "onnx":  # in plain ONNX, a result's rank may follow the input
            assert not any(verdicts[n] == "converted" for n in verdicts if "impossible" in n)
        kinds = ("converted", "explained", "refused")
        return SimpleNamespace(**{k: {n for n in verdicts if verdicts[n] == k} for k in kinds})

    return judge
