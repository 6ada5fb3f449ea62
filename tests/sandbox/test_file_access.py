"""Real models that read or write files, and files that point elsewhere."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision.tv_tensors
from torch import Tensor, nn

from modelkiln import Limits
from tests import making
from tests.archive.test_containers import split_onnx
from tests.making import X

SECRET = b"the marker's content, 32 bytes.."


@pytest.fixture
def marker(tmp_path):
    (tmp_path / "marker").write_bytes(SECRET)
    return tmp_path / "marker"


class WithPath(nn.Module):
    def __init__(self, path, debug=True):
        super().__init__()
        self.path, self.debug = str(path), debug


class Reads(WithPath):
    def forward(self, x: Tensor) -> Tensor:
        data = torch.from_file(self.path, size=32, dtype=torch.uint8)
        print("".join([chr(int(byte)) for byte in data]))
        return x + data.sum()


class ReadsAnImage(WithPath):
    def forward(self, x: Tensor) -> Tensor:
        return x + torch.ops.image.read_file(self.path).sum()


class Writes(WithPath):
    def forward(self, x: Tensor) -> Tensor:
        if self.debug:
            torch.save(x, self.path)
        return x + 1


class WritesLater(WithPath):
    def forward(self, x: Tensor) -> Tensor:
        if not self.debug:
            pass
        else:
            torch.save(x, self.path)
        self.debug = True
        return x + 1


class WritesInAFork(WithPath):
    def keep(self, x: Tensor) -> Tensor:
        torch.save(x, self.path)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return torch.jit.wait(torch.jit.fork(self.keep, x))


class WritesAsItLoads(WithPath):
    @torch.jit.export
    def __getstate__(self) -> tuple[str, bool]:
        return self.path, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[str, bool]) -> None:
        self.path, self.training, self.debug = state[0], state[1], True
        torch.save(state, self.path)

    def forward(self, x: Tensor) -> Tensor:
        return x + 1


def assert_nothing_leaked(result, marker):
    assert marker.read_bytes() == SECRET
    assert SECRET.decode() not in repr(result.report) + repr(result.events)
    assert result.files == []


@pytest.mark.parametrize(
    ("kind", "op", "source"),
    [
        (Reads, "aten::from_file", "data = torch.from_file("),
        (ReadsAnImage, "image::read_file", "return x + torch.ops.image.read_file("),
        (Writes, "aten::save", "torch.save(x, self.path)"),
        (WritesLater, "aten::save", "torch.save(x, self.path)"),
        (WritesInAFork, "aten::save", "torch.save(x, self.path)"),
        (WritesAsItLoads, "aten::save", "torch.save("),
    ],
)
def test_a_model_that_uses_a_file_fails_at_its_line(convert, marker, kind, op, source):
    result = convert(nn.Sequential(kind(marker, debug=kind is not WritesLater)), X)
    failure = result.report.failure
    assert (failure.code, failure.op) == ("file-access", op)
    assert failure.location.source.startswith(source)
    assert failure.location.archived or failure.location.file == __file__
    assert_nothing_leaked(result, marker)


def keep(x: Tensor, path: str, wanted: bool) -> None:
    if wanted:
        torch.save(x, path)


class WritesOnRequest(WithPath):
    folder: str | None

    def __init__(self, path, **settings):
        super().__init__(path, debug=False)
        vars(self).update({"quiet": True, "level": 0, "folder": None, "sure": False} | settings)

    def forward(self, x: Tensor) -> Tensor:
        if not self.quiet or self.level > 1:
            torch.save(x, self.path)
        if self.folder is not None:
            torch.save(x, self.path)
        if x.size(0) > 0 and self.sure:
            torch.save(x, self.path)
        keep(x, self.path, self.debug)
        return x + 1


def test_a_write_that_is_switched_off_converts(convert, marker):
    assert convert(nn.Sequential(Writes(marker, False), WritesOnRequest(marker)), X).code is None


@pytest.mark.parametrize(
    "on", [{"quiet": False}, {"level": 2}, {"folder": ""}, {"sure": True}, {"debug": True}], ids=str
)
def test_one_module_with_its_switch_on_is_enough(convert, marker, on):
    model = nn.Sequential(WritesOnRequest(marker), WritesOnRequest(marker, **on))
    assert convert(model, X).report.failure.op == "aten::save"


def test_confinement_stops_a_read_that_the_check_does_not_see(convert, marker, tmp_path):
    """Archived code can spell the operator in other ways, and __setstate__ runs as it loads."""
    path = making.scripted(WritesAsItLoads(marker).eval(), tmp_path / "m.pt")
    read = b"print(ops.aten.from_file(self.path, None, 32, dtype=0))#"
    making.rewritten(
        path, lambda name, data: data.replace(b"torch.save(", read) if name[-3:] == ".py" else data
    )
    result = convert(path, X)
    assert result.code == "file-access", result.report.failure.detail
    assert_nothing_leaked(result, marker)


def test_the_next_job_succeeds_after_each_misdeed(convert, marker, endless, linear):
    for model, limits, code in [
        (Reads(marker), None, "file-access"),
        (Writes(marker), None, "file-access"),
        (making.Hungry(), Limits(memory=10**9), "out-of-memory"),
        (endless, Limits(seconds=0.5), "timed-out"),
    ]:
        assert convert(model, X, limits=limits).code == code
        assert convert(linear).code is None


class Adds(nn.Module):
    def forward(self, x):
        return x + torch.ones(4)


def test_a_program_that_reads_a_file_fails_at_its_line(convert, marker, tmp_path):
    """torch does not export such a call, but it loads one."""
    program = torch.export.export(Adds(), (torch.ones(2, 4),))
    [node] = program.graph.find_nodes(op="call_function", target=torch.ops.aten.ones.default)
    node.target, node.args = torch.ops.aten.from_file.default, (str(marker), None, 4)
    torch.export.save(program, tmp_path / "m.pt2")
    result = convert(tmp_path / "m.pt2")
    assert result.code == "file-access"
    assert "torch.ones(4)" in result.report.failure.location.source
    assert_nothing_leaked(result, marker)


class Prints:
    def __reduce__(self):
        return print, ("the pickle ran",)


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.by = torch.ones(4)

    def forward(self, x):
        return x * self.by


@pytest.mark.parametrize("place", ["inputs", "tensor", "opaque"])
def test_a_pickle_in_a_program_never_runs(convert, tmp_path, place):
    torch.save(Prints(), saved := io.BytesIO())
    name = {"inputs": None, "tensor": "tensor_9", "opaque": "opaque_obj_9"}[place]

    def change(member, data):
        if name and member.endswith("constants_config.json"):
            entry = {"path_name": name, "is_param": False, "use_pickle": True, "tensor_meta": None}
            return json.dumps({"config": {"by": entry}})
        return saved.getvalue() if not name and "sample_inputs" in member else data

    path = making.rewritten(making.exported(Scales(), tmp_path / "m.pt2", torch.ones(4)), change)
    with zipfile.ZipFile(path, "a") as archive:
        content = pickle.dumps(Prints()) if place == "opaque" else saved.getvalue()
        archive.writestr(f"{archive.namelist()[0].split('/')[0]}/data/constants/{name}", content)
    result = convert(path)
    assert result.code == (name and "file-access")  # example inputs are passed over
    assert not name or "pickled" in result.report.failure.cause
    assert "the pickle ran" not in result.log("inspect")


def test_example_inputs_may_be_torchs_own_kinds_of_tensor(convert, tmp_path):
    program = torch.export.export(Scales(), (torch.ones(3, 2, 4),))
    image = torchvision.tv_tensors.Image(torch.ones(3, 2, 4))
    torch._dynamo.mark_dynamic(image, 1, min=2, max=8)
    program.example_inputs = (image,), {}
    torch.export.save(program, tmp_path / "m.pt2")
    assert convert(tmp_path / "m.pt2").code is None


def test_a_pickle_in_the_samples_never_runs(convert, linear):
    result = convert(linear, samples={"input": np.array([Prints()], dtype=object)})
    assert result.code == "bad-samples"
    assert "the pickle ran" not in result.log("inspect")


@pytest.mark.parametrize("way", ["absolute", "parent", "link", "hidden"])
def test_external_data_elsewhere_is_refused(convert, marker, tmp_path, way):
    (folder := tmp_path / "upload").mkdir()
    (folder / "w").symlink_to(marker)
    os.link(marker, folder / ".hidden")
    name = {"absolute": str(marker), "parent": "../marker", "link": "w", "hidden": ".hidden"}[way]
    (folder / "m.onnx").write_bytes(split_onnx(name)[0])
    result = convert(folder / "m.onnx")
    assert result.code == "file-access"
    assert_nothing_leaked(result, marker)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_model_and_its_data_may_be_links_into_a_cache(convert, marker, tmp_path, link):
    blobs, snapshot = tmp_path / ".cache/blobs", tmp_path / ".cache/snapshots/main"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    names = ("model.onnx", "model.onnx_data")
    for blob, name, content in zip("ab", names, split_onnx(names[1]), strict=True):
        (blobs / blob).write_bytes(content)
        link(blobs / blob, snapshot / name)
    assert convert(snapshot / names[0]).run(x=np.ones((2, 4), "f"))["y"].tolist() == [[5] * 4] * 2

    (snapshot / names[1]).unlink()
    (snapshot / names[1]).symlink_to(marker)
    assert_nothing_leaked(refused := convert(snapshot / names[0]), marker)
    assert refused.code == "file-access"


def test_of_a_models_folder_only_its_named_data_is_open(take_over, marker):
    name = Path("weights", "w" * 150)
    (marker.parent / "weights").mkdir()
    (marker.parent / name).write_text("weights")
    entry = bytes([0x0A, 8, *b"location", 0x12, 128 + len(str(name)) % 128, 1]) + bytes(name)
    entry = bytes([0x6A, 128 + len(entry) % 128, 1]) + entry
    code = f"""
        print((request.model.parent / "{name}").read_text())
        open("{marker}")
    """
    for sidecars, says in [(True, f"denied: '{marker}'"), (False, f"/{name}'")]:
        assert says in take_over(code, sidecars=sidecars, trailer=entry).log("inspect")


def test_external_data_cannot_name_a_private_folder(converter, convert, monkeypatch, tmp_path):
    (data := tmp_path / "modelkiln-data").mkdir()
    (marker := data / "admin.key").write_bytes(SECRET)
    (tmp_path / "m.onnx").write_bytes(split_onnx("modelkiln-data/admin.key")[0])
    monkeypatch.setattr(converter, "_private", (data,))
    result = convert(tmp_path / "m.onnx")
    assert result.code == "file-access"
    assert_nothing_leaked(result, marker)
