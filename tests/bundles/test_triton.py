import json

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format
from torch import nn
from tritonclient.grpc import model_config_pb2 as schema

from modelkiln.bundles.triton_config import Config
from modelkiln.contracts.report import Artifact
from modelkiln.runners.engines import Binding
from tests.making import FREE_X, X
from tests.validate.graphs import FIRST, KEPT, RELU, SCORES, TWO_PROFILES, X10, N

TRITON = {"bundles": ["triton"]}


def config_of(result):
    text = (result.unpacked("triton") / "models/model/config.pbtxt").read_text()
    return text_format.Parse(text, schema.ModelConfig())


def tensors(listed):
    return [(item.name, schema.DataType.Name(item.data_type), list(item.dims)) for item in listed]


def test_an_engine_is_served_as_a_plan_with_its_batch(gpu, job):
    result = job(RELU, FREE_X, **TRITON)
    config, folder = config_of(result), result.folder / "triton"
    assert (config.name, config.platform, config.max_batch_size) == ("model", "tensorrt_plan", 8)
    assert tensors([*config.input, *config.output]) == [(n, "TYPE_FP32", [4]) for n in "xy"]
    assert config.HasField("dynamic_batching")
    assert "triton-gets-onnx" not in result.warnings
    manifest = json.loads((folder / "manifest.json").read_text())
    hashes = {item["path"]: item["sha256"] for item in manifest["files"]}
    assert hashes == {path: Artifact.of(folder / path).sha256 for path in hashes}
    assert hashes["models/model/1/model.plan"] == result.report.artifacts[1].sha256
    assert [check["stage"] for check in manifest["checks"]] == ["verify", "validate"]
    assert manifest["versions"] == result.report.versions


def test_every_profile_is_listed_and_requests_are_then_not_joined(gpu, job):
    config = config_of(job(RELU, FREE_X, engine=TWO_PROFILES, **TRITON))
    assert list(config.instance_group[0].profile) == ["0", "1"]
    assert (config.max_batch_size, list(config.input[0].dims)) == (0, [-1, 4])


def test_an_input_that_holds_sizes_is_marked(gpu, job):
    config = config_of(job(FIRST, X10, N, **TRITON))
    assert [item.is_shape_tensor for item in config.input] == [False, True]
    assert tensors(config.input)[1] == ("n", "TYPE_INT64", [1])


@pytest.mark.parametrize(
    ("runtime", "text", "why"),
    [
        ("tensorrt-rtx", RELU, "TensorRT-RTX"),
        ("tensorrt", "g (float[N,4] x) => (float y) { y = ReduceMax<keepdims=0>(x) }", "no axes"),
    ],
)
def test_an_engine_that_triton_cannot_load_gives_way_to_the_onnx_file(gpu, job, runtime, text, why):
    gpu.runtime = runtime
    result = job(text, FREE_X, **TRITON)
    assert config_of(result).platform == "onnxruntime_onnx"
    assert why in result.warnings["triton-gets-onnx"]
    assert why in (result.folder / "triton/README.txt").read_text()
    [served] = (result.folder / "triton/models/model/1").iterdir()
    assert Artifact.of(served) == result.report.artifacts[0]
    manifest = json.loads((result.folder / "triton/manifest.json").read_text())
    assert [check["stage"] for check in manifest["checks"]] == ["verify"]
    assert (manifest["engine"], manifest["measurements"]) == (None, None)


@pytest.mark.parametrize(
    ("result", "body", "x", "batch", "dims"),
    [
        ("float[N,4]", "Softmax<axis=1>(x)", FREE_X, 8, [4]),
        ("float[N,4]", "Softmax<axis=0>(x)", FREE_X, 0, [-1, 4]),
        ("float[N,4]", "Relu(x)", FREE_X | {"min_shape": [2, 4]}, 0, [-1, 4]),
        ("float[N,4]", "Relu(x)", X, 0, [2, 4]),
        ("float[4,N]", "Transpose(x)", FREE_X, 0, [4, -1]),
        ("float[M,4]", "Concat<axis=0>(x, x)", FREE_X, 0, [-1, 4]),
        ("int64[N]", "ArgMax<axis=1, keepdims=0>(x)", FREE_X, 8, [1]),
        ("float", "ReduceMax<keepdims=0>(x)", FREE_X, 0, [1]),
    ],
)
def test_requests_are_joined_only_if_rows_stay_apart(job, result, body, x, batch, dims):
    text = f"g (float[N,4] x) => ({result} y) {{ y = {body} }}"
    config = config_of(job(text, x, target="onnx", **TRITON))
    assert (config.max_batch_size, list(config.output[0].dims)) == (batch, dims)
    assert config.HasField("dynamic_batching") == bool(batch)
    # Triton refuses an empty reshape in a model that does not batch.
    assert config.output[0].HasField("reshape") == (result == "int64[N]")


@pytest.mark.parametrize(
    "spec", [{"precision": "bf16"}, {"tolerance": {"rtol": 0.1, "atol": 0.1}}], ids=["bf16", "own"]
)
def test_a_wide_tolerance_does_not_hide_that_rows_mix(job, spec):
    text = """g (float[N,4] x) => (float[N,4] y) <float little = {0.005}>
        { all = ReduceMax<keepdims=0>(x) part = Mul(all, little) y = Add(x, part) }"""
    assert config_of(job(text, FREE_X, target="onnx", **spec, **TRITON)).max_batch_size == 0
    assert config_of(job(RELU, FREE_X, target="onnx", **spec, **TRITON)).max_batch_size == 8


def test_the_counts_of_padded_outputs_are_served_and_explained(tensorrt, job):
    result = job(KEPT, SCORES, repairs="all", **TRITON)
    if not (count := result.report.outputs[0].count):
        return  # classic TensorRT takes the graph as it is
    assert count.output in [output.name for output in config_of(result).output]
    assert f"'{count.output}' says how much" in (result.folder / "triton/README.txt").read_text()


def test_a_bf16_graph_is_bundled_in_a_form_that_onnx_runtime_runs(job):
    model, x = nn.Conv1d(2, 2, 3), {"name": "x", "shape": [1, 2, 8]}
    result = job(model, x, target="onnx", precision="bf16", **TRITON)
    session = onnxruntime.InferenceSession(result.unpacked("triton") / "models/model/1/model.onnx")
    assert session.run(None, {"x": np.ones((1, 2, 8), np.float32)})[0].shape == (1, 2, 6)
    assert "simulation" in result.warnings["triton-gets-onnx"]


def test_names_stay_text_and_every_type_has_its_name():
    name = 'a"} backend: "python" \\ é\n#'
    types = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
    bindings = [Binding(name, dtype, (0, 3), is_input=True) for dtype in types]
    config = text_format.Parse(Config(True, bindings, 0, dla_core=1).text(), schema.ModelConfig())
    assert {(item.name, *item.dims) for item in config.input} == {(name, -1, 3)}
    assert (len({item.data_type for item in config.input}), config.backend) == (len(types), "")
    assert config.instance_group[0].secondary_devices[0].device_id == 1
