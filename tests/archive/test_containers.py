"""A model in a zip, a tar or a compressed file."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
import torch

from app.cli import inspect, main
from modelkiln.archive import sizes
from modelkiln.archive.upload import open_upload
from modelkiln.contracts.refusal import Refusal
from tests import making

ONES = np.ones((2, 4), np.float32)
LITTER = {"README.md": b"# A model", "__MACOSX/net/._a.pt": b"\0\5\x16\7", "net/.DS_Store": b"\0"}
POINTER = b"version https://git-lfs.github.com/spec/v1\nsize 9000\n"


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    """Text in place of bytes is the target of a link."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def model(linear):
    return linear.read_bytes()


@pytest.fixture
def upload(tmp_path):
    def write(content):
        (tmp_path / "upload").write_bytes(content)
        return tmp_path / "upload"

    return write


@pytest.fixture
def opened(upload, tmp_path):
    return lambda content: open_upload(upload(content), tmp_path / "a/scratch", sidecars=False)


@pytest.fixture
def refused(opened):
    def refusal(content):
        with pytest.raises(Refusal) as caught:
            opened(content)
        return caught.value

    return refusal


def split_onnx(location):
    """The graph and the data of a model that multiplies by 5."""
    text = "g (float[2,4] x) => (float[2,4] y) { y = Mul(x, w) }"
    graph = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')
    weight = onnx.numpy_helper.from_array(ONES * 5, "w")
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    graph.graph.initializer.append(weight)
    return graph.SerializeToString(), (ONES * 5).tobytes()


@pytest.mark.parametrize(
    "pack",
    [
        lambda model: zipped({"net/": b"", "net/a.pt": model} | LITTER),
        lambda model: zipped({"net\\a.bin": model, "data.pkl": b"\x80\x02N."}),
        lambda model: tarred({"./a.pt": model, "latest.pt": "a.pt"} | LITTER),
        lambda model: gzip.compress(tarred({"a.pt": model} | LITTER)),
        lambda model: bz2.compress(tarred({"a.pt": model})),
        lambda model: lzma.compress(tarred({"a.pt": model})),
        gzip.compress,
        lambda model: zipped({"a.tar.gz": gzip.compress(tarred({"a.pt": model}))} | LITTER),
    ],
    ids=["zip", "windows", "tar", "tar.gz", "tar.bz2", "tar.xz", "gz", "tar.gz in a zip"],
)
def test_the_one_model_is_found(opened, model, pack):
    found = opened(pack(model))
    assert (found.kind, found.path.read_bytes()) == ("torchscript", model)


def test_a_packed_model_converts_and_is_dated(convert, upload, linear, model):
    result = convert(upload(zipped({"net/a.pt": model} | LITTER)))
    wanted = torch.jit.load(linear)(torch.ones(2, 4)).detach()
    np.testing.assert_allclose(result.run(input=ONES)["output"], wanted, rtol=1e-5)
    assert str(result.report.archive.written_by) == "torch 2.1 or later"
    assert "'net/a.pt'" in result.log("inspect")
    assert result.files == ["model.onnx"]


