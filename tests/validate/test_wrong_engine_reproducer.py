"""reproducer.zip of an engine that nothing cures, with its script run over the stand-in."""

import ctypes
import json
import runpy
import shlex
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.inputs import Input
from modelkiln.runners import gpu as driver
from modelkiln.targets.base import BuildOrder
from tests.making import FREE_X
from tests.validate.graphs import SAMPLES, two_layers
from tests.validate.miscompiling import FromLevel, InFusion, InInt8

NONE = {"repairs": "none"}


class Secret(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.scale = nn.Linear(4, 4), nn.Parameter(torch.full((4,), 0.8125))

    def forward(self, x):
        x = self.first(x).sin().cos() * self.scale  # a trade secret
        return x.tanh().exp()


@pytest.fixture
def reproduce(gpu, monkeypatch, capsys):
    """Runs reproduce.py. TensorRT parses and builds, and the stand-in's engine takes its place."""
    from tests.validate import no_gpu

    def run(folder):
        class Builder:
            def __init__(self, logger):
                self.real = no_gpu.real.Builder(logger)

            def __getattr__(self, name):
                return getattr(self.real, name)

            def create_optimization_profile(self):
                self.profile = self.real.create_optimization_profile()
                return self.profile

            def build_serialized_network(self, network, config):
                assert self.real.build_serialized_network(network, config)
                inputs = []
                for tensor in map(network.get_input, range(network.num_inputs)):
                    least, usual, most = map(list, self.profile.get_shape(tensor.name))
                    inputs.append(
                        Input(name=tensor.name, shape=usual, min_shape=least, max_shape=most)
                    )
                options = EngineOptions(optimization_level=config.builder_optimization_level)
                file, shapes = folder / "model.onnx", ShapeRange(inputs)
                return gpu.engine(BuildOrder(file, shapes, [], [], False, folder, None, options))

        (api := no_gpu.api()).Builder = Builder
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
            patch.setitem(sys.modules, "tensorrt", api)
            patch.setattr(ctypes, "CDLL", {"libcuda.so.1": no_gpu.CUDA}.__getitem__)
            patch.setattr(sys, "argv", ["reproduce.py"])
            patch.syspath_prepend(folder)
            runpy.run_path(str(folder / "reproduce.py"), run_name="__main__")
        for script in ("engine", "tally"):
            sys.modules.pop(script, None)
        return ended.value.code, capsys.readouterr().out

    return run


def unpacked(result):
    with zipfile.ZipFile(result.folder / result.report.failure.reproducer) as archive:
        archive.extractall(folder := result.folder / "unpacked")
    return folder


def operators(folder):
    nodes = onnx.load(folder / "model.onnx").graph.node
    return [node.op_type for node in nodes if node.op_type != "Cast"]


def polygraphy_script(folder, monkeypatch):
    """What the README's command would run, as Polygraphy itself reads it."""
    from polygraphy.tools.run import Run

    [line] = (each for each in (folder / "README.txt").open() if "polygraphy run" in each)
    monkeypatch.chdir(folder)
    arguments = (tool := Run()).setup_parser().parse_args([*shlex.split(line)[2:], "--gen", "p.py"])
    tool.parse(arguments)
    tool.run(arguments)
    arguments.gen_script.close()
    return Path("p.py").read_text()


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.long)])
def test_it_holds_the_two_nodes_at_fault_and_nothing_of_the_users(
    gpu, job, reproduce, monkeypatch, precision
):
    monkeypatch.setattr(driver, "driver_version", lambda: "580.65")
    gpu.planted = [InFusion("Tanh", after="Mul")]
    result = job(Secret(), FREE_X, samples=SAMPLES, precision=precision, **NONE)
    folder, about = unpacked(result), result.report.reproducer
    assert operators(folder) == ["Mul", "Tanh"]
    assert (about.real_weights, about.real_inputs, about.exhaustive) == (False, False, True)
    everything = b"".join(file.read_bytes() for file in folder.iterdir())
    weights = [np.full(4, 0.8125, dtype).tobytes() for dtype in (np.float32, np.float16)]
    private = [b"trade secret", Path(__file__).name.encode(), bytes(result.folder), *weights]
    assert [each for each in private if each in everything] == []
    versions = json.loads((folder / "versions.json").read_text())
    assert [versions[key] for key in ("tensorrt", "gpu", "driver")] == ["10.3", "Card", "580.65"]
    assert "--onnx=model.onnx" in (folder / "build.sh").read_text()
    status, said = reproduce(folder)
    assert (status, "differs in 8 of 8 places" in said) == (1, True)
    gpu.planted = []
    assert reproduce(folder)[0] == 0


def test_a_fault_that_needs_the_range_and_the_options_keeps_them(gpu, job, reproduce, monkeypatch):
    class WithFreeBatch(FromLevel):
        def finds(self, model, options):
            return super().finds(model, options) * model.graph.inputs[0].shape.is_dynamic()

    gpu.planted = [WithFreeBatch("Sin", level=5)]
    result = job(Secret(), FREE_X, engine={"optimization_level": 5}, **NONE)
    folder = unpacked(result)
    assert operators(folder)[-1] == "Sin"
    assert reproduce(folder)[0] == 1
    script = polygraphy_script(folder, monkeypatch)
    for part in ("builder_optimization_level=5", "max=[8, 4]", "strongly_typed=True", "load_data"):
        assert part in script


def test_weights_and_samples_that_the_fault_needs_stay_and_are_declared(gpu, job):
    class OnNegativeWeights(FromLevel):
        def finds(self, model, options):
            weights = (value.const_value.numpy() for value in model.graph.initializers.values())
            return super().finds(model, options) * any((each < 0).any() for each in weights)

    torch.manual_seed(0)
    gpu.planted = [OnNegativeWeights("Sin")]
    assert job(Secret(), FREE_X, **NONE).report.reproducer.real_weights
    gpu.planted, gpu.faults = [], {"Relu": "Abs"}
    about = job(nn.ReLU(), FREE_X, samples=SAMPLES, **NONE).report.reproducer
    assert (about.real_weights, about.real_inputs) == (False, True)


@pytest.mark.long
def test_an_int8_part_keeps_its_scales(gpu, job, reproduce):
    gpu.planted = [InInt8("Gemm", width=8)]
    folder = unpacked(job(two_layers(), FREE_X, precision="int8", samples=SAMPLES, **NONE))
    assert operators(folder).count("DequantizeLinear") == 2
    assert reproduce(folder)[0] == 1
    gpu.planted = []
    assert reproduce(folder)[0] == 0


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 8)

    def forward(self, ids):
        return self.table(ids).tanh()


def test_what_earlier_layers_gave_is_not_packed_as_inputs(gpu, job):
    gpu.planted = [FromLevel("Tanh", level=0)]
    ids = {"name": "ids", "shape": [2, 64], "dtype": "int64", "low": 0, "high": 49}
    done = job(model := Embedded(), ids, **NONE)
    about = done.report.reproducer
    assert (about.real_weights, about.real_inputs) == (False, False)
    with zipfile.ZipFile(done.folder / "reproducer.zip") as archive:
        [packed] = np.load(archive.extract("inputs.npz", done.folder)).values()
    assert packed.shape == (2, 64, 8)
    assert np.isin(packed, model.table.weight.detach().numpy()).mean() < 0.1
