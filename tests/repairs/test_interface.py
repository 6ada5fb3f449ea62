"""One spec gives one interface, on a TensorRT that refuses sizes from the data or takes them."""

import onnx
import onnx_ir as ir
import pytest

from modelkiln import Spec
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.pipeline import loop
from modelkiln.repairs.padding import propagation
from modelkiln.targets import TARGETS
from modelkiln.targets.base import Built, Target
from modelkiln.targets.tensorrt.repairs import miscomputed
from tests.repairs.test_conditions import (
    BUILT,
    COUNT,
    CUT,
    DOUBLED,
    IS_BRIGHT,
    REFUSED,
    STACKING,
    Case,
)

pytestmark = pytest.mark.usefixtures("tensorrt")
SCORES = "float[12] x"
KEPT = "g = Greater(x, one) j = NonZero(g) at = Gather(j, i0) a = Gather(x, at) "
MASKED = Case("", SCORES, KEPT + "y = Neg(a)", "float[?] y")
HIDDEN = Case("", SCORES, KEPT + "y = ReduceSum(a)", "float[1] y")
# Padding does not pass through a determinant.
STUCK = Case(
    "", SCORES, KEPT + "u = Unsqueeze(a, v1) w = Unsqueeze(u, v1) y = Det(w)", "float[?] y"
)
FILLING = (
    "top = ReduceMax<keepdims=0>(x) n = Cast<to=7>(top) e = SequenceEmpty<dtype=1>() "
    "all = Loop(n, yes, e) <body=b(int64 i, bool going, seq(float[3]) got) => "
    "(bool go, seq(float[3]) more) {go = Identity(going) r = Neg(x) more = SequenceInsert(got, r)}>"
    " y = ConcatFromSequence<axis=0, new_axis=1>(all)"
)
# With two classes, classic TensorRT also gets a repair of its own for the suppression.
BOXES = "float[1,6,4] x, float[1,2,6] s"
NMS = "y = NonMaxSuppression(x, s, v5, one, zero)"


class Accepting(Target):
    """Takes NonZero, NMS and outputs of any size, as classic TensorRT does, and all else too."""

    title = "a TensorRT"

    def build(self, order):
        (file := order.folder / "model.engine").write_bytes(b"")
        return Built(file, None, [])

    def why_not_runnable(self):
        return "It is a stand-in."

    def runner(self, built):
        raise NotImplementedError


@pytest.fixture
def job(tmp_path_factory):
    """Converts in this process. Gives the report, and the graph's inputs and outputs."""

    def run(case, *, accepting=True, recipes=(), edit=None, **spec):
        folder, model = tmp_path_factory.mktemp("job"), case.model()
        if edit:
            edit(model)
        ir.save(model, file := folder / "upload.onnx")
        request = ConvertRequest(model=file, folder=folder, spec=Spec(**spec), recipes=recipes)
        with pytest.MonkeyPatch.context() as patch:
            if accepting:
                patch.setitem(TARGETS, "tensorrt", Accepting)
                patch.setattr(miscomputed, "rtx_builds", lambda _: False)
            report = loop.convert(request, lambda _: None)
        graph = onnx.load(folder / "model.onnx").graph
        return report, {value.name: value.type for value in (*graph.input, *graph.output)}

    return run


ALL = {"repairs": "all"}
ROWS = {"inputs": [{"name": "x", "shape": [4, 3], "min_shape": [1, 3], "max_shape": [9, 3]}]}
PADDED = {
    "a mask": (MASKED, ALL, "x y y_count"),
    "a mask and pad_to": (MASKED, ALL | {"pad_to": 8}, "x y y_count overflow"),
    "a hidden count and pad_to": (HIDDEN, ALL | {"pad_to": 8}, "x y overflow"),
    "suppression": (Case("", BOXES, NMS, "int64[?,3] y"), ALL, "x s y y_count"),
    "a size that RTX takes too": (Case("", "float[n,3] x", COUNT + CUT), ALL | ROWS, "x y y_count"),
    "sides of two sizes": (Case("", "float[5,3] x", IS_BRIGHT + DOUBLED), ALL, "x y y_count"),
    "a loop that ends early": (Case("", "float[3] x", STACKING), ALL, "x y y_count"),
    "a sum of integers": (
        Case("", "float[9,3] x, int64[3] k", "s = ReduceSum(k) " + CUT),
        ALL
        | {
            "inputs": [
                {"name": "x", "shape": [9, 3]},
                {"name": "k", "shape": [3], "low": 0, "high": 3},
            ]
        },
        "x k y y_count",
    ),
    "turns that the data gives": (
        Case("", "float[3] x", FILLING),
        ALL | {"pad_to": 8, "inputs": [{"name": "x", "shape": [3], "low": 1, "high": 20}]},
        "x y y_count overflow",
    ),
    "int16": (Case("", "int16[3] x", "y = Add(x, x)", "int16[3] y"), ALL, "x y"),
}

