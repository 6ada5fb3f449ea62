"""The operator's libraries, from a custom operator in a model to a plugin in an engine."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from app.operations.doctor import machine as doctor
from app.settings import JobLimits, Settings
from modelkiln.contracts.plugins import Plugin
from modelkiln.extensions.plugin_nodes import Wanted
from modelkiln.runners.gpu import find_gpu
from modelkiln.sandbox.libraries import Libraries
from modelkiln.targets.tensorrt import flavour, replacements
from tests import extending, making
from tests.extending import SOFT_CLIP

pytestmark = pytest.mark.usefixtures("tensorrt")

X = {"name": "x", "shape": [2, 4], "min_shape": [1, 4], "max_shape": [6, 4]}
OPERATORS = """
import torch
lab = torch.library.Library("lab", "FRAGMENT")
for schema, kernel, key in [
    ("soft_clips(Tensor x, float limit) -> Tensor", lambda x, limit: x.clamp(max=limit), "CPU"),
    ("twice(Tensor x) -> Tensor", lambda x: x + x, "CompositeImplicitAutograd"),
    ("Relu(Tensor x) -> Tensor", lambda x: x.abs(), "CPU"),
    ("shift(Tensor x, int by) -> Tensor", lambda x, by: x + by, "CPU"),
    ("bump_(Tensor(a!) x) -> Tensor(a!)", lambda x: x.add_(1), "CPU"),
    (
        "pick(Tensor x, Tensor? bias, int[] columns, bool flip, str how) -> (Tensor, Tensor)",
        lambda x, bias, columns, flip, how: (
            x[:, columns].flip(0) if flip else x[:, columns], getattr(x, how)(1)
        ),
        "CPU",
    ),
]:
    lab.define(schema)
    lab.impl(schema.partition("(")[0], kernel, key)
