"""Makes the model files that tests upload."""

import zipfile

import onnx
import torch
from torch import Tensor, nn

X = {"name": "x", "shape": [2, 4]}
FREE_X = X | {"min_shape": [1, 4], "max_shape": [8, 4]}


class Endless(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        print("looping now")
        while bool(x.sum() < 1e9):
            x = x.tanh()
        return x


class Hungry(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        kept = [x]
        for _ in range(200):  # 4 GB, should nothing stop it
            kept.append(torch.ones(5_000_000))
        return x + len(kept)


def scripted(module, path):
    torch.jit.script(module).save(str(path))
    return path


def traced(module, path, *example):
    torch.jit.trace(module, example, strict=False, check_trace=False).save(path)
    return path


def exported(module, path, *example, **options):
    torch.export.save(torch.export.export(module, example, **options), path)
    return path


def onnx_file(text, path, opset=18, domains=""):
    header = f'<ir_version: 8, opset_import: ["": {opset}{domains}]>'
    onnx.save(onnx.parser.parse_model(f"{header} {text}"), path)
    return path


def rewritten(path, change):
    """Passes each member of the archive through `change(name, data)`."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))
    return path


def with_external_data(folder, location):
    """The bytes of an ONNX file and of the file that has its weights, by their names."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2, 64] x) => (float[2, 64] y) '
        "{ y = MatMul(x, w) }"
    )
    weights = torch.randn(64, 64).numpy()
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    model.metadata_props.add(key="location", value="no file")
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location)
    return {name: (folder / name).read_bytes() for name in ("model.onnx", location)}
