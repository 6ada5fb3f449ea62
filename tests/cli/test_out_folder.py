"""What `convert` and the library do to a folder that already holds files."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from modelkiln_client import downloading
from modelkiln_client.values import Job

from app.cli import main
from app.cli.attachments import Attachments
from modelkiln import Report, Spec
from modelkiln.results.destination import Destination
from tests import making
from tests.running import MODELKILN, environment, eventually

ONNX = Spec(target="onnx")
WRONG = ("--input", "x:2x5")
LATIN = os.fsdecode(b"caf\xe9")


def files_in(folder):
    found = (path for path in folder.rglob("*") if not path.is_dir() or not any(path.iterdir()))
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in found}


def sharing(patch, converter):
    for name in ("convert", "inspect", "validate"):
        module = import_module(f"app.cli.{name}")
        patch.setattr(module, "Converter", lambda *_, **__: nullcontext(converter))


@pytest.fixture
def command(converter, monkeypatch, capsys):
    """Runs in this process, on the shared warm parent. Gives the status and the last error."""
    sharing(monkeypatch, converter)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr().err.splitlines()[-1:])

    return run


@pytest.fixture
def into(command, linear):
    def run(out, *flags, model=linear):
        return command("convert", model, "--target", "onnx", "--out", out, *flags)

    return run


@pytest.fixture(scope="module")
def first_result(converter, linear, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        sharing(patch, converter)
        assert main(["convert", str(linear), "--target", "onnx", "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def out(first_result, tmp_path):
    return shutil.copytree(first_result, tmp_path / "out")


@pytest.fixture(scope="module")
def megabyte(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "megabyte.pt"
    return making.traced(torch.nn.Linear(512, 512).eval(), path, torch.zeros(1, 512))


def without_hashes(out):
    """As a release that had no `attachments` left it."""
    report, file = json.loads((out / "report.json").read_text()), out / "report.json"
    report.pop("attachments", None)
    file.write_text(json.dumps(report))


@pytest.mark.parametrize(
    "name",
    ["model.onnx", "report.json", "report.md", "logs/verify.log", "dumps/export-1-onnx.txt"],
)
@pytest.mark.parametrize("form", ["edited", "link", "folder", "unlisted"])
def test_a_users_file_is_named_before_the_work(into, out, tmp_path, name, form, monkeypatch):
    monkeypatch.setattr("app.cli.convert.Converter", None)
    kept = (out / name).rename(tmp_path / "kept")
    if form == "link":
        (out / name).symlink_to(kept)
    elif form == "folder":
        (out / name).mkdir()
    else:
        if form == "unlisted":
            shutil.rmtree(out)
            (out / name).parent.mkdir(parents=True)
        (out / name).write_text('{"mine": true}')
    before = files_in(out)
    status, said = into(out)
    assert (status, str(out / name) in said, files_in(out)) == (2, True, before)


def test_logs_are_not_written_through_a_link(into, out, tmp_path):
    (out / "logs").symlink_to((out / "logs").rename(tmp_path / "elsewhere"))
    status, said = into(out)
    assert (status, f"{out}/logs (which is not a plain folder)" in said) == (2, True)


@pytest.mark.parametrize("has_hashes", [True, False])
def test_an_earlier_result_goes_and_the_users_files_stay(into, out, has_hashes):
    if not has_hashes:
        without_hashes(out)
    names = ["model.engine", "state.npz", "model.onnx.data", "logs/a.log", "dumps/export-1-a.txt"]
    for name in names:
        (out / name).write_text("mine")
    assert into(out, *WRONG)[0] == 1
    listed = [item["name"] for item in json.loads((out / "report.json").read_text())["attachments"]]
    assert sorted(files_in(out)) == sorted([*names, *listed, "report.json"])
    assert "logs/verify.log" not in listed
    assert {(out / name).read_text() for name in names} == {"mine"}


def test_a_log_with_no_hash_is_the_users_once_it_is_newer_than_the_report(into, out):
    without_hashes(out)
    later = (out / "report.json").stat().st_mtime + 1
    os.utime(out / "logs/verify.log", (later, later))
    status, said = into(out)
    assert (status, "logs/verify.log" in said, "report.md" in said) == (2, True, False)


def test_an_earlier_artifact_that_the_job_reads_is_kept(into, out, tmp_path):
    (link := tmp_path / "link.onnx").symlink_to(out / "model.onnx")
    status, said = into(out, model=link)
    assert (status, "model.onnx (which this job reads)" in said) == (2, True)

    model = onnx.load(out / "model.onnx")
    weights = {"location": "model.onnx.data", "size_threshold": 0}
    onnx.save(model, out / "mine.onnx", save_as_external_data=True, **weights)
    np.savez(out / "checks.npz", input=np.ones((2, 4), np.float32))
    report = Report.model_validate_json((out / "report.json").read_text())
    read = ["model.onnx.data", "checks.npz"]
    report.artifacts.extend(report.artifacts[0].of(out / name) for name in read)
    (out / "report.json").write_text(report.model_dump_json())
    before = [(out / name).read_bytes() for name in read]
    assert into(out, "--samples", out / "checks.npz", model=out / "mine.onnx")[0] == 0
    assert [(out / name).read_bytes() for name in read] == before


def test_a_file_that_appears_during_the_job_costs_neither_it_nor_the_result(
    converter, linear, tmp_path
):
    with pytest.raises(ValueError, match="the new result is in") as raised:
        converter.convert(
            linear, tmp_path, ONNX, on_event=lambda _: (tmp_path / "model.onnx").touch()
        )
    aside = Path(str(raised.value).rpartition(" is in ")[2])
    assert sorted(files_in(aside)) == ["model.onnx", "report.json"]
    assert (tmp_path / "model.onnx").read_bytes() == b""


def test_an_interrupt_or_a_cancellation_keeps_the_earlier_result(converter, linear, out):
    def interrupt(_):
        raise KeyboardInterrupt

    before, cancel = files_in(out), threading.Event()
    with pytest.raises(KeyboardInterrupt):
        converter.convert(linear, out, ONNX, on_event=interrupt)
    report = converter.convert(linear, out, ONNX, on_event=lambda _: cancel.set(), cancel=cancel)
    assert (report.status, report.artifacts, files_in(out)) == ("cancelled", [], before)


SWAP = """
import os, shutil, sys
from pathlib import Path
from modelkiln import Report, Spec
from modelkiln.contracts.report import Artifact
from modelkiln.results.destination import Destination

