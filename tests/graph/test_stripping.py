"""No artifact holds the user's source or a path of this machine."""

import io
import json
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import Tensor, nn

import modelkiln
from modelkiln import Spec
from modelkiln.export.deprecated_exporter import DeprecatedExporter
from modelkiln.graph import graphs, stripping
from tests import making
from tests.making import FREE_X, X

BUNDLES = ["device", "triton"]
AUTHORS = {"names": "['cat', 'dog']", "license": "MIT"}


class Layers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(4, 4)

    def forward(self, x: Tensor) -> Tensor:
        """A confidential docstring."""
        confidential = self.head(x)
        return confidential.tanh()  # a confidential comment


class Flow(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        confidential = x * 2
        if bool(x.sum() > 1e30):  # never taken, which draws a warning that names this file
            confidential = confidential.tanh()
        for confidential_index in range(x.shape[0]):
            confidential = confidential + confidential_index
        return confidential


class Selects(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[x > 0.5]  # a confidential comment


class Eigenvalues(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.linalg.eigvals(x).real  # a confidential comment


def contents(name, data):
    if not name.endswith((".zip", ".npz", ".pt", ".pt2")):
        yield name, data
        return
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.namelist():
            yield from contents(f"{name}/{member}", archive.read(member))


def leaks(report, folder):
    """What gives the source or the machine away, by the file that has it."""
    marks = ["confidential", Path(__file__).stem, "site-packages", sys.prefix, folder.parent]
    marks.append(Path(modelkiln.__file__).parent)
    pattern = re.compile("|".join(re.escape(str(mark)) for mark in marks).encode())
    return {
        name: set(found)
        for artifact in report.artifacts
        for name, data in contents(artifact.name, (folder / artifact.name).read_bytes())
        if (found := pattern.findall(data))
    }


def files_of(result, op_type):
    """The files in the chain of calls of the published graph's first such node."""
    nodes = ir.load(result.out / "model.onnx").graph.all_nodes()
    name = next(node.name for node in nodes if node.op_type == op_type)
    header, *rows = map(json.loads, result.dump("verify", "origins.jsonl").splitlines())
    assert header == {"model_bytes": (result.out / "model.onnx").stat().st_size}
    [row] = [row for row in rows if name in [node["name"] for node in row["nodes"]]]
    return [file for file, *_ in row["stack"]]


def from_torch(model, path):
    torch.onnx.export(model, (torch.ones(2, 4),), path, external_data=False, verbose=False)
    return path


def with_text_everywhere(model):
    """Fills each doc string and each list of metadata, and gives the model its author's."""
    waiting = [model.graph, *model.functions]
    while waiting:
        names = (message := waiting.pop()).DESCRIPTOR.fields_by_name
        for field, value in message.ListFields():
            if field.message_type:
                waiting += [value] if hasattr(value, "ListFields") else value
        if "doc_string" in names:
            message.doc_string = "confidential"
        if "metadata_props" in names:
            message.metadata_props.add(key="unheard of", value="confidential")
    onnx.helper.set_model_props(model, AUTHORS)
    model.doc_string = "Tells cats from dogs."
    return model


def annotated(text, path, domains=""):
    model = onnx.load(making.onnx_file(text, path, domains=domains))
    model.ir_version = 10  # the first in which nodes and values have metadata
    onnx.save(with_text_everywhere(model), path)
    return path


def authors_words(path):
    model = onnx.load(path)
    return model.doc_string, {entry.key: entry.value for entry in model.metadata_props}


@pytest.mark.parametrize(
    ("save", "spec"),
    [
        (making.scripted, {"precision": "fp16", "target": "tensorrt", "bundles": BUNDLES}),
        (lambda *given: making.traced(*given, torch.ones(2, 4)), {}),
        (lambda *given: making.exported(*given, torch.ones(2, 4)), {}),
        (from_torch, {}),
    ],
    ids=["scripted", "traced", "pt2", "onnx"],
)
def test_lines_are_in_a_dump_and_in_no_artifact(convert, tensorrt, tmp_path, save, spec):
    result = convert(save(Layers().eval(), tmp_path / "confidential.pt2"), X, **spec)
    assert result.report.status == "succeeded", result.report.failure
    assert leaks(result.report, result.out) == {}
    assert __file__ in files_of(result, "Tanh")


def test_subgraphs_and_manifests_name_no_file_on_either_route(convert, converter, tmp_path):
    result = convert(Flow(), FREE_X, bundles=BUNDLES)
    assert __file__ in result.warnings["branch-not-tested"].summary
    assert leaks(result.report, result.out) == {}
    assert __file__ in files_of(result, "Tanh")

    recipe = result.report.recipe.model_copy(update={"route": DeprecatedExporter.name})
    spec = Spec.model_validate({"inputs": [FREE_X], "target": "onnx", "bundles": BUNDLES})
    report = converter.convert(tmp_path / "model.pt", result.out, spec, recipes=[recipe])
    assert (report.status, report.attempts[-1].route) == ("succeeded", DeprecatedExporter.name)
    assert leaks(report, result.out) == {}


def test_a_repaired_graph_keeps_its_lines_outside_the_file(convert, tensorrt):
    result = convert(Selects(), X, target="tensorrt", repairs="all")
    assert result.report.repairs[0].location.file == __file__
    assert leaks(result.report, result.out) == {}


@pytest.mark.parametrize("save", [making.traced, making.exported])
def test_an_operators_reproducer_has_no_stack_trace(diagnose, tmp_path, save):
    model = save(Eigenvalues(), tmp_path / "model.pt2", torch.rand(3, 3))
    result = diagnose(model, {"name": "x", "shape": [3, 3]})
    assert result.report.failure.reproducer
    assert leaks(result.report, result.out) == {}


def test_a_failed_build_leaves_a_stripped_graph_and_reproducer(diagnose, tensorrt, tmp_path):
    text = "g (float[3,3] x) => (float y) <float[1] w = {2}> { s = Mul(x, w) y = Det(s) }"
    result = diagnose(annotated(text, tmp_path / "m.onnx"), target="tensorrt", repairs="none")
    assert {item.name for item in result.report.artifacts} == {"model.onnx", "reproducer.zip"}
    assert leaks(result.report, result.out) == {}


@pytest.mark.parametrize("spec", [{"precision": "fp16"}, {"target": "tensorrt"}])
def test_an_upload_keeps_what_its_author_says_of_the_model(convert, tensorrt, tmp_path, spec):
    text = "g (float[3,3] x) => (float y) { s = Tanh(x) y = Det(s) }"
    result = convert(upload := annotated(text, tmp_path / "m.onnx"), **spec)
    assert result.report.lowering or result.report.repairs
    assert authors_words(result.out / "model.onnx") == authors_words(upload)
    assert leaks(result.report, result.out) == {}


@pytest.mark.parametrize("most_inline", [2**30, 0], ids=["one file", "external data"])
def test_saving_strips_every_part_and_loading_restores_the_nodes(
    tmp_path, monkeypatch, most_inline
):
    text = """g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] t) { t = local.Twice(x) },
                   else_branch = b () => (float[2] e) { e = Constant<value = float[2] {1, 2}>() }>
    }
    <domain: "local", opset_import: ["": 18]> Twice (v) => (r) { r = Add(v, v) }"""
    proto = onnx.load(making.onnx_file(text, tmp_path / "m.onnx", domains=', "local": 1'))
    proto.ir_version = 10
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(5000.0), "w"))
    model = ir.from_proto(with_text_everywhere(proto))
    for index, node in enumerate(model.graph.all_nodes()):
        node.metadata_props["place"] = str(index)
    monkeypatch.setattr(graphs, "_MOST_INLINE_BYTES", most_inline)
    files = stripping.save(model, file := tmp_path / "model.onnx")
    assert [b"confidential" in each.read_bytes() for each in files] == [False] * (
        1 + (not most_inline)
    )
    onnx.checker.check_model(file, full_check=True)
    assert authors_words(file) == ("Tells cats from dogs.", AUTHORS)
    loaded = stripping.load(file)
    assert loaded.graph.initializers["w"].const_value.numpy()[-1] == 4999
    for ours, theirs in zip(loaded.graph.all_nodes(), model.graph.all_nodes(), strict=True):
        assert ours.metadata_props == theirs.metadata_props != {}