"""


@pytest.fixture(scope="module", autouse=True)
def _operators_for_scripting():
    demo = torch.library.Library("demo", "FRAGMENT")
    demo.define("soft_clip(Tensor x, float limit) -> Tensor")
    demo.impl("soft_clip", lambda x, limit: torch.empty_like(x), "CompositeExplicitAutograd")
    exec(OPERATORS, names := {})
    yield
    for library in (demo, names["lab"]):
        library._destroy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("libraries")


@pytest.fixture(scope="module")
def sound(folder):
    (folder / "operators.py").write_text(OPERATORS)
    extending.v2_plugin(folder / "libtally.so", extending.STATIC)
    return Libraries([SOFT_CLIP, folder])


@pytest.fixture
def install(converter, monkeypatch):
    return lambda *files: monkeypatch.setattr(converter, "_libraries", Libraries(files))


@pytest.fixture
def installed(converter, monkeypatch, sound):
    monkeypatch.setattr(converter, "_libraries", sound)


@pytest.fixture
def graph(tmp_path):
    def save(body, batch="N"):
        text = f"g (float[{batch},4] x) => (float[{batch},4] y) {{ {body} }}"
        return making.onnx_file(text, tmp_path / "m.onnx", domains=', "demo": 1')

    return save


class Clipped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(torch.ops.demo.soft_clip(hidden, 0.5) + hidden)


def test_a_custom_operator_becomes_our_plugin_in_an_engine(installed, convert):
    result = convert(Clipped(), X, target="tensorrt")
    report = result.report
    assert report.failure is None
    assert [(p.name, p.namespace, p.interface, p.library) for p in report.engine.plugins] == [
        ("soft_clip", "demo", "V3", "soft_clip.py")
    ]
    assert b"soft_clip" in (result.out / "model.engine").read_bytes()
    [node] = [node for node in onnx.load(result.out / "model.onnx").graph.node if node.domain]
    assert (node.domain, node.op_type, node.attribute[0].f) == ("demo", "soft_clip", 0.5)
    assert report.checks[0].runner.endswith("with torch for demo::soft_clip")
    assert "soft_clip(hidden" in result.warnings["needs-plugin"].location.source


def test_the_node_keeps_float32_in_a_half_precision_graph(installed, convert):
    result = convert(Clipped(), X, target="tensorrt", precision="fp16")
    assert result.report.failure is None
    assert result.report.engine.plugins[0].name == "soft_clip"
    weights = onnx.load(result.out / "model.onnx").graph.initializer
    assert onnx.TensorProto.FLOAT16 in {weight.data_type for weight in weights}


def test_an_upload_is_verified_where_torch_has_its_operator(installed, convert, graph):
    result = convert(graph("a = demo.soft_clip<limit=2.0>(x) y = Neg(a)"), X)
    assert result.report.checks[0].runner.endswith("with torch for demo::soft_clip")
    assert list(result.warnings) == ["needs-plugin"]


@pytest.mark.gpu
def test_our_plugin_runs_and_agrees_with_the_operator(installed, convert):
    if reason := flavour.installed()[-1].why_not_on(find_gpu()):
        pytest.skip(reason)
    assert convert(Clipped(), X, target="tensorrt", require_validation=True).report.engine.executed


class WithoutPlugin(nn.Module):
    def forward(self, x):
        return torch.ops.lab.soft_clips(x.exp(), 0.5)


def test_a_missing_plugin_is_named_with_its_line_and_near_matches(installed, diagnose):
    report = diagnose(WithoutPlugin(), X, target="tensorrt").report
    failure = report.failure
    assert (failure.code, failure.op) == ("plugin-missing", "lab::soft_clips")
    assert "'soft_clips', version '1', namespace '' or 'lab'" in failure.cause
    assert "'soft_clip' (version '1', namespace 'demo', in soft_clip.py)" in failure.cause
    assert "lab.soft_clips(x.exp()" in failure.location.source
    assert [artifact.name for artifact in report.artifacts] == ["model.onnx"]


def test_an_uploaded_node_builds_only_with_its_plugin(convert, install, graph):
    model = graph("[clip] y = demo.soft_clip<limit=2.0>(x)")
    failure = convert(model, X, target="tensorrt").report.failure
    assert (failure.code, failure.location.node) == ("plugin-missing", "clip")
    assert "'soft_clip', version '1', namespace '' or 'demo'" in failure.cause
    install(SOFT_CLIP)
    assert convert(model, X, target="tensorrt").report.engine.plugins[0].name == "soft_clip"


def test_another_version_is_not_taken_for_the_one_asked_for(installed, convert, graph):
    model = graph('y = demo.soft_clip<limit=2.0, plugin_version="2">(x)')
    failure = convert(model, X, target="tensorrt").report.failure
    assert failure.code == "plugin-missing"
    assert "version '2'" in failure.cause
    assert "`plugin_version`" in failure.hints[0]


def test_a_missing_operator_is_named_with_its_line_and_near_matches(install, convert):
    install(SOFT_CLIP)
    failure = convert(WithoutPlugin(), X).report.failure
    assert (failure.code, failure.op) == ("custom-operator-missing", "lab::soft_clips")
    assert "demo::soft_clip (in soft_clip.py)" in failure.hints[0]
    assert "lab.soft_clips(x.exp()" in failure.location.source


def test_a_trace_names_the_line_of_a_missing_operator(convert, tmp_path):
    model = making.traced(WithoutPlugin().eval(), tmp_path / "m.pt", torch.zeros(2, 4))
    place = convert(model).report.failure.location
    assert (place.file, place.line) == (__file__, WithoutPlugin.forward.__code__.co_firstlineno + 1)


def test_an_exported_program_takes_the_same_way(convert, install, tmp_path):
    model = making.exported(Clipped().eval(), tmp_path / "m.pt2", torch.zeros(2, 4))
    failure = convert(model).report.failure
    assert (failure.code, failure.op) == ("custom-operator-missing", "demo::soft_clip")
    assert "soft_clip(hidden" in failure.location.source
    install(SOFT_CLIP)
    report = convert(model, target="tensorrt").report
    assert (report.failure, report.checks[0].stage) == (None, "verify")
    assert report.engine.plugins[0].name == "soft_clip"


class Twice(nn.Module):
    def forward(self, x):
        return torch.ops.lab.twice(x)


def test_an_operator_made_of_torchs_own_needs_no_plugin(installed, convert):
    result = convert(Twice(), X)
    assert result.run(x=np.ones((3, 4), np.float32))["output"].tolist() == [[2] * 4] * 3
    assert not result.warnings


class Picks(nn.Module):
    def forward(self, x):
        some, total = torch.ops.lab.pick(x.sin(), None, [3, 0], True, "sum")
        return some.reshape(some.size(0) * some.size(1)), torch.ops.lab.shift(total, 2) * x[:, 0]


def test_each_kind_of_argument_survives_as_an_attribute(installed, convert):
    result = convert(Picks(), X)
    assert result.report.checks[0].runner.endswith("with torch for lab::pick, lab::shift")
    [pick] = [n for n in onnx.load(result.out / "model.onnx").graph.node if n.op_type == "pick"]
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in pick.attribute}
    assert (len(pick.input), attributes) == (1, {"columns": [3, 0], "flip": 1, "how": b"sum"})


class TooFar(nn.Module):
    def forward(self, x):
        return torch.ops.lab.shift(x, 5_000_000_000)


class Writes(nn.Module):
    def forward(self, x):
        return torch.ops.lab.bump_(x * 2)


class InABranch(nn.Module):
    def forward(self, x):
        if bool(x.sum() > 0):
            x = torch.ops.lab.shift(x, 1)
        return x


class NamedAsALayer(nn.Module):
    def forward(self, x):
        return torch.ops.lab.Relu(x)


@pytest.mark.parametrize(
    ("model", "says"),
    [
        (TooFar, "past 32 bits"),
        (Writes, "writes to an argument"),
        (NamedAsALayer, "its own Relu"),
        (InABranch, "inside a branch"),
    ],
)
def test_an_operator_that_no_plugin_can_safely_replace_is_refused(installed, diagnose, model, says):
    failure = diagnose(model(), X, target="tensorrt").report.failure
    assert says in failure.cause
    assert "torch.ops.lab" in failure.location.source


def test_a_custom_node_that_tensorrt_would_take_for_its_own_layer_is_refused(convert, graph):
    failure = convert(graph("y = demo.Relu(x)"), X, target="tensorrt").report.failure
    assert "takes demo.Relu for its own Relu" in failure.cause


@pytest.mark.parametrize("name", ["OneHot", "OnehotPlugin_TRT"])
def test_a_plugin_for_one_hot_is_told_to_be_needless(convert, graph, name):
    model = graph(f"y = demo.{name}<depth=4>(x)")
    assert "F.one_hot" in convert(model, X, target="tensorrt").report.failure.hints[0]


def test_no_replacement_is_offered_for_another_operation():
    assert replacements.hints("NMSRotated") == replacements.hints("Warp") == []


def test_a_static_plugin_that_meets_free_dimensions_has_its_own_code(installed, convert, graph):
    failure = convert(graph("y = demo.Tally(x)"), X, target="tensorrt").report.failure
    assert failure.code == "plugin-static-shapes", failure
    assert "libtally.so" in failure.cause
    assert "sees zero" in failure.cause
    assert "IPluginV3" in failure.hints[0]


def test_no_other_v2_plugin_gets_that_code(convert, install, graph, tmp_path):
    if not flavour.installed()[-1].is_rtx:
        pytest.skip("Classic TensorRT would call more of the plugin than there is.")
    for kind, batch, inputs in [(extending.DYNAMIC, "N", [X]), (extending.STATIC, 2, [])]:
        install(extending.v2_plugin(tmp_path / f"lib{kind}.so", kind))
        result = convert(graph("y = demo.Tally(x)", batch), *inputs, target="tensorrt")
        assert result.code == "tensorrt-unsupported"
        assert "takes only IPluginV3" in result.report.failure.cause


def test_bad_libraries_are_reported_and_stop_no_other_job(
    converter, install, convert, graph, tmp_path
):
    (bad := tmp_path / "bad").mkdir()
    extending.compiled(extending.ABORTS, bad / "libaborts.so")
    (bad / "libtext.so").write_text("version https://git-lfs.github.com/spec/v1\n" * 9)
    (bad / "raises.py").write_text("import a_module_that_is_absent")
    install(bad, tmp_path / "gone.so", SOFT_CLIP)
    machine = converter.machine()
    errors = {library.name: library.error for library in machine.libraries}
    assert errors.pop("soft_clip.py") is None
    assert errors == {
        "libaborts.so": "the process died of signal 6 (Aborted), after: no licence found",
        "libtext.so": "invalid ELF header",
        "raises.py": "ModuleNotFoundError: No module named 'a_module_that_is_absent'",
        "gone.so": "there is no such file",
    }
    findings = [f.status for f in doctor.judge(machine, Settings()) if f.check == "plugins"]
    assert findings == ["fault"] * 4 + ["ok"]
    assert convert(Clipped(), X, target="tensorrt").code is None
    for model in (graph("y = demo.Warp(x)"), WithoutPlugin()):
        failure = convert(model, X, target="tensorrt").report.failure
        assert failure.code == "library-failed"
        assert "libaborts.so does not load" in failure.cause


def test_a_mended_library_is_tried_again(converter, install, tmp_path):
    install(module := tmp_path / "operators.py")
    module.write_text("raise SystemExit(3)")
    assert "exited with status 1" in converter.machine().libraries[0].error
    module.write_text(OPERATORS)
    assert "lab::twice" in converter.machine().libraries[0].operators


def test_a_plugin_that_aborts_on_its_node_is_named(install, diagnose, graph, tmp_path):
    line = "        given = {"
    text = SOFT_CLIP.read_text().replace(line, f"        __import__('os').abort()\n{line}")
    (tmp_path / "aborts.py").write_text(text)
    install(tmp_path / "aborts.py")
    model = graph("a = Relu(x) [clip] y = demo.soft_clip<limit=2.0>(a)")
    failure = diagnose(model, X, target="tensorrt").report.failure
    assert (failure.code, failure.location.node) == ("library-failed", "clip")
    assert "aborts.py" in failure.cause


def test_a_plugin_that_declines_its_node_is_named(install, convert, graph, tmp_path):
    (tmp_path / "alone.py").write_text(SOFT_CLIP.read_text().replace("\noperators.", "\n# "))
    install(tmp_path / "alone.py")
    result = convert(graph("y = demo.soft_clip<bound=2.0>(x)"), X, target="tensorrt")
    assert result.code == "library-failed"
    assert "attributes (bound)" in result.report.failure.hints[0]
    assert ("not-verified" in result.warnings, result.report.checks) == (True, [])


def test_a_machine_lists_what_it_has(installed, converter):
    machine = converter.machine()
    plugins = {p.name: (p.interface, p.library, p.loaded_as) for p in machine.plugins}
    assert plugins["soft_clip"] == ("V3", "soft_clip.py", "python")
    assert plugins["Tally"] == ("V2", "libtally.so", "dynamic")
    assert plugins["ROIAlign_TRT"][1] is None
    assert machine.libraries[0].operators == ["demo::soft_clip"]


def test_the_namespace_attribute_goes_before_the_domain():
    a, b = (Plugin(name="P", version="1", namespace=space, interface="V3") for space in "ab")
    assert Wanted("P", "1", ("b", "a")).among([a, b]) is b
    assert Wanted("P", "1", ("", "c")).among([a, b]) is None


def test_the_setting_is_a_list_of_paths(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODELKILN_PLUGINS", "/opt/a.so, b.py:/opt/more,")
    assert [str(p) for p in JobLimits().plugins] == ["/opt/a.so", f"{tmp_path}/b.py", "/opt/more"]
