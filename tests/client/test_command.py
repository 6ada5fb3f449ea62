"""The modelkiln-client command, and the training example."""

import json
import os
import pty
import re
import runpy
import select
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import onnxruntime
import pytest
import torch
from modelkiln_client.cli import main
from modelkiln_client.progress import Progress

from modelkiln.results.downloaded import intact_job
from tests.running import KEY, ROOT, environment, eventually
from tests.small_transformers import saved

COMMAND = Path(sys.executable).with_name("modelkiln-client")


@pytest.fixture
def command(proxy, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("MODELKILN_KEY", KEY)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return main([*map(str, arguments), "--url", proxy.url]), *capsys.readouterr()

    return run


def test_convert_logs_a_line_for_each_step_and_prints_the_report(service, command, linear):
    Path("spec.json").write_text('{"labels": {"team": "vision"}}')
    flags = ["--input", "x:5x4", "--target", "onnx", "--label", "run=a=b", "--spec", "spec.json"]
    status, out, err = command("convert", linear, *flags)
    assert status == 0
    assert [line.split()[0] for line in err.splitlines()][:7] == [
        *("upload", "job", "queued", "inspect", "export", "optimize", "verify")
    ]
    assert "\r" not in err
    job = service.job(err.splitlines()[1].rpartition("/")[2])
    assert out == service.api.get(f"/v1/jobs/{job['id']}/report?format=text").text
    assert job["spec"]["labels"] == {"team": "vision", "run": "a=b"}
    assert onnxruntime.InferenceSession("out/model.onnx").get_inputs()[0].shape == [5, 4]


def test_a_download_is_a_folder_that_modelkiln_validate_takes(command, linear):
    flags = ["--target", "onnx", "--precision", "fp16", "--bundles", "device,triton"]
    assert command("convert", linear, *flags)[0] == 0
    report = intact_job(Path("out"))
    assert report.lowering.precision == "fp16"
    assert [item.name for item in report.artifacts] == ["model.onnx", "device.zip", "triton.zip"]


def test_a_failed_job_exits_with_1(command, linear):
    status, out, _ = command("convert", linear, "--input", "x:2x5", "--target", "onnx")
    assert (status, Path("out").exists()) == (1, False)
    assert "error[model-rejects-input]" in out


def test_the_parts_chain_by_the_jobs_id(command, linear, monkeypatch):
    monkeypatch.setenv("MODELKILN_KEY", "wrong")
    Path("key").write_text(f"{KEY}\n")
    flags = ["--key-file", "key", "--quiet"]
    job = command("submit", linear, "--target", "onnx", *flags)[1].strip()
    status, out, err = command("wait", job, "--json", *flags)
    assert (status, json.loads(out)["status"], err) == (0, "succeeded", "")
    assert command("download", job, *flags) == (0, "out/model.onnx\nout/report.json\n", "")
    assert command("cancel", job, *flags) == (0, "succeeded\n", "")


def test_other_errors_are_one_line(command, linear, running):
    Path("spec.yaml").write_text("target: onnx")
    for arguments, status, message in [
        (["wait", running, "--timeout", "0"], 1, "has not ended after 0 s"),
        (["wait", "0" * 24], 1, "There is no such job"),
        (["submit", linear, "--input", "x"], 1, "is not NAME:SHAPE"),
        (["submit", "missing.pt"], 2, "No such file"),
        (["submit", linear, "--spec", "spec.yaml", "--name", "a"], 2, "Only a spec in plain JSON"),
    ]:
        exited, out, err = command(*arguments, "--quiet")
        assert (exited, out, err.count("\n"), message in err) == (status, "", 1, True), err


@pytest.mark.parametrize(("flag", "form"), [("--axis", "NAME=MIN:MAX"), ("--label", "KEY=VALUE")])
def test_a_flag_without_its_equals_sign_is_shown_its_own_form(flag, form, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["submit", "model.pt", flag, "batch:1:8"])
    assert capsys.readouterr().err.endswith(f"argument {flag}: write it as {form}\n")


def test_what_a_model_prints_stays_text(command, proxy, done):
    log = json.dumps({"stage": "inspect", "text": "\x1b]0;title\x07\n"})
    event = f"id: 1\nevent: log\ndata: {log}\n\n".encode()
    proxy.spoil("/events", change=lambda body: event + body)
    err = command("wait", done, "--logs")[2]
    assert err.splitlines()[0] == r"inspect   | \x1b]0;title\x07"


def test_a_terminal_gets_a_bar_that_fits_and_is_cleared(service, running):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 44))
    env, shown = environment(url=service.url, key=KEY) | {"TERM": "xterm"}, bytearray()

    def read():
        if select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return shown

    arguments = [COMMAND, "wait", running]
    with subprocess.Popen(arguments, env=env, stderr=theirs, stdout=subprocess.PIPE) as process:
        os.close(theirs)
        try:
            eventually(lambda: b" insp" in read())
        finally:
            service.api.post(f"/v1/jobs/{running}/cancel")
        with suppress(OSError):  # how Linux reports the terminal's end
            while chunk := os.read(ours, 4096):
                shown.extend(chunk)
        assert b"ancelled" in process.stdout.read()
    os.close(ours)
    assert process.returncode == 1
    frames = shown.decode().split("\r")
    assert max(len(frame) for frame in frames if frame.startswith(f"[{'-' * 24}]   0% ")) == 43
    assert frames[-2:] == [" " * 43, ""]


