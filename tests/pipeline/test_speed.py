"""What makes a job quick changes nothing of its result."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from modelkiln import Converter, Limits, Spec
from modelkiln.graph import graphs
from tests import making


def test_the_onnx_writer_gives_what_protobuf_would(tmp_path):
    numbers = np.random.default_rng(0).standard_normal([64, 130], np.float32)
    tensors = [
        *(
            ir.Tensor(array)
            for array in (numbers, numbers.T, numbers[:2, :2], numbers > 0, numbers[:0])
        ),
        ir.Tensor(numbers.astype(ir.DataType.BFLOAT16.numpy())),
        ir.Tensor((numbers > 0).astype(ir.DataType.INT4.numpy())),
        ir.from_proto(onnx.helper.make_tensor("", 1, numbers.shape, numbers.ravel().tolist())),
        ir.StringTensor([b"text"] * 2000, shape=ir.Shape([2000])),
    ]
    model = ir.load(
        making.onnx_file("g (float[1] x) => (float[1] y) { y = Relu(x) }", tmp_path / "m.onnx")
    )
    model.metadata_props["made"] = "here"
    for index, tensor in enumerate(tensors):
        model.graph.register_initializer(ir.val(f"w{index}", const_value=tensor))
    [file] = graphs.save(model, tmp_path / "saved.onnx")
    ours, theirs = onnx.load(file), ir.to_proto(model)
    for got, wanted in zip(ours.graph.initializer, theirs.graph.initializer, strict=True):
        assert got.name == wanted.name
        np.testing.assert_array_equal(*map(onnx.numpy_helper.to_array, (got, wanted)), strict=True)
    for proto in (ours, theirs):
        proto.graph.ClearField("initializer")
    assert ours == theirs


@pytest.fixture(scope="module")
def converter():
    """With the second core that an early build needs, which `make test` does not give a job."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "2")
        own = Converter()
    with own:
        yield own


def slowly(event):
    """Keeps `inspect` and `verify` waiting, as a large model would."""
    is_verifying = event.type == "stage_started" and event.stage == "verify"
    if is_verifying or (event.type == "dump" and event.name == "code.py"):
        Event().wait(0.4)


def test_an_engine_that_was_built_ahead_is_reported_as_any_other(convert, tensorrt):
    plain = convert(model := nn.Linear(4, 4), making.FREE_X, target="tensorrt")
    ahead = convert(model, making.FREE_X, target="tensorrt", on_event=slowly)
    assert "began while the graph was being verified" in ahead.log("build")
    assert "TensorRT" not in ahead.log("verify")
    assert (ahead.report.engine, ahead.report.warnings) == (
        plain.report.engine,
        plain.report.warnings,
    )
    assert [a.name for a in ahead.report.artifacts] == ["model.onnx", "model.engine"]
    assert ahead.dump("build", "layers.txt") == plain.dump("build", "layers.txt")


def test_a_large_onnx_upload_is_built_ahead_and_verified(convert, tensorrt, tmp_path):
    text = "g (float[N, 4] x) => (float[N, 300000] y) { y = MatMul(x, w) }"
    model = ir.load(file := making.onnx_file(text, tmp_path / "wide.onnx"))
    weights = ir.tensor(np.random.default_rng(0).standard_normal([4, 300_000], np.float32))
    model.graph[0].replace_input_with(1, value := ir.val("w", const_value=weights))
    model.graph.register_initializer(value)
    ir.save(model, file)
    result = convert(file, making.X, target="tensorrt", on_event=slowly)
    assert "began while the graph was being verified" in result.log("build")
    assert result.report.checks[0].stage == "verify"
    assert result.report.outputs[0].shape[1] == 300_000


def test_it_is_not_released_if_the_graph_fails_verification(convert, tensorrt):
    model, exact = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Softmax(1)), {"rtol": 0, "atol": 0}
    limits = Limits(diagnosis_seconds=0)
    result = convert(
        model, making.X, target="tensorrt", tolerance=exact, on_event=slowly, limits=limits
    )
    assert (result.code, result.report.artifacts, result.report.engine) == (
        "value-mismatch",
        [],
        None,
    )


def test_a_graph_that_it_is_refused_is_repaired_as_ever(convert, tensorrt):
    pool = nn.MaxPool2d(2, dilation=2)
    result = convert(pool, "x:1x1x8x8", target="tensorrt", on_event=slowly)
    assert (result.report.status, len(result.report.repairs)) == ("succeeded", 1)


def test_jobs_at_once_share_the_cores(converter, convert, endless, tmp_path):
    def threads():
        return int(convert(nn.ReLU(), making.X).log("inspect").split(" thread")[0].split()[-1])

    alone, running, cancel = threads(), Event(), Event()
    with ThreadPoolExecutor(1) as thread:
        options = {"on_event": lambda _: running.set(), "cancel": cancel}
        thread.submit(
            converter.convert, endless, tmp_path / "other", Spec(inputs=[making.X]), **options
        )
        running.wait(60)
        try:
            assert threads() == max(alone // 2, 1)
        finally:
            cancel.set()


@pytest.mark.parametrize("form", ["script", "external"])
def test_a_model_that_will_not_fit_is_told_before_it_is_loaded(convert, tmp_path, form):
    weights = torch.zeros(60_000_000)
    if form == "script":
        (module := nn.Identity()).register_buffer("weights", weights)
        file = making.scripted(module, tmp_path / "m.pt")
    else:
        model = ir.load(
            file := making.onnx_file(
                "g (float[1] x) => (float[1] y) { y = Relu(x) }", tmp_path / "m.onnx"
            )
        )
        model.graph.register_initializer(ir.val("w", const_value=ir.Tensor(weights.numpy())))
        ir.save(model, file, external_data="m.data")
    result = convert(file, making.X, limits=Limits(memory=850 * 10**6))
    assert (result.code, result.report.model) == ("out-of-memory", None)
    assert "0.24 GB of weights" in result.report.failure.cause


@pytest.mark.parametrize(
    "call",
    [
        "--help",
        "convert --help",
        "convert missing.pt --out o",
        "convert {} --precision fp4 --out o",
        "validate nowhere",
    ],
)
def test_help_and_wrong_calls_import_no_torch(call, linear, tmp_path):
    code = "import sys, atexit; atexit.register(lambda: print('loaded', *sys.modules))\n"
    code += "from app.cli import main; sys.exit(main())"
    ended = subprocess.run(
        [sys.executable, "-c", code, *call.format(linear).split()],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert ended.returncode == (0 if "--help" in call else 2)
    assert not {"torch", "numpy", "onnx"} & set(ended.stdout.rpartition("loaded")[2].split())