def stop(event, arguments):
    global left
    if event in ("os.rename", "os.remove") and (left := left - 1) == 0:
        os.kill(os.getpid(), int(sys.argv[2]))

sys.excepthook = lambda *_: os._exit(1)
first, left, step, ended = Path(sys.argv[1]), 0, 0, 1
while ended:
    out = shutil.copytree(first, first.with_name(f"stopped-{(step := step + 1)}"))
    if not os.fork():
        destination = Destination(out, Path(sys.executable), Spec())
        with destination.staging() as staged:
            files = [staged / "model.onnx", staged / "model.engine"]
            [file.write_text("new") for file in files]
            left = step
            sys.addaudithook(stop)
            destination.deliver(staged, Report(artifacts=list(map(Artifact.of, files))))
            left = 0
        os._exit(0)
    ended = os.wait()[1]
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_swap_may_be_stopped_at_each_step(out, number):
    (out / "logs/mine.log").write_text("mine")
    subprocess.run([sys.executable, "-c", SWAP, out, str(number)], check=True, capture_output=True)
    stopped = list(out.parent.glob("stopped-*"))
    assert len(stopped) > 8
    for folder in stopped:
        left = files_in(folder)
        if number == signal.SIGINT or ("report.json" in left and left["model.onnx"] == b"new"):
            assert (left["model.onnx"], left["model.engine"]) == (b"new", b"new")
            assert b"model.engine" in left["report.json"]
        twin = shutil.copytree(folder, folder.with_name(f"client-{folder.name}"))
        with (destination := Destination(folder, Path(sys.executable), ONNX)).staging() as staged:
            destination.deliver(staged, Report())
        assert sorted(files_in(folder)) == ["logs/mine.log", "report.json"]
        download_a_failure(twin)
        shown = [name for name in sorted(files_in(twin)) if not name.startswith(".modelkiln-work")]
        assert shown == ["logs/mine.log", "report.json"]


def download_a_failure(folder):
    job = Job("id", "failed", "name", Report().model_dump(mode="json"), ())
    downloading.download(None, job, downloading.Destination(folder), None, None)


@pytest.mark.parametrize("has_hashes", [True, False])
def test_the_command_the_client_and_the_library_replace_each_other(
    into, converter, linear, out, has_hashes
):
    if not has_hashes:
        without_hashes(out)
    download_a_failure(out)
    assert list(files_in(out)) == ["report.json"]
    report = converter.convert(linear, out, ONNX)
    assert Report.model_validate_json((out / "report.json").read_text()) == report
    (out / "report.json").write_text(report.model_dump_json())
    assert into(out)[0] == 0


