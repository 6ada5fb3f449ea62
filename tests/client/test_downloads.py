import hashlib
import json
import os
import tracemalloc
from pathlib import Path

import pytest
from modelkiln_client import ApiError, BadDownload, DiskFull, InTheWay, Unavailable
from modelkiln_client.cli import main

from modelkiln import Report
from modelkiln.contracts.report import Artifact
from tests.running import KEY

LISTED = Artifact(name="model.onnx", bytes=7, sha256=hashlib.sha256(b"earlier").hexdigest())
EARLIER = {
    "model.onnx": b"earlier",
    "report.json": Report(artifacts=[LISTED]).model_dump_json().encode(),
}


@pytest.fixture
def content(service, done):
    return service.api.get(f"/v1/jobs/{done}/artifacts/model.onnx").content


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    for name, content in EARLIER.items():
        (tmp_path / "out" / name).write_bytes(content)
    return tmp_path / "out"


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flipped(body):
    return body[:-1] + bytes([body[-1] ^ 1])


def also_listing(name, content):
    def change(body):
        job, sha256 = json.loads(body), hashlib.sha256(content).hexdigest()
        job["report"]["artifacts"].append({"name": name, "bytes": len(content), "sha256": sha256})
        return json.dumps(job).encode()

    return change


def test_a_download_goes_on_from_where_it_dropped(service, proxy, proxied, done, content, out):
    proxy.spoil("/artifacts", cut=20, times=5)
    seen = []
    files = proxied.download(done, out, on_transfer=seen.append)
    assert proxy.sent("/artifacts", "Range") == [None, *(f"bytes={n}-" for n in range(20, 101, 20))]
    assert files["model.onnx"].read_bytes() == content
    assert json.loads(files["report.json"].read_text()) == service.job(done)["report"]
    assert sorted(files_in(out)) == ["model.onnx", "report.json"]
    assert (seen[0].done, seen[-1].done, seen[-1].total) == (20, len(content), len(content))


@pytest.mark.parametrize(
    "faults",
    [
        [{"cut": 20}, {"without": "range"}],
        [{"change": lambda body: body[:20]}],
        [{"change": lambda body: body + bytes(1000)}],
        [{"change": flipped, "times": 2}],
    ],
    ids=["range ignored", "short", "long", "corrupt"],
)
def test_a_passing_fault_ends_in_the_right_bytes(proxy, proxied, done, content, out, faults):
    for fault in faults:
        proxy.spoil("/artifacts", **fault)
    proxied.download(done, out, names=["model.onnx"])
    assert (out / "model.onnx").read_bytes() == content


def test_a_wrong_hash_leaves_the_folder_as_it_was(proxy, proxied, done, content, out):
    proxy.spoil("/artifacts", change=flipped, times=99)
    with pytest.raises(
        BadDownload, match=f"the report gives {hashlib.sha256(content).hexdigest()}"
    ):
        proxied.download(done, out)
    assert files_in(out) == EARLIER


def test_no_file_is_replaced_until_all_have_arrived(proxy, proxied, done, out):
    proxy.spoil(f"{done}$", change=also_listing("model.engine", b"engine"))
    proxy.spoil("model.engine", answer=(503, {}, b""), times=99)
    with pytest.raises(Unavailable):
        proxied.download(done, out)
    assert files_in(out) == EARLIER


def test_an_interrupt_leaves_no_part(client, done, out):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.download(done, out, on_transfer=interrupt)
    assert files_in(out) == EARLIER


@pytest.mark.parametrize(
    "name", ["../up", "{tmp}/up", "..", "a/b", "a\\b", "C:up", ".env", "", "a\n", "report.json"]
)
def test_a_name_that_is_not_a_plain_files_is_refused(proxy, proxied, done, out, tmp_path, name):
    proxy.spoil(f"{done}$", change=also_listing(name.format(tmp=tmp_path), b"x"))
    with pytest.raises(BadDownload, match="cannot be an artifact's name"):
        proxied.download(done, out)
    assert set(tmp_path.rglob("*")) == {out, *(out / name for name in EARLIER)}


@pytest.mark.parametrize("name", EARLIER)
@pytest.mark.parametrize("form", ["edited", "link", "folder"])
def test_a_users_file_stops_the_download_and_the_upload(
    proxy, proxied, done, linear, out, name, form
):
    kept = (out / name).rename(out / "kept")
    if form == "edited":
        (out / name).write_text('{"artifacts": []}')
    elif form == "link":
        (out / name).symlink_to(kept)
    else:
        (out / name).mkdir()
    before = {path: path.lstat().st_ino for path in out.iterdir()}
    with pytest.raises(InTheWay, match=f"out/{name}"):
        proxied.convert(linear, out=out)
    assert proxy.requests == []
    with pytest.raises(InTheWay, match=f"out/{name}"):
        proxied.download(done, out)
    assert {path: path.lstat().st_ino for path in out.iterdir()} == before


