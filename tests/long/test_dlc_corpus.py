"""The corpus as DLC files, each at its usual shape. A success is checked again, on new inputs."""

import json
import zipfile
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import tensors
import torch
import torchvision  # noqa: F401  (registers the operators that detection models use)
from run import UPLOADS, names_in

from modelkiln import Limits, Spec
from modelkiln.targets.dlc.provider import Provider
from modelkiln.targets.dlc.simulator import Simulation, in_pieces
from tests.figures import claimed
from tests.targets.dlc.conftest import qnn  # noqa: F401

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("qnn")]


def verdict(converter, models, name, out, seconds):
    """`converted`, the code of its failure, or `WRONG`; and what more there is to say."""
    fields = json.loads((models / f"{name}.spec.json").read_text())
    for item in fields["inputs"]:
        item.pop("min_shape", None)
        item.pop("max_shape", None)
    upload = next(file for suffix in UPLOADS if (file := models / f"{name}{suffix}").exists())
    spec = Spec(**fields, target="dlc", repairs="all")
    report = converter.convert(upload, out, spec, limits=Limits(seconds=seconds))
    if report.failure:
        assert report.failure.hints
        assert not list(out.rglob("*.dlc"))
        return report.failure.code, report.failure.cause
    assert [check.stage for check in report.checks] == ["verify", "validate"]
    assert "model" in zipfile.ZipFile(out / "model.dlc").namelist()
    original = models / f"{name}.reference"
    original = torch.jit.load(original if original.exists() else upload).eval()
    if fault := disagreement(original, fields, out / "model.onnx", report):
        return "WRONG", fault
    return "converted", f"pieces={report.dlc.pieces} repairs={len(report.repairs)}"


def disagreement(original, fields, file, report):
    model, provider, rng = ir.load(file), Provider.installed(), np.random.default_rng(0)
    whole = report.dlc.pieces == 1
    pieces = [provider.simulate(file)] if whole else list(in_pieces(provider, model))
    simulation = Simulation("", pieces, [value.name for value in model.graph.outputs])
    for _ in range(2):
        feed = tensors.draw(fields, rng)
        with torch.no_grad(), torch.jit.optimized_execution(False):
            result = original(*tensors.arguments(feed), **fields.get("constants", {}))
        got = simulation.run({i.name: feed[i.name].astype(i.dtype) for i in report.inputs})
        for output, wanted in zip(report.outputs, tensors.flatten(result), strict=True):
            values = got[output.name]
            if count := output.count:
                values = values.take(range(got[count.output].item()), count.axis)
            scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1)
            tolerance = (1e-3, 1e-4 * scale) if wanted.dtype.kind == "f" else (0, 0)
            if values.shape != wanted.shape or not np.allclose(values, wanted, *tolerance, True):
                return f"{output.name} differs"
    return None


@pytest.fixture
def converted(converter, tmp_path):
    def judge(models, seconds):
        verdicts = {}
        for name in names_in(models):
            verdicts[name], more = verdict(converter, models, name, tmp_path / name, seconds)
            print(verdicts[name], name, more)
        print(Counter(verdicts.values()))
        assert {"WRONG", "unclassified"}.isdisjoint(verdicts.values())
        return {name for name in verdicts if verdicts[name] == "converted"}

    return judge


@pytest.mark.parametrize(("name", "seconds"), [("archives", 90), ("cases", 90), ("zoo", 150)])
def test_a_set_becomes_dlc_files_or_is_explained(built, converted, name, seconds):
    assert len(converted(built(name), seconds)) >= claimed(name, "DLC")
