"""Each option reaches the real builder, or the job says why it cannot."""

import hashlib
from types import SimpleNamespace

import pytest
from torch import nn

from modelkiln import Report, Spec
from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.parsing import SpecError, validate_spec
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Output
from modelkiln.sandbox import timing_caches
from modelkiln.sandbox.timing_caches import LEFT, Loan
from modelkiln.targets.base import BuildOrder, TargetRefusal
from modelkiln.targets.tensorrt import flavour
from modelkiln.targets.tensorrt.flavour import Flavour
from modelkiln.targets.tensorrt.logger import logger_for
from modelkiln.targets.tensorrt.options import Settings
from modelkiln.targets.tensorrt.target import TensorRtTarget
from tests import making

X = {"name": "x", "shape": [2, 4], "min_shape": [1, 4], "max_shape": [8, 4]}
Y = X | {"name": "y"}
PRODUCT = """g (float[N,4] x) => (float[N,1] y) <float[4,1] w = {1, 2, 3, 4}>
    { a = MatMul(x, w) y = Relu(a) }"""


ROWS = {"axes": ["rows", None]}


def rows(least, usual, most, name="x"):
    return {"name": name, "min_shape": [least, 4], "shape": [usual, 4], "max_shape": [most, 4]}


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ({"engine": {"profiles": [[rows(1, 2, 9)]]}}, r"profiles\[0\]\[0\].*9 for axis 0.*1 to 8"),
        ({"engine": {"profiles": [[X], ["x:2x5"]]}}, r"profiles\[1\]\[0\].*fixed at 4"),
        ({"engine": {"profiles": [["xx:2x4"]]}}, "no input 'xx'; did you mean 'x'"),
        ({"engine": {"profiles": [["x:2"]]}}, "has 1 axes, but 'x' has 2"),
        ({"engine": {"profiles": [["x:2x4", "y:3x4"]]}}, "are one dimension"),
        ({"engine": {"profiles": [["x:2x4", "x:2x4"]]}}, "twice"),
        ({"engine": {"profiles": [[]]}}, "is empty"),
        ({"engine": {"profiles": [X]}}, "each a list of inputs"),
        ({"engine": {"profiles": [[X | {"low": 0, "high": 1}]]}}, "belongs in `inputs`"),
        ({"engine": {"profiles": [[X | {"values": "mask"}]]}}, "belongs in `inputs`"),
        ({"engine": {"gpu_fallback": True}}, "engine.gpu_fallback.*set dla_core"),
        ({"engine": {"dla_core": 0}}, "engine.dla_core.*not compute in fp32"),
        ({"engine": {"dla_core": 0}, "precision": "fp16"}, "only fixed shapes"),
        ({"engine": {"optimization_level": 6}}, "engine.optimization_level"),
        ({"engine": {"refit": True}, "target": "onnx"}, "engine.refit.*device"),
        ({"engine": {"tf32": True}, "target": "onnx", "bundles": "triton"}, "engine.tf32"),
        ({"engine": {"optimization_level": 0}, "target": "executorch"}, "target executorch"),
        ({"inputs": [X | {"name": "a,b"}], "bundles": "device"}, "trtexec"),
    ],
)
def test_options_that_make_no_sense_are_refused_with_the_spec(spec, says):
    with pytest.raises(SpecError, match=says):
        validate_spec({"inputs": [X | ROWS, Y | ROWS]} | spec)


def test_options_for_a_device_bundle_need_no_builder_here():
    engine = {"dla_core": "1", "profiles": [["x:2x4"]]}
    spec = {"inputs": [X], "target": "onnx", "bundles": ["device"], "precision": "fp16"}
    assert validate_spec(spec | {"engine": engine}).engine.dla_core == 1


def test_a_profile_narrows_shared_dimensions_and_leaves_the_others():
    spec = validate_spec(
        {
            "inputs": [X | ROWS, Y | ROWS, rows(1, 3, 5, "z")],
            "engine": {"profiles": [[rows(2, 4, 6, "y")]]},
        }
    )
    shapes = ShapeRange(spec.inputs)
    [profile] = profiles_of(shapes, spec.engine)
    assert shapes.shapes_at(profile.least) == {"x": [2, 4], "y": [2, 4], "z": [1, 4]}
    assert shapes.shapes_at(profile.most) == {"x": [6, 4], "y": [6, 4], "z": [5, 4]}


@pytest.fixture
def rtx(tensorrt):
    if not (found := flavour.installed()[-1]).is_rtx:
        pytest.skip("This shows what TensorRT-RTX does.")
    return found