def test_the_bar_fills_as_the_stages_end(client, done, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with os.fdopen(theirs, "w") as terminal, Progress(terminal) as progress:
        client.wait(done, on_event=progress.on_event)
        terminal.write("END\n")
        shown = b""
        while b"END" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    bars = re.findall(r"\[(#*)-*\] +(\d+)% \S+ (\w+)", shown.decode())
    assert {("#" * 4, "17", "inspect"), ("#" * 16, "67", "verify")} <= set(bars)


def test_sigterm_in_a_download_leaves_no_part(proxy, done, tmp_path):
    proxy.spoil("/artifacts", cut=20, stall=True)
    arguments, env = [COMMAND, "download", done], environment(url=proxy.url, key=KEY)
    with subprocess.Popen([*arguments, "--out", tmp_path], env=env) as process:
        eventually(lambda: proxy.sent("/artifacts", "Range"))
        assert [path.suffix for path in tmp_path.iterdir()] == [".part"]
        process.terminate()
    assert (process.returncode, list(tmp_path.iterdir())) == (143, [])


def test_converting_a_file_imports_no_torch_or_numpy(service, linear, tmp_path):
    program = (
        "import sys, modelkiln_client.cli\n"
        "modelkiln_client.convert(sys.argv[1], spec={'target': 'onnx'})\n"
        "print(sorted({'torch', 'numpy', 'modelkiln', 'pydantic'} & set(sys.modules)))"
    )
    env = environment(url=service.url, key=KEY)
    out = subprocess.check_output([sys.executable, "-c", program, linear], env=env, cwd=tmp_path)
    assert (out, (tmp_path / "out/model.onnx").exists()) == (b"[]\n", True)


@pytest.mark.long
def test_the_training_example_ends_with_an_engine_of_its_best_checkpoint(
    service, tensorrt, tmp_path
):
    arguments = [sys.executable, ROOT / "examples/train.py", "--url", service.url, "--epochs", "2"]
    env = environment(key=KEY) | {"OMP_NUM_THREADS": "1"}
    ran = subprocess.run(arguments, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("Saved out/train/model.engine") == 2
    out = tmp_path / "out/train"
    report = json.loads((out / "report.json").read_text())
    sizes = {item["name"]: item["bytes"] for item in report["artifacts"]}
    assert (out / "model.engine").stat().st_size == sizes["model.engine"] > 10_000
    assert ("built and not run" in ran.stderr) != report["engine"]["executed"]

    example = runpy.run_path(ROOT / "examples/stripes.py")
    model, (images, labels) = example["Classifier"]().eval(), example["stripes"](64)
    model.load_state_dict(torch.load(out / "best.pth"))
    [logits] = onnxruntime.InferenceSession(out / "model.onnx").run(None, {"image": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(images), rtol=1e-3, atol=1e-4)
    assert (logits.argmax(1) == labels.numpy()).mean() > 0.9


@pytest.mark.long
def test_a_hugging_face_folder_is_sent_without_its_other_files(service, command):
    (saved("BertModel", Path("bert")) / "pytorch_model.bin").write_bytes(bytes(2**20))
    status, _, err = command("convert", "bert", "--axis", "sequence_length=2:9", "--target", "onnx")
    assert status == 0, err
    job = service.job(re.search(r"/jobs/(\w+)", err)[1])
    assert service.api.get(f"/v1/uploads/{job['upload_id']}").json()["bytes"] < 2**20
    assert job["report"]["inputs"][0]["max_shape"][1] == 9
