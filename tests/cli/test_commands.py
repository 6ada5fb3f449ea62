import json
import os
import pty
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from app.cli import main
from app.cli.summary import summary
from modelkiln import Report
from modelkiln.contracts import catalogue
from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.report import Finding
from tests.running import MODELKILN, environment


def run(*arguments, **options):
    command = [MODELKILN, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment(), **options)


def test_convert_writes_the_results_and_plain_lines(linear, tmp_path, tensorrt):
    for shadow in ("app", "workers", "torch"):
        (tmp_path / shadow).mkdir()
        (tmp_path / shadow / "__init__.py").write_text("raise SystemExit('imported from here')")
    result = run("convert", linear, "--input", "a:0:2x4:float32", "--out", "out", cwd=tmp_path)
    out = tmp_path / "out"
    report = json.loads((out / "report.json").read_text())
    assert (result.returncode, report["inputs"][0]["name"]) == (0, "a:0")
    assert [line.split()[0] for line in result.stderr.splitlines()] == [
        stage["name"] for stage in report["stages"]
    ]
    assert ("built and not run" in result.stdout) != report["engine"]["executed"]
    assert (out / "model.engine").stat().st_size == report["artifacts"][1]["bytes"]
    assert "agreed" in (out / "logs/verify.log").read_text()
    assert "Gemm" in (out / "dumps/export-1-onnx.txt").read_text()
    assert (out / "report.md").read_text().startswith("## modelkiln: the conversion succeeded\n")


def test_a_failure_exits_1_and_json_prints_only_the_report(linear, tmp_path):
    (tmp_path / "model.engine").write_text("mine")
    result = run(
        "convert", linear, "--input", "x:2x5", "--target", "onnx", "--out", tmp_path, "--json"
    )
    assert (result.returncode, result.stderr) == (1, "")
    assert json.loads(result.stdout)["failure"]["code"] == "model-rejects-input"
    assert (tmp_path / "model.engine").read_text() == "mine"
    assert "### Error `model-rejects-input`" in (tmp_path / "report.md").read_text()


def on_a_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    variables = environment() | {"TERM": "xterm", "NO_COLOR": ""} | variables
    with subprocess.Popen([MODELKILN, *arguments], stdout=theirs, stderr=theirs, env=variables):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal says that the other end has closed
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    return shown.decode()


@pytest.mark.long
def test_a_terminal_gets_live_progress_and_colour(linear, tmp_path):
    shown = on_a_terminal("convert", linear, "--target", "onnx", "--out", tmp_path)
    assert "loading torch" in shown
    assert "✓" in shown
    assert "\x1b[1mThe conversion succeeded.\x1b[0m" in shown


@pytest.mark.parametrize(
    ("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_a_terminal_gets_colour_unless_it_is_declined(variables, coloured):
    shown = on_a_terminal("explain", "weak-check", **variables)
    assert "Failing example" in shown
    assert ("\x1b[" in shown) is coloured


def test_explain_prints_the_page_and_imports_no_torch():
    code = (
        "import sys; from app.cli import main; main(['explain', 'timed-out']); "
        "print({'torch', 'numpy', 'onnx'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == catalogue.page("timed-out").markdown + "set()\n"


def test_explain_with_no_code_lists_them_all(capsys):
    assert main(["explain"]) == 0
    failures, warnings, _ = capsys.readouterr().out.split("\n\n")
    for listed, codes in ((failures, Code), (warnings, Caution)):
        rows = [line.split(maxsplit=1) for line in listed.splitlines()[1:]]
        assert rows == [[code, catalogue.page(code).summary] for code in codes]


def test_explain_names_the_nearest_code(capsys):
    assert main(["explain", "unsuported-operator\x1b[2J"]) == 2
    out, error = capsys.readouterr()
    assert "Did you mean unsupported-operator?" in error
    assert (out, "\x1b" in error) == ("", False)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["absent.pt", "--out", "o"], "cannot read absent.pt"),
        (["model.onnx", "--out", "o", "--input", "x:-1x3"], "NAME:SHAPE"),
        (["model.onnx", "--out", "o", "--input", "x:3:f32"], "inputs[0].dtype"),
        (["model.onnx", "--out", "o", "--spec", "spec.json"], "did you mean 'target'"),
        (["model.onnx", "--out", "o", "--target", "dlc", "--precision", "int8"], "takes fp32"),
        (["model.onnx", "--out", "."], "would overwrite"),
        (["model.onnx", "--out", "spec.json"], "cannot write"),
    ],
)
def test_a_wrong_call_exits_2_and_touches_nothing(linear, tmp_path, arguments, says):
    shutil.copy(linear, tmp_path / "model.onnx")
    (tmp_path / "spec.json").write_text('{"taget": "onnx"}')
    result = run("convert", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert says in result.stderr
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "spec.json"]


@pytest.mark.parametrize("name", ["DATABASE_URL", "BROKER_URL", "STORAGE_URL", "MAX_UPLOAD"])
def test_a_setting_that_cannot_be_honoured_stops_the_start(monkeypatch, capsys, name):
    monkeypatch.setenv(f"MODELKILN_{name}", "postgresql://me:private@db")
    assert main(["serve"]) == 2
    error = capsys.readouterr().err
    assert f"MODELKILN_{name}" in error
    assert "private" not in error


def test_a_port_in_use_is_one_clear_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--port", str(taken.getsockname()[1]), cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.endswith("Address already in use\n")


def test_text_from_a_model_cannot_steer_the_terminal(tmp_path):
    report = Report(warnings=[Finding(code="weak-check", summary="\x1b[2Jgone")])
    assert "\\x1b[2Jgone" in summary(report, tmp_path)


def test_the_service_and_the_worker_import_no_torch():
    code = (
        "import sys, app.cli.serve, workers.__main__; print({'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