@pytest.fixture
def build(tensorrt, tmp_path):
    """Gives the engine's bytes."""

    def run(text=PRODUCT, cache=None, **options):
        shapes = ShapeRange(Spec(inputs=[X]).inputs)
        file, outputs = (
            making.onnx_file(text, tmp_path / "m.onnx"),
            [Output(name="y", dtype="float32")],
        )
        order = BuildOrder(
            *(file, shapes, outputs, [], True, tmp_path, lambda *_: None, EngineOptions(**options)),
            timing_cache=cache,
        )
        return TensorRtTarget().build(order).file.read_bytes()

    return run


@pytest.fixture
def configs(tensorrt, monkeypatch):
    """Each configuration that the real builder was given."""
    api, seen = flavour.installed()[-1].api, []
    real = api.Builder.build_serialized_network

    def watched(builder, network, config):
        seen.append(config)
        return real(builder, network, config)

    monkeypatch.setattr(api.Builder, "build_serialized_network", watched)
    return seen


def test_each_option_reaches_the_builder(build, configs):
    api = flavour.installed()[-1].api

    def told(**options):
        configs.clear()
        build(**options)
        config, flags = configs[0], api.BuilderFlag
        return (
            config.get_flag(flags.TF32),
            config.get_flag(flags.VERSION_COMPATIBLE),
            config.builder_optimization_level,
            config.num_optimization_profiles,
            config.get_memory_pool_limit(api.MemoryPoolType.WORKSPACE) == 700 * 2**20,
        )

    assert told() == (False, False, 3, 1, False)
    assert told(
        tf32=True,
        version_compatible=True,
        optimization_level=1,
        workspace_megabytes=700,
        profiles=[[rows(1, 1, 2)], [rows(3, 4, 8)]],
    ) == (True, True, 1, 2, True)


def test_the_options_change_the_engine(rtx, build):
    plain = build()
    assert build() == plain
    assert build(tf32=True) != plain
    assert build(profiles=[[rows(1, 2, 7)]]) != plain
    assert len(build(profiles=[[rows(1, 1, 2)], [rows(3, 4, 8)]])) > 1.2 * len(plain)


def test_sparsity_and_weight_streaming_reach_the_builder(build, configs):
    flags = flavour.installed()[-1].api.BuilderFlag
    assert build(sparsity=True, weight_streaming=True)
    assert configs[0].get_flag(flags.SPARSE_WEIGHTS)
    assert configs[0].get_flag(flags.WEIGHT_STREAMING)


def test_refit_reaches_a_builder_that_has_a_gpu(tensorrt):
    found = flavour.installed()[-1]
    settings = Settings(found, EngineOptions(refit=True), has_gpu=True)
    assert settings.config(found.api.Builder(logger_for(found))).get_flag(
        found.api.BuilderFlag.REFIT
    )


@pytest.mark.parametrize(
    "options",
    [
        {"hardware_compatibility": "ampere_plus"},
        {"hardware_compatibility": "same_compute_capability"},
        {"dla_core": 0, "gpu_fallback": True, "profiles": [["x:2x4"]]},
        {"timing_cache": True},
    ],
)
def test_what_rtx_would_silently_ignore_is_an_error(rtx, build, options):
    with pytest.raises(Refusal, match=f"engine.{next(iter(options))} ") as raised:
        build(**options)
    assert raised.value.code == Code.OPTION_UNAVAILABLE


def test_a_flag_that_an_older_tensorrt_lacks_is_an_error(rtx):
    older = Flavour("tensorrt", SimpleNamespace(__version__="10.0", BuilderFlag=object))
    with pytest.raises(Refusal, match=r"engine\.version_compatible .* 10\.0 does not support it"):
        Settings(older, EngineOptions(version_compatible=True)).config(
            rtx.api.Builder(logger_for(rtx))
        )


def test_the_option_that_breaks_a_build_is_named(rtx, build):
    with pytest.raises(
        Refusal, match=r"option engine\.workspace_megabytes cannot.*limit"
    ) as raised:
        build(workspace_megabytes=1, tf32=True)
    assert not isinstance(raised.value, TargetRefusal)


def test_each_end_of_each_profile_must_build(rtx, build):
    pairs = """g (float[N,4] x) => (float[M,8] y) <int64[2] to = {-1, 8}> { y = Reshape(x, to) }"""
    build(pairs, profiles=[[rows(2, 4, 8)]])
    with pytest.raises(TargetRefusal, match=r"x \[5, 4\]") as raised:
        build(pairs, profiles=[["x:2x4"], [rows(4, 4, 5)]])
    assert raised.value.code == Code.RANGE_NOT_BUILDABLE