def test_the_command_inspects_a_packed_program(monkeypatch, capsys, converter, upload, tmp_path):
    monkeypatch.setattr(converter, "close", lambda: None)
    monkeypatch.setattr(inspect, "Converter", lambda *_, **__: converter)
    program = making.exported(torch.nn.Linear(4, 3), tmp_path / "a.pt2", torch.zeros(2, 4))
    assert main(["inspect", str(upload(zipped({"a.pt2": program.read_bytes()}))), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["model"]["parameters"] == 15


def test_the_service_takes_an_onnx_file_with_its_data(service, upload):
    graph, data = split_onnx("weights/w")
    packed = upload(gzip.compress(tarred({"net/m.onnx": graph, "net/weights/w": data})))
    job = service.convert(packed, target="onnx")
    result = service.api.get(f"/v1/jobs/{job['id']}/artifacts/model.onnx").content
    (weight,) = onnx.load_from_string(result).graph.initializer
    assert (onnx.numpy_helper.to_array(weight) == 5).all()
    found = service.api.get(f"/v1/uploads/{job['upload_id']}", params={"wait": 120}).json()
    assert found["model"]["parameters"] == 8


@pytest.mark.parametrize("way", ["link", "absolute", "relative"])
def test_external_data_comes_only_from_the_container(convert, upload, tmp_path, way):
    outside = tmp_path / "outside"
    location = {"link": "w", "absolute": str(outside), "relative": "../../../../outside"}[way]
    graph, data = split_onnx(location)
    outside.write_bytes(data)
    result = convert(upload(tarred({"m.onnx": graph, "w": str(outside)})), sidecars=False)
    assert result.code == ("external-data-missing" if way == "link" else "file-access")


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_no_name_leads_out_of_the_folder(opened, model, tmp_path, pack):
    found = opened(pack({"../../a.pt": model, str(tmp_path / "b"): b"b", "..\\..\\c": b"c"}))
    assert found.member == "a.pt"
    outside = [p.name for p in tmp_path.rglob("*") if not p.is_relative_to(found.path.parent)]
    assert sorted(outside) == ["a", "scratch", "upload"]


def test_nothing_is_written_through_a_link(opened, model, tmp_path):
    found = opened(tarred({"out": str(tmp_path), "out/a.pt": model}))
    assert not found.path.parent.is_symlink()
    assert not (tmp_path / "a.pt").exists()


@pytest.mark.parametrize("second", ["whole", "cut", "pointer"])
def test_several_models_are_named(refused, model, second):
    other = {"whole": model, "cut": model[:900], "pointer": POINTER}[second]
    refusal = refused(zipped({"encoder.pt": model, "b/decoder.pt": other} | LITTER))
    assert refusal.code == "unrecognised-file"
    assert "holds 2: 'encoder.pt', 'b/decoder.pt'" in refusal.cause


def test_a_checkpoint_is_passed_over_or_named(opened, upload, model, tmp_path):
    torch.save({"w": torch.zeros(3)}, tmp_path / "w")
    files = {"run/last.ckpt": (tmp_path / "w").read_bytes(), "log.txt": b"a\n" * 9000} | LITTER
    assert opened(zipped(files | {"a.pt": model})).member == "a.pt"
    with pytest.raises(Refusal, match=r"'run/last\.ckpt' is a state_dict"):
        open_upload(upload(zipped(files)), tmp_path / "again", sidecars=False)


def test_a_saved_models_fingerprint_is_not_taken_for_onnx(refused):
    fingerprint = b"\x08\x05\x10\x06\x18\x07\x32\x00\x3a\x0212"
    graph = b"\x08\x01\x12\x04\x0a\x00\x12\x00"
    refusal = refused(zipped({"net/fingerprint.pb": fingerprint, "net/saved_model.pb": graph}))
    assert refusal.code == "foreign-model"
    assert "--saved-model net " in refusal.hints[0]


@pytest.mark.parametrize(
    ("content", "code", "says"),
    [
        (zipped({}), "unrecognised-file", "is empty"),
        (zipped({"a.txt": b"aa", "b.txt": b"b"}), "unrecognised-file", "no model: 'a.txt', 'b.t"),
        (zipped({"m.onnx": POINTER} | LITTER), "not-downloaded", "'m.onnx' is a Git LFS"),
        (tarred({"m.onnx": "../blobs/ab"}), "unrecognised-file", "Links are not followed"),
        (tarred({"a": b"1", "./a": b"2"}), "unrecognised-file", "two entries for 'a'"),
        (tarred({"a": b"1", "a/b": b"2"}), "unrecognised-file", "two entries for 'a/b'"),
        (tarred({"a" * 300: b"1"}), "unrecognised-file", "too long"),
        (zipped({"a": b"1"}).replace(b"\x14\0\0\0\x08", b"\x14\0\1\0\x08"), "unrecognised-file",
         "password"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)  # fmt: skip
def test_a_container_with_no_usable_model_says_why(refused, content, code, says):
    refusal = refused(content)
    assert (refusal.code, says in refusal.cause) == (code, True), refusal.cause


@pytest.mark.parametrize(
    "damage",
    [
        lambda model: tarred({"a.pt": model})[:1500],
        lambda model: tarred({"a": b"", "b.pt": model})[:600],
        lambda model: gzip.compress(tarred({"a.pt": model}))[:-4],
        lambda model: gzip.compress(tarred({"a.pt": model}), 0).replace(b"weight", b"wEight"),
        lambda model: lzma.compress(model)[:-30],
        lambda model: zipped({"a.pt": model})[:-30],
    ],
    ids=["in a file", "in a header", "gzip's end", "gzip's checksum", "xz", "zip"],
)
def test_a_damaged_container_gives_no_model(refused, model, damage):
    assert refused(damage(model)).code == "damaged-file"


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: zipped({"a": data})])
def test_unpacking_stops_at_the_limit(monkeypatch, refused, tmp_path, pack):
    monkeypatch.setattr(sizes, "ALWAYS_ALLOWED_BYTES", 2_000_000)
    assert "more than 2,000,000 bytes" in refused(pack(bytes(10_000_000))).cause
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 2_100_000


def test_the_limit_follows_the_uploads_size():
    allowed = [sizes.allowance(size) for size in (1, 2**26, 2**33)]
    assert allowed == [2**30, 100 * 2**26, 2**35]


def test_layers_end(refused, model):
    for _ in range(5):
        model = gzip.compress(model)
    assert "more than 4 deep" in refused(model).cause
