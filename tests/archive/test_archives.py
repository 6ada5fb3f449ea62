"""Files as other releases of torch saved them. Each expectation was seen on the real release."""

import os
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from modelkiln import Converter, Limits
from modelkiln.archive import checksums, mobile
from modelkiln.archive.description import describe_archive
from modelkiln.archive.upload import check_could_hold_model
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.refusal import Refusal
from tests import making
from tests.running import ROOT

ARCHIVES = ROOT / "tests/corpus/archives"
SKEW = "Expected Tuple but got String"


def file(name):
    (found,) = ARCHIVES.rglob(name)
    return found


def changed(path, tmp_path, old, new):
    copy = shutil.copyfile(path, tmp_path / "changed.pt")
    return making.rewritten(copy, lambda _, data: data.replace(old, new))


def without(path, tmp_path, part):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "cut.pt", "w") as new:
        for name in old.namelist():
            if part not in name:
                new.writestr(name, old.read(name))
    return tmp_path / "cut.pt"


def rejections(path, release, loader="torch.jit.load"):
    def order(text):
        return [int(part) for part in text.split(".")]

    return [
        item
        for item in describe_archive(path).rejected_by
        if item.loader == loader
        and order(item.torch.oldest or "0") <= order(release) <= order(item.torch.newest or "99")
    ]


@pytest.mark.parametrize(
    ("name", "version", "writers"),
    [
        ("small_torch_1_2_0.pt", 1, "torch 1.2 or earlier"),
        ("small_torch_1_4_0.pt", 1, "torch 1.3 to 1.4"),
        ("small_torch_1_5_1.pt", 2, "torch 1.5"),
        ("bundled_torch_1_6_0.ptl", 3, "torch 1.6"),
        ("super_resolution_lite_torch_1_7_1.ptl", 3, "torch 1.7 to 1.11"),
        ("small_torch_1_8_1.pt", 3, "torch 1.6 to 1.8"),
        ("small_torch_1_9_1.pt", 3, "torch 1.9 to 1.11"),
        ("small_torch_1_12_1.pt", 10, "torch 1.12 to 2.0"),
    ],
)
def test_an_archive_is_dated_by_its_marks(name, version, writers):
    archive = describe_archive(file(name))
    assert (archive.format_version, str(archive.written_by)) == (version, writers)


def test_todays_archive_has_no_upper_end_and_names_its_evidence(linear):
    archive = describe_archive(linear)
    assert str(archive.written_by) == "torch 2.1 or later"
    (decisive,) = (item for item in archive.evidence if item.torch == archive.written_by)
    assert "byte order" in decisive.sign


def test_a_lost_mark_does_not_make_the_range_empty(linear, tmp_path):
    stripped = without(
        without(linear, tmp_path, "byteorder").rename(tmp_path / "a"), tmp_path, "_id"
    )
    no_table = changed(stripped, tmp_path, b"FORMAT_WITH_STRING_TABLE", b"")
    assert str(describe_archive(no_table).written_by) == "torch 2.0 or later"


@pytest.mark.parametrize(
    ("name", "frozen", "optimized", "bytecode"),
    [
        ("super_resolution_torch_1_7_1.pt", False, False, None),
        ("super_resolution_mobile_torch_1_7_1.pt", True, True, None),
        ("bundled_torch_1_6_0.ptl", True, True, 3),
        ("bundled_torch_1_12_1.ptl", True, True, 8),
        ("super_resolution_lite_torch_1_12_1.ptl", True, True, 8),
    ],
)
def test_frozen_mobile_and_lite_are_told_apart(name, frozen, optimized, bytecode):
    archive = describe_archive(file(name))
    assert (archive.frozen, archive.mobile_optimized) == (frozen, optimized)
    assert (archive.lite_interpreter, archive.bytecode_version) == (bool(bytecode), bytecode)


@pytest.mark.parametrize(("kept", "frozen"), [([], True), (["training"], None)])
def test_a_frozen_module_is_never_called_unfrozen(tmp_path, kept, frozen):
    torch.jit.freeze(torch.jit.script(nn.Linear(4, 3).eval()), kept).save(tmp_path / "frozen.pt")
    archive = describe_archive(tmp_path / "frozen.pt")
    assert (archive.frozen, archive.mobile_optimized) == (frozen, False)