def test_two_runs_at_once_leave_one_whole_result(converter, linear, megabyte, out):
    with ThreadPoolExecutor() as threads:
        reports = list(threads.map(lambda m: converter.convert(m, out, ONNX), (linear, megabyte)))
    last = Report.model_validate_json((out / "report.json").read_text())
    assert last in reports
    assert last.artifacts == [last.artifacts[0].of(out / "model.onnx")]
    assert sorted(files_in(out)) == ["model.onnx", "report.json"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_command_keeps_the_result_and_its_work_is_swept(into, endless, out, number):
    before = files_in(out)
    arguments = [MODELKILN, "convert", endless, "--input", "x:2x4", "--out", out]
    with subprocess.Popen(arguments, env=environment()) as process:
        try:
            eventually(lambda: list(out.glob(".modelkiln-*/")))
        finally:
            process.send_signal(number)
    if number == signal.SIGTERM:
        assert (process.returncode, files_in(out)) == (143, before)
    else:
        assert before.items() <= files_in(out).items()
        assert (into(out)[0], list(out.glob(".*"))) == (0, [])


def test_a_rebuild_replaces_no_file_of_the_job_and_no_link(converter, command, out):
    with pytest.raises(ValueError, match="the job's own files"):
        converter.validate(out, rebuild=out / "model.onnx")
    (out / "link.engine").symlink_to(out / "elsewhere")
    for name in ("report.md", "link.engine"):
        status, said = command("validate", out, "--rebuild", out / name)
        assert (status, name in said) == (2, True)


def names_the_disk(ending, folder):
    return ending[0] == 2 and f"the disk that holds {folder} is full" in ending[1]


def leave(folder, kilobytes):
    found = os.statvfs(folder)
    (folder / "filler").write_bytes(bytes(found.f_bavail * found.f_frsize - 1024 * kilobytes))


@pytest.mark.parametrize(
    ("kilobytes", "target"), [(0, "onnx"), (500, "onnx"), (1500, "onnx"), (2600, "tensorrt")]
)
def test_a_full_disk_is_named_and_keeps_the_earlier_result(
    into, first_result, megabyte, small_disk, tmp_path, tensorrt, kilobytes, target
):
    out = shutil.copytree(first_result, small_disk[0] / "out")
    with tarfile.open(packed := tmp_path / "model.tar", "w") as archive:
        archive.add(megabyte, "model.pt")
    leave(small_disk[0], kilobytes)
    assert names_the_disk(into(out, "--target", target, model=packed), out)
    assert files_in(out) == files_in(first_result)


def test_a_dump_that_fills_the_disk_names_it(into, small_disk, monkeypatch):
    def save(self, event):
        usual(self, event.model_copy(update={"text": "x" * 25_000_000}))

    usual, folder = Attachments.save, small_disk[0]
    monkeypatch.setattr(Attachments, "save", save)
    assert names_the_disk(into(folder), folder)
    assert list(folder.iterdir()) == []


@pytest.mark.long
def test_a_builder_that_hides_its_failed_write_is_not_blamed(into, megabyte, small_disk):
    pytest.importorskip("onnxruntime_qnn")
    leave(folder := small_disk[0], 1500)
    assert names_the_disk(into(folder, "--target", "dlc", model=megabyte), folder)


def test_inspect_and_validate_name_a_full_disk(command, linear, out, small_disk, monkeypatch):
    folder, filled = small_disk
    with filled():
        assert names_the_disk(command("validate", out, "--rebuild", folder / "new.engine"), folder)
        monkeypatch.setattr("tempfile.tempdir", str(folder))
        assert names_the_disk(command("inspect", linear), folder)
    assert list(folder.iterdir()) == []


def test_names_need_not_be_utf_8(command, into, first_result, linear, tmp_path, monkeypatch):
    weights = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    (tmp_path / "here").mkdir()
    onnx.save(onnx.load(first_result / "model.onnx"), tmp_path / "here/a.onnx", **weights)
    monkeypatch.chdir((tmp_path / "here").rename(tmp_path / LATIN))
    Path("a.onnx").rename(f"{LATIN}.onnx")
    Path(f"{LATIN}.yaml").write_text("repairs: none")
    np.savez(f"{LATIN}.npz", input=np.ones((2, 4), np.float32))
    flags = ["--spec", f"{LATIN}.yaml", "--samples", f"{LATIN}.npz"]
    assert into(LATIN, *flags, model=f"{LATIN}.onnx")[0] == 0
    assert command("validate", LATIN)[0] in (0, 3)
    assert command("inspect", shutil.copy(linear, f"{LATIN}.pt"))[0] == 0
    with tarfile.open("packed.tar", "w") as archive:
        archive.add(linear, f"{LATIN}.pt")
        for name in (b"\xe1.txt", b"\xe2.txt"):
            archive.add(f"{LATIN}.yaml", os.fsdecode(name))
    assert command("inspect", "packed.tar")[0] == 0


def test_a_member_that_torch_named_in_another_encoding_is_the_cause(converter, linear, tmp_path):
    (model := tmp_path / "a.pt").write_bytes(linear.read_bytes().replace(b"linear/", b"lin\xe9ar/"))
    assert "is marked as UTF-8, and is not" in converter.inspect(model).failure.cause


@pytest.mark.parametrize("text", [b"", b"\xef\xbb\xbf \n", b"# a\n", b"// a\n/* b */"])
def test_an_empty_spec_file_is_named(into, tmp_path, text):
    (spec := tmp_path / "blank.json").write_bytes(text)
    status, said = into(tmp_path / "out", "--spec", spec)
    assert (status, "is empty" in said, str(spec) in said) == (2, True, True)