def test_an_unavailable_option_stops_the_job_before_the_slow_stages(rtx, convert):
    engine = {"hardware_compatibility": "ampere_plus"}
    failure = convert(nn.Linear(4, 3), X, target="tensorrt", engine=engine).report.failure
    assert (failure.code, failure.stage) == ("option-unavailable", "inspect")


def test_a_profile_is_held_to_shapes_that_come_from_the_file(convert, linear):
    failure = convert(
        linear, target="tensorrt", engine={"profiles": [["input:3x4"]]}
    ).report.failure
    assert (failure.code, failure.stage) == ("spec-mismatch", "inspect")
    assert "fixed at 2" in failure.cause


SUCCEEDED = Report(status="succeeded")


@pytest.fixture
def lend(tmp_path_factory):
    store = tmp_path_factory.mktemp("pool") / "timing"
    return lambda: Loan.of(store, tmp_path_factory.mktemp("job"))


def given(loan):
    return sorted(file.read_bytes() for file in loan.folder.iterdir())


def leave(loan, data):
    (loan.folder / LEFT).write_bytes(data)
    loan.settle(SUCCEEDED)


def test_jobs_that_overlap_lose_no_timings(lend):
    leave(lend(), b"a")
    first, second = lend(), lend()
    leave(first, b"ab")
    leave(second, b"ac")
    third = lend()
    assert given(third) == [b"ab", b"ac"]
    leave(third, b"abc")
    leave(lend(), b"abc")
    assert given(lend()) == [b"abc"]


def test_a_damaged_cache_is_dropped(lend):
    leave(loan := lend(), b"whole")
    (loan.store / f"{hashlib.sha256(b'whole').hexdigest()}.cache").write_bytes(b"who")
    assert given(lend()) == []
    assert list(loan.store.iterdir()) == []


def test_a_cache_that_may_have_crashed_the_builder_is_dropped(lend):
    leave(lend(), b"a")
    lend().settle(Report().failed(Refusal(Code.BUILD_FAILED, "").at("build")))
    loan = lend()
    assert given(loan) == [b"a"]
    loan.settle(Report().failed(Refusal(Code.CRASHED, "").at("build")))
    assert given(lend()) == []


def test_what_a_cancelled_job_half_wrote_is_not_taken(lend):
    ((loan := lend()).folder / LEFT).write_bytes(b"ha")
    loan.settle(Report().cancelled())
    assert given(lend()) == []


def test_only_a_plain_file_within_the_limit_is_taken(lend, tmp_path, monkeypatch):
    (tmp_path / "other").write_bytes(b"abc")
    ((loan := lend()).folder / LEFT).symlink_to(tmp_path / "other")
    loan.settle(SUCCEEDED)
    assert given(lend()) == []
    monkeypatch.setattr(timing_caches, "MOST_BYTES", 3)
    leave(lend(), b"abcd")
    assert given(lend()) == []


def test_a_store_that_cannot_be_written_fails_no_job(lend, caplog):
    (loan := lend()).store.write_text("a file in the folder's place")
    leave(loan, b"a")
    assert "was not saved" in caplog.text


def test_the_builder_reads_and_leaves_a_cache(build, lend, caplog, monkeypatch):
    """TensorRT-RTX has the same calls as classic TensorRT, though its cache stays empty."""
    monkeypatch.setattr(Flavour, "is_rtx", False)
    caplog.set_level("INFO")
    with pytest.raises(Refusal, match="no folder"):
        build(timing_cache=True)
    build(cache=(loan := lend()).folder, timing_cache=False)
    assert given(loan) == []
    build(cache=loan.folder)
    loan.settle(SUCCEEDED)
    build(cache=lend().folder)
    assert "starts from 1 of 1 saved files" in caplog.text


def test_a_confined_job_gets_a_copy_of_the_pools_cache(
    converter, convert, linear, lend, monkeypatch
):
    leave(loan := lend(), b"timings")
    monkeypatch.setattr(converter, "_timing_cache", loan.store)
    seen = set()

    def look(_event):
        seen.update(file.read_bytes() for file in out.glob(".modelkiln-work-*/timing/*.cache"))

    out = convert(linear).out
    assert convert(linear, on_event=look).code is None
    assert (seen, given(lend())) == ({b"timings"}, [b"timings"])