@pytest.mark.parametrize(
    ("name", "release", "error", "accepts"),
    [
        ("mish_torch_1_12_1.pt", "1.8", SKEW, "1.9"),
        ("small_torch_1_9_1.pt", "1.8", "Unknown type name 'NoneType'", "1.9"),
        ("small_torch_1_12_1.pt", "1.8", "file not found", "1.12"),
        ("small_torch_1_12_1.pt", "1.11", "a PyTorch file with version 10", "1.12"),
        ("small_torch_1_8_1.pt", "1.4", "a PyTorch file with version 3", "1.6"),
        ("small_torch_1_2_0.pt", "1.11", "Legacy model format", "1.10"),
    ],
)
def test_a_loader_that_rejects_it_is_named_with_its_message(name, release, error, accepts):
    assert any(r.certain and error in (r.error or "") for r in rejections(file(name), release))
    assert not any(r.certain for r in rejections(file(name), accepts))


def test_the_message_that_hides_an_error_is_explained_as_version_skew():
    (possible,) = rejections(file("mish_torch_1_12_1.pt"), "1.11")
    assert (possible.error, possible.certain) == (SKEW, False)
    assert "version skew" in possible.reason
    assert rejections(file("super_resolution_torch_1_7_1.pt"), "1.11") == []


def test_the_lite_interpreter_has_limits_of_its_own():
    lite = file("super_resolution_lite_torch_1_12_1.ptl")
    assert "Bytecode version 8" in rejections(lite, "1.10", "lite interpreter")[0].reason
    assert rejections(lite, "1.12", "lite interpreter") == []


