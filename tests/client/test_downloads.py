import hashlib
import json
import tracemalloc

import pytest
from modelkiln_client import BadDownload, Unavailable


@pytest.fixture
def content(service, done):
    return service.api.get(f"/v1/jobs/{done}/artifacts/model.onnx").content


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.onnx").write_bytes(b"earlier")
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
    assert files_in(out) == {"model.onnx": content}


def test_a_wrong_hash_leaves_the_folder_as_it_was(proxy, proxied, done, content, out):
    proxy.spoil("/artifacts", change=flipped, times=99)
    with pytest.raises(
        BadDownload, match=f"the report gives {hashlib.sha256(content).hexdigest()}"
    ):
        proxied.download(done, out)
    assert files_in(out) == {"model.onnx": b"earlier"}


def test_no_file_is_replaced_until_all_have_arrived(proxy, proxied, done, out):
    proxy.spoil(f"{done}$", change=also_listing("model.engine", b"engine"))
    proxy.spoil("model.engine", answer=(503, {}, b""), times=99)
    with pytest.raises(Unavailable):
        proxied.download(done, out)
    assert files_in(out) == {"model.onnx": b"earlier"}


def test_an_interrupt_leaves_no_part(client, done, out):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.download(done, out, on_transfer=interrupt)
    assert files_in(out) == {"model.onnx": b"earlier"}


@pytest.mark.parametrize(
    "name", ["../up", "{tmp}/up", "..", "a/b", "a\\b", "C:up", ".env", "", "a\n", "report.json"]
)
def test_a_name_that_is_not_a_plain_files_is_refused(proxy, proxied, done, out, tmp_path, name):
    proxy.spoil(f"{done}$", change=also_listing(name.format(tmp=tmp_path), b"x"))
    with pytest.raises(BadDownload, match="cannot be an artifact's name"):
        proxied.download(done, out)
    assert set(tmp_path.rglob("*")) == {out, out / "model.onnx"}


def test_a_link_is_replaced_and_not_written_through(client, done, content, out, tmp_path):
    (tmp_path / "model.onnx").symlink_to(out / "model.onnx")
    assert client.download(done, tmp_path)["model.onnx"].read_bytes() == content
    assert files_in(out) == {"model.onnx": b"earlier"}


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
