"""A new checkpoint starts from an earlier report's recipe, and is verified in full."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import Tensor, nn

from modelkiln import Limits, Spec
from modelkiln.pipeline import recipes
from tests import making
from tests.conftest import Conversion


class Selects(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[x[:, 0] > 0]


class Shifts(nn.Module):
    """In fp16, a large shift loses the digits of whatever it is added to."""

    def __init__(self, first, second):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.bias.data += 3  # an output near zero would need the layer kept too
        self.first, self.second = (nn.Parameter(torch.full([4], size)) for size in (first, second))

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer(x.tanh() + self.first - self.first)
        return x + self.second - self.second


@pytest.fixture
def checkpoint(converter, tmp_path, tensorrt):
    def convert(module, *earlier, **spec):
        file, events = making.scripted(module.eval(), tmp_path / "model.pt"), []
        spec = Spec(inputs=[making.FREE_X], repairs="all", **spec)
        report = converter.convert(
            file, tmp_path / "out", spec, on_event=events.append, recipes=earlier
        )
        assert report.status == "succeeded", report.failure
        return Conversion(report, tmp_path / "out", events)

    return convert


def test_it_makes_the_same_repairs_at_once_with_its_own_weights(checkpoint):
    first = checkpoint(Selects())
    second = checkpoint(model := Selects(), first.report.recipe)
    assert (len(first.report.attempts), len(second.report.attempts)) == (2, 1)
    assert second.report.followed_recipe
    for field in ("repairs", "outputs", "recipe", "warnings"):
        assert getattr(second.report, field) == getattr(first.report, field)
    [before], [now] = first.report.checks, second.report.checks
    assert [trial.shapes for trial in now.trials] == [trial.shapes for trial in before.trials]
    assert "also builds for" in first.log("build")
    assert "also builds for" not in second.log("build")
    x = torch.rand(8, 4)
    np.testing.assert_allclose(second.run(x=x)["output"], model(x).detach(), atol=1e-5)


def test_another_model_or_spec_does_not_follow_it(checkpoint):
    recipe = checkpoint(Selects()).report.recipe
    assert not checkpoint(nn.Linear(4, 4), recipe).report.followed_recipe
    assert not checkpoint(Selects(), recipe, cache=False).report.followed_recipe


@pytest.mark.parametrize(
    ("stale", "starts_again"),
    [({"repairs": ["RoiAlign"]}, True), ({"repairs": ["Gone"]}, False), ({"route": "gone"}, False)],
)
def test_a_recipe_that_no_longer_holds_gives_way_to_the_search(checkpoint, stale, starts_again):
    first = checkpoint(Selects()).report
    second = checkpoint(Selects(), first.recipe.model_copy(update=stale))
    assert ("starts again" in second.log("inspect")) == starts_again
    for field in ("followed_recipe", "recipe", "attempts"):
        assert getattr(second.report, field) == getattr(first, field)


def test_the_layers_kept_before_are_tried_first_and_searched_again_if_need_be(checkpoint):
    def lowered(first, second, *earlier):
        report = checkpoint(Shifts(first, second), *earlier, precision="fp16", target="onnx").report
        return report, [layer.kept is not None for layer in report.lowering.layers]

    first, kept = lowered(900.5, 0.5)
    assert kept == [False, True, True, False, False, False]
    second, again = lowered(800.5, 0.25, first.recipe)
    assert again == kept
    assert second.lowering.runs <= 3 < first.lowering.runs
    assert lowered(0.5, 0.5, first.recipe)[1] == [False] * 6
    assert lowered(0.5, 900.5, first.recipe)[1] == [False, False, False, False, True, True]


def test_a_graphs_structure_leaves_out_only_weights(tmp_path):
    def structure(weight=1, scale=2, axis=0, op="Relu"):
        text = f"""g (float[N,1] x) => (float[M] y)
            <float[1,1] w = {{{weight}}}, float[2] s = {{{scale}, 1}}, int64[1] a = {{{axis}}}> {{
            b = MatMul(x, w) c = Resize(b, , s) d = {op}(c) y = Squeeze(d, a) }}"""
        return recipes.structure_of(ir.load(making.onnx_file(text, tmp_path / "m.onnx")))

    assert structure() == structure(weight=5)
    assert len({structure(), structure(scale=3), structure(axis=1), structure(op="Tanh")}) == 4


def test_a_graph_that_cannot_be_verified_follows_no_recipe(converter, tmp_path, tensorrt):
    def converted(op, *earlier):
        text = f"""g (uint8[2,3] x) => (float[3,2] y) {{
            t = Transpose(x) wide = Cast<to=1>(t) y = {op}(wide) }}"""
        file = making.onnx_file(text, tmp_path / "m.onnx", domains=', "own": 1')
        return converter.convert(file, tmp_path / "out", recipes=earlier, limits=quick)

    quick = Limits(diagnosis_seconds=0)
    recipe = converted("Atan").recipe
    assert recipe.repairs
    assert converted("Atan", recipe).followed_recipe
    report = converted("own.Atan", recipe)
    assert (report.status, report.repairs, report.checks) == ("failed", [], [])
