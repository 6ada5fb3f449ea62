"""A new target takes its package, and one line outside it."""

import gzip
import json
import shutil
import subprocess

import pytest

from modelkiln.contracts.report import Report, TargetFile
from modelkiln.render import markdown, terminal
from tests.running import MODELKILN, ROOT, environment

ENTRY = '        TargetFacts("gzip", "Gzip", "model.gz", "the ONNX file, compressed"),\n'
PACKAGE = """
import gzip
from contextlib import nullcontext

from modelkiln.contracts.report import TargetFile
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.targets.base import Built, Target


class GzipTarget(Target):
    title = "gzip"

    def build(self, order):
        (file := order.folder / "model.gz").write_bytes(gzip.compress(order.onnx.read_bytes()))
        about = TargetFile(summary="model.gz opens with gunzip.", facts={"level": 9})
        return Built(file, None, [], {"target_file": about})

    def runner(self, built):
        file = built.file.with_name("unpacked.onnx")
        file.write_bytes(gzip.decompress(built.file.read_bytes()))
        return nullcontext(OnnxRuntimeRunner(file))


TARGET = GzipTarget
"""


def test_what_a_target_says_of_its_file_is_shown_and_is_left_out_of_other_reports():
    assert "target_file" not in Report().model_dump()
    report = Report(status="succeeded", target_file=TargetFile(summary="It opens with gunzip."))
    assert Report.model_validate_json(report.model_dump_json()) == report
    for text in (terminal.render(report), markdown.render(report)):
        assert "It opens with gunzip." in text


@pytest.mark.long
def test_a_package_and_an_entry_make_a_target(linear, tmp_path):
    copy = shutil.copytree(ROOT / "modelkiln", tmp_path / "source/modelkiln")
    (package := copy / "targets/gzip").mkdir()
    (package / "__init__.py").touch()
    (package / "target.py").write_text(PACKAGE)
    before, end, after = (facts := copy / "contracts/targets.py").read_text().rpartition("    )\n}")
    facts.write_text(before + ENTRY + end + after)

    command = [MODELKILN, "convert", linear, "--target", "gzip", "--out", out := tmp_path / "out"]
    shown = subprocess.check_output(command, env=environment() | {"PYTHONPATH": str(copy.parent)})

    report = json.loads((out / "report.json").read_text())
    assert [check["stage"] for check in report["checks"]] == ["verify", "validate"]
    assert report["target_file"]["facts"] == {"level": 9}
    assert b"model.gz opens with gunzip." in shown
    assert gzip.decompress((out / "model.gz").read_bytes()) == (out / "model.onnx").read_bytes()
