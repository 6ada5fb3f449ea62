"""Every name of TensorRT's that we use is in the real bindings of each classic release."""

import ctypes
import importlib.util
import logging
import re
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pydantic
import pytest

from modelkiln.targets.tensorrt import cuda_runtime
from tests.running import ROOT
from tests.targets.tensorrt import api_uses, classic
from tests.targets.tensorrt.classic import RELEASES

POLYGRAPHY = Path(importlib.util.find_spec("polygraphy").origin).parent
TARGET, EXTENSIONS = ROOT / "modelkiln/targets/tensorrt", ROOT / "modelkiln/extensions"

# What a release may lack. test_bindings.py runs each other branch over that release's bindings.
OF_TENSORRT_8_2 = {
    "ICudaEngine.binding_is_input",
    "ICudaEngine.get_binding_dtype",
    "ICudaEngine.get_binding_name",
    "ICudaEngine.is_shape_binding",
    "ICudaEngine.num_bindings",
    "IExecutionContext.get_binding_shape",
    "IExecutionContext.set_binding_shape",
    "IExecutionContext.set_shape_input",
}
OF_RTX = {"tensorrt.ComputeCapability", "IExecutionContext.is_stream_capturable"}
GONE_IN_11 = {"BuilderFlag.FP16", "ICudaEngine.get_device_memory_size_for_profile"}
# Names that are computed. test_bindings.py tries each value that they can have.
COMPUTED = {
    "BuilderFlag.*",
    "HardwareCompatibilityLevel.*",
    "IBuilderConfig.*",
    "PluginFieldType.*",
}
# Polygraphy asks before it uses the first two, and uses the others only if given a setting.
SPARED_BY_POLYGRAPHY = {
    "ICudaEngine.get_aliased_input_tensor",
    "IExecutionContext.active_optimization_profile",
    "ICudaEngine.get_device_memory_size_for_profile",
    "ICudaEngine.minimum_weight_streaming_budget",
    "ICudaEngine.weight_streaming_budget",
}


@cache
def releases():
    return {release: classic.run(release, api_uses.describe) for release in RELEASES}


@cache
def sources():
    return {file: file.read_text() for file in sorted((ROOT / "modelkiln").rglob("*.py"))}


@cache
def familiar():
    """The attributes of our own classes, of Python's, and of the other libraries'."""
    from tests.validate.no_gpu import Cuda

    files = ("backend/base/runner.py", "backend/trt/runner.py", "cuda/cuda.py")
    texts = [(POLYGRAPHY / file).read_text() for file in files]
    defined = re.compile(r"(?:def |class |self\.)(\w+)|^    (\w+)(?:: | = )", re.MULTILINE)
    names = {a or b for text in (*texts, *sources().values()) for a, b in defined.findall(text)}
    kinds = [
        str,
        bytes,
        list,
        dict,
        set,
        int,
        Path,
        re.Pattern,
        re.Match,
        ExitStack,
        logging.Logger,
    ]
    kinds += [np.ndarray, np.dtype, ctypes.c_int, pydantic.BaseModel, Cuda]
    kinds += [ir.Model, ir.Graph, ir.Node, ir.Value, ir.Shape, ir.node("Relu", []).attributes]
    return names.union(*map(dir, kinds))


def uses_in(texts):
    reader = api_uses.Reader(releases().values(), familiar())
    for file, text in texts.items():
        reader.read(text, file)
    return reader.uses


@cache
def our_uses():
    """In a file that names neither the module nor `Any`, only TensorRT's own words are suspect."""
    holding, near = {}, {}
    for file, text in sources().items():
        if re.search(r"\.api\b|\btrt\.\w", text) or (file.parent == TARGET and "Any" in text):
            holding[str(file.relative_to(ROOT))] = text
        elif file.parent in (TARGET, EXTENSIONS):
            near[str(file.relative_to(ROOT))] = text
    words = {name for each in releases().values() for members in each.values() for name in members}
    return uses_in(holding) + [use for use in uses_in(near) if use.name in words]


def faults(uses, release):
    found = ((use, use.fault_in(releases()[release])) for use in uses)
    return {str(use): f"{fault} at {use.place}" for use, fault in found if fault}


@pytest.mark.parametrize("release", RELEASES)
def test_each_name_that_we_use_exists_and_takes_our_arguments(release):
    """For a fault that begins with ?, add the variable to api_uses.BY_NAME or its type above."""
    lacking = OF_TENSORRT_8_2 | OF_RTX | COMPUTED | (GONE_IN_11 if release >= "11" else set())
    found = faults(our_uses(), release)
    assert {name: fault for name, fault in found.items() if name not in lacking} == {}
    assert set(found) == lacking


def test_the_uses_are_found_in_every_part_that_has_some():
    files = {Path(use.place.split(":")[0]).stem for use in our_uses()}
    assert files >= {
        "engine",
        "reproduce",
        "runner",
        "network",
        "options",
        "timing_cache",
        "logger",
    }
    assert len(set(map(str, our_uses()))) > 140


@pytest.mark.parametrize("release", RELEASES)
def test_each_name_that_polygraphys_runner_and_our_example_use_exists(release):
    files = [POLYGRAPHY / "backend/trt/runner.py", ROOT / "examples/plugins/soft_clip.py"]
    uses = uses_in({file.name: file.read_text() for file in files})
    uses = [use for use in uses if use.owner not in (api_uses.UNKNOWN, api_uses.CALLBACKS)]
    assert "IExecutionContext.execute_async_v3" in map(str, uses)
    found = faults(uses, release)
    assert {name: why for name, why in found.items() if name not in SPARED_BY_POLYGRAPHY} == {}


@pytest.mark.parametrize(
    ("code", "release", "name", "fault"),
    [
        ("flavour.api.BuilderFlag.INT8", "11.4", "BuilderFlag.INT8", "missing"),
        ("config.max_workspace_size = 1", "10.3", "IBuilderConfig.max_workspace_size", "missing"),
        ("builder.num_DLA_cores = 1", "10.3", "Builder.num_DLA_cores", "read-only"),
        ("a = trt.Runtime(x)\na.load_engine(x)", "10.16", "Runtime.load_engine", "missing"),
        ("engine.get_tensor_name()", "10.16", "ICudaEngine.get_tensor_name", "called wrongly"),
        ("config.set_flag(1, 2)", "11.4", "IBuilderConfig.set_flag", "called wrongly"),
        ("builder.create_network(flag=0)", "11.4", "Builder.create_network", "called wrongly"),
        ("hasattr(engine, 'num_profiles')", "10.3", "ICudaEngine.num_profiles", "missing"),
        ("layer.type.name == 'ATTENTION_INPUT'", "10.3", "LayerType.ATTENTION_INPUT", "missing"),
        (
            "class A(trt.IOutputAllocator):\n def regrow(s): ...",
            "10.3",
            "callbacks.regrow",
            "missing",
        ),
        ("def f(stranger): stranger.get_tensor_name(0)", "10.3", "?.get_tensor_name", "missing"),
    ],
)
def test_a_wrong_use_is_found(code, release, name, fault):
    [(found, why)] = faults(uses_in({"new.py": code}), release).items()
    assert (found, why.partition(" at ")[0]) == (name, fault)


def test_each_call_of_cudas_runtime_that_the_stand_in_answers_is_a_real_one():
    from tests.validate.no_gpu import Cuda

    real = ctypes.CDLL(str(next(cuda_runtime.folder_for_the_driver().glob("libcudart.so.*"))))
    assert [name for name in dir(Cuda) if name.startswith("cuda") and not hasattr(real, name)] == []