class Mentions(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        assert x.dim() == 2, '"NoneType" ops.prepacked.linear_clamp_run( ops.metal_prepack.run'
        return x


def test_what_a_string_says_is_no_mark(tmp_path):
    path = making.scripted(Mentions().eval(), tmp_path / "mentions.pt")
    assert describe_archive(path).mobile_optimized is False
    assert not any("NoneType" in item.reason for item in describe_archive(path).rejected_by)
    assert mobile.mended(path, tmp_path / "mended.pt") == path


def test_describing_unpickles_nothing(linear, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    copy, payload = shutil.copy(linear, tmp_path), pickle.dumps(MakesAFolder(), protocol=2)
    making.rewritten(copy, lambda name, data: payload if name.endswith("pkl") else data)
    assert describe_archive(tmp_path / linear.name).frozen is None
    assert not (tmp_path / "ran").exists()


def test_damage_anywhere_gives_a_description_or_a_refusal(tmp_path):
    whole, draw, outcomes = file("bundled_torch_1_12_1.ptl").read_bytes(), random.Random(0), set()
    for _ in range(300):
        damaged = bytearray(whole)
        for _ in range(8):
            damaged[draw.randrange(len(whole))] = draw.randrange(256)
        (tmp_path / "damaged.ptl").write_bytes(damaged)
        try:
            check_could_hold_model(tmp_path / "damaged.ptl")
            archive = describe_archive(tmp_path / "damaged.ptl")
            outcomes.add(archive and archive.container)
        except Refusal as refusal:
            outcomes.add(refusal.code)
    assert {"zip", "damaged-file"} <= outcomes <= {"zip", "damaged-file", "unrecognised-file", None}


def test_every_release_writes_checksums_that_hold():
    paths = list(ARCHIVES.rglob("*.pt*"))
    assert len(paths) > 15
    for path in paths:
        checksums.check(Suspect(path))


def test_other_kinds_of_model_have_no_archive(tmp_path):
    graph = "same (float[2] x) => (float[2] y) { y = Identity(x) }"
    assert describe_archive(making.onnx_file(graph, tmp_path / "same.onnx")) is None


def test_the_archive_is_described_though_it_does_not_load(convert, converter, tmp_path):
    broken = changed(file("mish_torch_1_12_1.pt"), tmp_path, b"torch.mish(", b"torch.newer(")
    report, inspection = convert(broken).report, converter.inspect(broken)
    assert (report.failure.code, inspection.failure.code) == ("load-failed", "load-failed")
    assert report.archive == inspection.archive
    assert str(report.archive.written_by) == "torch 1.12 to 2.0"


class NeverLoads(nn.Module):
    @torch.jit.export
    def __getstate__(self) -> tuple[Tensor, bool]:
        return torch.zeros(1), False

    @torch.jit.export
    def __setstate__(self, state: tuple[Tensor, bool]) -> None:
        x, self.training = state
        while bool(x.sum() < 1e9):
            x = x.tanh()

    def forward(self, x: Tensor) -> Tensor:
        return x


@pytest.mark.long
def test_the_archive_is_described_though_loading_never_ends(tmp_path):
    path = making.scripted(NeverLoads().eval(), tmp_path / "never.pt")
    with Converter(Limits(seconds=2)) as converter:
        endings = converter.convert(path, tmp_path / "out"), converter.inspect(path)
    for ending in endings:
        assert (ending.failure.code, ending.archive) == ("timed-out", describe_archive(path))


def test_an_upload_is_answered_with_its_archive(service):
    model = file("super_resolution_lite_torch_1_7_1.ptl").read_bytes()
    reply = service.api.post("/v1/uploads", files={"model": model})
    archive = service.api.get(reply.headers["Location"], params={"wait": 120}).json()["archive"]
    assert archive["written_by"] == {"oldest": "1.7", "newest": "1.11"}


@pytest.mark.parametrize("recorded", sorted(ARCHIVES.rglob("*.npz")), ids=lambda path: path.stem)
def test_a_mended_file_computes_what_xnnpack_did(convert, recorded):
    with np.load(recorded) as arrays:
        x, expected = arrays["x"], arrays["y"]
    assert len(np.unique(expected)) > expected.size / 4  # the clamps have not flattened it
    result = convert(file(f"{recorded.stem}.pt*"), {"name": "x", "shape": list(x.shape)})
    (got,) = result.run(x=x).values()
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
    assert "mobile-mended" in result.warnings


@pytest.mark.parametrize("name", ["small_torch_1_4_0.pt", "small_torch_1_5_1.pt"])
def test_the_first_formats_convert(convert, name):
    x = torch.randn(2, 4)
    (got,) = convert(file(name), making.X).run(x=x.numpy()).values()
    np.testing.assert_allclose(got, torch.jit.load(file(name))(x).detach(), atol=1e-5)


@pytest.mark.parametrize("name", ["packed_torch_1_8_1.pt", "packed_torch_1_12_1.pt"])
def test_a_mended_file_is_described_as_it_was_uploaded(converter, name):
    model = converter.inspect(file(name)).model
    assert model.parameters == 171
    assert model.operators["prepacked::conv2d_transpose_clamp_run"] == 1
    assert "aten::clamp_min" not in model.operators


def flatbuffer(tmp_path):
    path = tmp_path / "flat.ptl"
    torch.jit.script(nn.ReLU())._save_for_lite_interpreter(str(path), _use_flatbuffer=True)
    return path


def for_vulkan(tmp_path):
    return changed(file("packed_torch_1_12_1.pt"), tmp_path, b".prepacked.", b".vulkan_prepack.")


@pytest.mark.parametrize(
    ("make", "container", "says"),
    [
        (flatbuffer, "flatbuffer", "_use_flatbuffer"),
        (lambda _: file("small_torch_1_2_0.pt"), "legacy-zip", "in torch 1.10"),
        (lambda tmp: without(file("bundled_torch_1_12_1.ptl"), tmp, "/code/"), "zip", "`code`"),
        (for_vulkan, "zip", "backend='CPU'"),
    ],
)
def test_a_form_that_cannot_convert_is_refused_with_one_that_can(
    convert, tmp_path, make, container, says
):
    report = convert(make(tmp_path)).report
    assert (report.failure.code, report.archive.container) == ("unsupported-archive", container)
    assert says in report.failure.hints[0]