QUICK = ("a mask and pad_to", "a hidden count and pad_to", "suppression")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in PADDED]
)
def test_the_interface_does_not_depend_on_what_the_builder_takes(job, name):
    case, spec, names = PADDED[name]
    (report, ends), (other, other_ends) = job(case, **spec), job(case, accepting=False, **spec)
    assert (report.failure, other.failure) == (None, None)
    assert any(repair.changes_interface for repair in report.repairs)
    assert (ends, [*ends]) == (other_ends, names.split())
    fields = {"inputs", "outputs", "overflow"}
    assert report.model_dump(include=fields) == other.model_dump(include=fields)


@pytest.mark.parametrize("release", ["8.6", "10.3"])
def test_a_named_release_gets_the_same_interface(job, release):
    report, ends = job(MASKED, accepting=False, target="onnx", tensorrt_release=release, **ALL)
    assert (report.failure, ends) == (None, job(MASKED, **ALL)[1])


def test_a_size_that_changes_no_output_is_left_to_a_builder_that_takes_it(job):
    pytest.importorskip("tensorrt_rtx")
    (report, ends), (other, other_ends) = job(HIDDEN, **ALL), job(HIDDEN, accepting=False, **ALL)
    assert (report.failure, report.repairs, ends) == (None, [], other_ends)
    assert [repair.code for repair in other.repairs] == ["hidden-count"]


def test_a_size_that_an_input_gives_is_not_padded(job):
    inputs = [*ROWS["inputs"], {"name": "k", "shape": [1], "low": 1, "high": 3}]
    report, _ = job(BUILT["a size that an integer gives"], inputs=inputs, **ALL)
    assert (report.failure, report.repairs) == (None, [])


def test_safe_leaves_an_output_to_the_builder(job):
    report, ends = job(MASKED)
    assert (report.failure, [*ends]) == (None, ["x", "y"])


@pytest.mark.parametrize("case", [MASKED, HIDDEN])
def test_a_pad_to_that_safe_cannot_honour_fails_the_job(job, case):
    failure = job(case, pad_to=8)[0].failure
    assert failure.code == "data-dependent-shape"
    assert "It would change the outputs" in failure.hints[0]


def test_a_pad_to_that_cuts_nothing_is_honoured_by_safe(job):
    report, ends = job(HIDDEN, pad_to=12)
    assert ([repair.code for repair in report.repairs], [*ends]) == (["hidden-count"], ["x", "y"])


def test_padding_that_declines_fails_the_job_only_if_an_output_needs_it(job):
    failure = job(STUCK, **ALL)[0].failure
    assert (failure.code, failure.op) == ("data-dependent-shape", "NonZero")
    assert "Det" in failure.hints[0]
    summed = Case("", SCORES, STUCK.body.replace("y =", "h =") + " y = ReduceSum(h)", "float[1] y")
    assert job(summed, **ALL)[0].failure is None


def test_padding_that_is_dropped_fails_the_job(job, monkeypatch):
    monkeypatch.setattr(propagation, "filled", lambda x, _: x.tensor + 1.0)
    report, _ = job(MASKED, **ALL)
    assert report.failure.code == "data-dependent-shape"
    assert "`padded-output` was dropped" in report.failure.hints[0]


def test_a_graph_that_cannot_be_verified_is_not_built_without_its_padding(job):
    def with_a_plugin(model):
        model.graph[-1].domain, model.opset_imports["acme"] = "acme", 1

    failure = job(MASKED, edit=with_a_plugin, **ALL)[0].failure
    assert failure.code == "data-dependent-shape"
    assert "No repair is tried" in failure.hints[0]


def test_a_size_that_would_crash_the_builder_never_reaches_it(job):
    report, _ = job(REFUSED["a size from a loop in a branch"], **ROWS)
    assert report.failure.code == "data-dependent-shape"
    assert "It would change the outputs" in report.failure.hints[0]


def test_a_recipe_does_not_leave_the_padding_out(job):
    report, ends = job(MASKED, **ALL)
    without = report.recipe.model_copy(update={"repairs": []})
    for recipe in (report.recipe, without):
        again, same = job(MASKED, recipes=[recipe], **ALL)
        assert (again.followed_recipe, same) == (True, ends)
