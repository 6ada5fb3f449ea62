"""A new target takes its package, and one line outside it."""

import gzip
import json
import shutil
import subprocess

import pytest

from tests.running import MODELKILN, ROOT, environment

ENTRY = '        TargetFacts("gzip", "Gzip", "model.gz", "the ONNX file, compressed"),\n'
PACKAGE = """
import gzip
from contextlib import nullcontext

from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.targets.base import Built, Target


class GzipTarget(Target):
    title = "gzip"

    def build(self, order):
        (file := order.folder / "model.gz").write_bytes(gzip.compress(order.onnx.read_bytes()))
        return Built(file, None, [])

    def runner(self, built):
        file = built.file.with_name("unpacked.onnx")
        file.write_bytes(gzip.decompress(built.file.read_bytes()))
        return nullcontext(OnnxRuntimeRunner(file))


TARGET = GzipTarget
"""


@pytest.mark.long
def test_a_package_and_an_entry_make_a_target(linear, tmp_path):
    copy = shutil.copytree(ROOT / "modelkiln", tmp_path / "source/modelkiln")
    (package := copy / "targets/gzip").mkdir()
    (package / "__init__.py").touch()
    (package / "target.py").write_text(PACKAGE)
    before, end, after = (facts := copy / "contracts/targets.py").read_text().rpartition("    )\n}")
    facts.write_text(before + ENTRY + end + after)

    command = [MODELKILN, "convert", linear, "--target", "gzip", "--out", out := tmp_path / "out"]
    subprocess.check_call(command, env=environment() | {"PYTHONPATH": str(copy.parent)})

    report = json.loads((out / "report.json").read_text())
    assert [check["stage"] for check in report["checks"]] == ["verify", "validate"]
    assert gzip.decompress((out / "model.gz").read_bytes()) == (out / "model.onnx").read_bytes()