def test_a_file_that_appears_during_the_download_stays(client, done, tmp_path):
    with pytest.raises(InTheWay):
        client.download(done, tmp_path, on_transfer=lambda _: (tmp_path / "model.onnx").touch())
    assert files_in(tmp_path) == {"model.onnx": b""}


def test_a_named_artifact_is_replaced_by_the_next_jobs(proxy, proxied, done, tmp_path):
    for engine in (b"first", b"second"):
        proxy.spoil(f"{done}$", change=also_listing("model.engine", engine))
        proxy.spoil("model.engine", answer=(200, {}, engine))
        proxied.download(done, tmp_path, names=["model.engine"])
    assert (tmp_path / "model.engine").read_bytes() == b"second"
    proxied.download(done, tmp_path)
    assert sorted(files_in(tmp_path)) == ["model.onnx", "report.json"]


def test_only_the_parts_of_a_dead_download_are_swept(client, done, content, out):
    (out / f".model.onnx.{'0' * 32}.part").touch()
    (out / ".mine.part").touch()
    client.download(done, out, on_transfer=lambda _: client.download(done, out))
    assert sorted(files_in(out)) == [".mine.part", "model.onnx", "report.json"]
    assert (out / "model.onnx").read_bytes() == content


def test_an_interrupt_in_the_swap_lets_it_end(client, done, content, out, monkeypatch):
    def replace(source, target):
        if target.name == "model.onnx":
            monkeypatch.setattr(Path, "replace", usual)
            raise KeyboardInterrupt
        return usual(source, target)

    usual = Path.replace
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        client.download(done, out)
    assert sorted(files_in(out)) == ["model.onnx", "report.json"]
    assert (out / "model.onnx").read_bytes() == content


def test_a_full_disk_is_named_and_keeps_the_result(
    service, client, done, failed, small_disk, capsys
):
    folder, filled = small_disk
    client.download(done, out := folder / "out")
    before, flags = files_in(out), ["--url", service.url, "--out", str(out), "--quiet"]
    with filled(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELKILN_KEY", KEY)
        with pytest.raises(DiskFull):
            client.download(failed, out)
        assert main(["download", done, *flags]) == 2
    said = f"error: The disk that holds {out} is full (No space left on device).\n"
    assert (capsys.readouterr().err, files_in(out)) == (said, before)


def test_names_need_not_be_utf_8(service, linear, tmp_path, monkeypatch, capsys):
    name = os.fsdecode(b"caf\xe9")
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    monkeypatch.setenv("MODELKILN_KEY", KEY)
    Path(f"{name}.pt").write_bytes(linear.read_bytes())
    Path(f"{name}.yaml").write_text("target: onnx")
    flags = ["--spec", f"{name}.yaml", "--out", name, "--url", service.url]
    assert main(["convert", f"{name}.pt", *flags]) == 0
    assert sorted(files_in(Path(name))) == ["model.onnx", "report.json"]


@pytest.mark.parametrize("text", [b"", b" \n", b"\xef\xbb\xbf", b"\xff\xfe", b"# a\n// b\n/* c */"])
def test_an_empty_spec_file_is_named_by_the_client_or_the_api(
    service, client, linear, tmp_path, text
):
    (spec := tmp_path / "blank.yaml").write_bytes(text)
    error, says = (
        (ApiError, "is empty.*blank") if text.strip() else (ValueError, "blank.* is empty")
    )
    with pytest.raises(error, match=says):
        client.submit(linear, spec=spec)
    files = {"spec": (spec.name, text), "model": ("model.pt", linear.read_bytes())}
    reply = service.api.post("/v1/jobs", files=files)
    assert reply.status_code == 422
    assert reply.json()["detail"] == "spec: is empty; write {} for the defaults (in 'blank.yaml')"


@pytest.mark.parametrize("changed", [False, True])
def test_an_earlier_jobs_file_goes_unless_it_was_changed(client, done, failed, out, changed):
    client.download(done, out)
    if changed:
        (out / "model.onnx").write_bytes(b"mine")
    client.download(failed, out)
    assert (out / "model.onnx").exists() == changed


def test_a_large_file_is_not_held_in_memory(proxy, proxied, done, out):
    large = bytes(64_000_000)
    proxy.spoil(f"{done}$", change=also_listing("model.engine", large))
    proxy.spoil("model.engine", answer=(200, {}, large))
    tracemalloc.start()
    try:
        proxied.download(done, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (out / "model.engine").stat().st_size == len(large)
    assert peak < len(large) / 4


def test_what_is_not_there_yet_or_at_all_is_named(client, done, running, out):
    with pytest.raises(BadDownload, match=r"has no 'model\.engine'\. It has: model\.onnx"):
        client.download(done, out, names=["model.engine"])
    with pytest.raises(BadDownload, match="Wait for its end first"):
        client.download(running, out)


def test_a_folder_that_will_not_do_is_found_before_the_upload(proxy, proxied, linear, out):
    with pytest.raises(NotADirectoryError):
        proxied.convert(linear, out=out / "model.onnx/inside")
    with pytest.raises(ValueError, match="would replace"):
        proxied.convert(out / "model.onnx", out=out)
    assert proxy.requests == []
