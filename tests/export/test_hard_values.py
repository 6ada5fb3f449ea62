"""Values on which ONNX's kernels differ from torch's: each is corrected only where it occurs."""

import numpy as np
import onnx
import pytest
import registry
import torch
import torch.nn.functional as F
from torch import nn

from modelkiln.export.deprecated_exporter import DeprecatedExporter
from modelkiln.export.dynamo_exporter import DynamoExporter
from tests import making
from tests.hard_values import CASES, masked, noise
from tests.lifting import converted, corrections_in, fixed, free, lifted
from tests.running import ROOT


@pytest.mark.parametrize("name", CASES)
def test_the_lifters_graph_equals_torch(name):
    case = CASES[name]
    case.check(converted(case.results, case.feed(), case.spec()).run(**case.feed()))


# Those exporters lack an operator of each of these, or have one that verification refuses.
ONLY_THE_LIFTER = {"overlap_at_the_threshold", "negative_zero", "spectrum_of_a_constant"}
NOT_DEPRECATED = {"nan_in_scatter", "infinity_in_averages", "functions_with_exact_tails"}
NOT_DEPRECATED |= ONLY_THE_LIFTER


@pytest.mark.parametrize(
    ("route", "opset", "left_out"),
    [
        (DynamoExporter, None, ONLY_THE_LIFTER),
        (DeprecatedExporter, None, NOT_DEPRECATED),
        (DeprecatedExporter, 12, NOT_DEPRECATED | {"far_coordinates"}),
    ],
    ids=["dynamo", "deprecated", "deprecated at opset 12"],
)
def test_the_graphs_of_torchs_exporters_are_corrected_too(route, opset, left_out):
    cases = {name: case for name, case in CASES.items() if name not in left_out}

    def every(*inputs):
        waiting = iter(inputs)
        each = (case.results(*(next(waiting) for _ in case.inputs)) for case in cases.values())
        return tuple(result for results in each for result in results)

    feed = {key: x for name, case in cases.items() for key, x in case.feed(name).items()}
    spec = [fields for name, case in cases.items() for fields in case.spec(name)]
    results = iter(converted(every, feed, spec, route, opset=opset).run(**feed))
    for case in cases.values():
        case.check([next(results) for _ in case.results()])


class Tail(nn.Module):
    def forward(self, x):
        return x.sigmoid().log()


@pytest.mark.parametrize("opset", [9, 20])
def test_a_job_corrects_a_torch_model_at_any_opset(convert, opset):
    result = convert(Tail(), fixed("x", [2]), opset=opset)
    np.testing.assert_allclose(result.run(x=np.float32([-19, -60]))["output"], [-19, -60], 1e-6)
    assert onnx.load(result.out / "model.onnx").opset_import[0].version == opset


def test_an_onnx_upload_is_left_as_it_is(convert, tmp_path):
    text = "g (float[2] x) => (float[2] y) { y = Sigmoid(x) }"
    result = convert(making.onnx_file(text, tmp_path / "tail.onnx"))
    assert [node.op_type for node in onnx.load(result.out / "model.onnx").graph.node] == ["Sigmoid"]


def test_the_corrections_hold_at_every_size_and_inside_branches_and_loops():
    def model(x, keys):
        total = x[:, 0] * 0
        for _ in range(x.size(1) // 9000):
            total = total + (x[:, 0] - 20).sigmoid().log()
        if bool(x[0, 0] > 0):
            total = total + x.cumsum(1)[:, -1]
        return total, x.sum(1), x.std(1), keys.sum(), keys.prod(), keys // 7

    keys = free("keys", [1], [9], "int64")
    graph = lifted(model, free("x", [1, 2], [2, 40_000]), keys, optimize=True)
    for length, count in ((2, 1), (1025, 6), (40_000, 9)):
        ends = np.resize([-(2**63) + 1, 2**60 + 1, 2**53 + 1], count)
        feed = {"x": np.full([2, length], 0.7, np.float32), "keys": ends}
        for got, wanted in zip(graph.run(**feed), graph.source.run(feed).values(), strict=True):
            assert got.tolist() == pytest.approx(wanted.tolist(), 2e-5 * (got.dtype == "f"), 0)


def test_each_nan_is_a_distinct_value():
    model = lifted(
        torch.jit.trace(lambda x: torch.unique(x * x / x, True, True, True)[::2], torch.ones(6)),
        fixed("x", [6]),
    )
    values, counts = model.run(x=np.float32([0, 2, 1, 0, 2, 3]))
    np.testing.assert_array_equal(values, [1, 2, 3, np.nan, np.nan])
    assert counts.tolist() == [1, 2, 1, 1, 1]


WEIGHT, BIAS = noise(8, 8), noise(8)
HARMLESS = {
    "pooling": lambda x: F.max_pool2d(F.max_pool2d(x, 3, 2, ceil_mode=True), 2),
    "pooling after a finite mask": lambda x: F.max_pool2d(masked(x, -1e9), 2),
    "a guarded division": lambda x: (x / x.abs().clamp(min=1e-6)).amax(-1),
    "a gate before a bias": lambda x: F.linear(F.silu(x), WEIGHT, BIAS),
    "a gate before a residual sum": lambda x: x + F.linear(F.silu(x), WEIGHT),
    "a sigmoid with an epsilon": lambda x: (x.sigmoid() + 0.01).log(),
    "a sigmoid at a threshold": lambda x: x.sigmoid() > 0.5,
    "a sigmoid of small numbers": lambda x: x.tanh().sigmoid().log(),
    "a softmax as a result": lambda x: x.softmax(-1),
    "attention": lambda x: (x.softmax(-1) @ x).log(),
    "a gelu": lambda x: F.gelu(x, approximate="tanh"),
    "a bounded grid": lambda x: F.grid_sample(x, x[..., :2].tanh(), align_corners=False),
    "resizing": lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "short sums": lambda x: (x.cumsum(-1), x.sum(), x.mean(-1)),
    "sums of a mask": lambda x: ((x > 0).sum(), (x > 0).float().flatten().cumsum(0)),
    "centred features": lambda x: (y := F.linear(x, WEIGHT, BIAS) + x) - y.mean(-1, True),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_no_node_is_added_where_the_value_cannot_occur(name):
    traced = torch.jit.trace(HARMLESS[name], noise(1, 2, 8, 8))
    assert corrections_in(traced, fixed("x", [1, 2, 8, 8])) == {}


@pytest.mark.parametrize(
    "name",
    [
        *("resnet18", "googlenet"),
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in (
                *("mobilenet_v3_small", "efficientnet_b0", "convnext_tiny", "swin_t", "vit_b_32"),
                *("shufflenet_v2_x0_5", "maxvit_t", "r3d_18"),
            )
        ),
    ],
)
def test_the_zoos_classifiers_gain_no_node(name, monkeypatch):
    monkeypatch.setattr(registry, "CASES", {})
    case = registry.load(ROOT / "tests/corpus/zoo")[name]
    [image] = case.spec()["inputs"]
    unbounded = {key: value for key, value in image.items() if key not in ("low", "high")}
    assert corrections_in(case.module(), unbounded) == {}
