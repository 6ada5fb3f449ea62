"""Whole jobs for classic TensorRT, whose delivered graphs are run in its emulation.

TensorRT-RTX refuses NonMaxSuppression, which hides its faults, so these jobs name a release.
"""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torchvision
from torch import Tensor, nn

from tests import classic, making

RELEASE = {"tensorrt_release": "10.3"}
DEVICE = {"target": "onnx", "bundles": ["device"]}
MANY = 8400
UPLOAD = """nms (float[n,2] corners, float[n] scores) => (int64[k] output)
    <int64[1] first = {0}, int64[2] both = {0, 1}, int64[1] most = {9223372036854775807},
     float[1] overlap = {0.5}, float side = {40}, int64 column = {2}> {
    ends = Add(corners, side)
    boxes = Concat<axis=1>(corners, ends)
    b = Unsqueeze(boxes, first)
    s = Unsqueeze(scores, both)
    rows = NonMaxSuppression(b, s, most, overlap)
    output = Gather<axis=1>(rows, column)
}"""


def squares(corners: Tensor) -> Tensor:
    """Even random ones overlap, so few are kept, and verifying takes few iterations."""
    return torch.cat([corners, corners + 40], 1)


class Nms(nn.Module):
    def forward(self, corners: Tensor, scores: Tensor) -> Tensor:
        return torchvision.ops.nms(squares(corners), scores, 0.5)


class BatchedNms(nn.Module):
    def forward(self, corners: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        return torchvision.ops.batched_nms(squares(corners), scores, labels, 0.5)


class MaskedNms(nn.Module):
    def forward(self, corners: Tensor, scores: Tensor) -> Tensor:
        scores = scores.masked_fill(scores < -1, -3.4028234663852886e38)
        return torchvision.ops.nms(
            squares(corners), scores.masked_fill(corners[:, 0] > 150, -float("inf")), 0.5
        )


def detections(count, labelled=False):
    """Crowds of boxes around 92 objects. Each crowd's scores are close, and half are negative."""
    objects = torch.arange(count) % 92
    corners = torch.stack([objects // 10, objects % 10], 1) * 20 + torch.rand(count, 2)
    scores = (objects - 46 + torch.randperm(count) / count) / 20
    feed = {"corners": corners, "scores": scores}
    return feed | ({"labels": torch.randint(2, [count])} if labelled else {})


def inputs_of(feed):
    ranges = {"corners": (0, 200), "scores": (-3, 3), "labels": (0, 1)}
    return [
        {"name": name, "shape": list(x.shape), "dtype": x.numpy().dtype.name}
        | dict(zip(("low", "high"), ranges[name], strict=True))
        for name, x in feed.items()
    ]


def saved(kind, model, feed, folder):
    if kind == "onnx":
        return making.onnx_file(UPLOAD, folder / "upload.onnx")
    if kind == "script":
        return making.scripted(model.eval(), folder / "model.pt")
    make = {"trace": making.traced, "pt2": making.exported}[kind]
    return make(model.eval(), folder / f"model.{'pt2' if kind == 'pt2' else 'pt'}", *feed.values())


def on_classic(result, feed):
    assert result.report.status == "succeeded", result.report.failure
    return classic.run(result.out / "model.onnx", feed)[0].tolist()


def codes(result):
    return [repair.code for repair in result.report.repairs]


def long(*route):
    return pytest.param(*route, marks=pytest.mark.long)


ROUTES = [("onnx", Nms), long("script", Nms)]
TORCH_ROUTES = [("trace", BatchedNms), ("pt2", Nms)]
FEW_ONLY = [long("pt2", BatchedNms)]
"""torch.export cannot take the path that batched_nms has for many boxes."""


@pytest.mark.parametrize(("count", "kept"), [(200, 46), (MANY, 55)])
def test_the_emulation_loses_boxes_of_the_graph_as_it_was(count, kept, tmp_path):
    """The 200 lose their negative scores. With a threshold, the 8,400 lose all but the best."""
    text = UPLOAD.replace("most, overlap)", "most, overlap, least)") if count == MANY else UPLOAD
    file = making.onnx_file(
        text.replace("int64 col", "float[1] least = {-9}, int64 col"), tmp_path / "m"
    )
    feed = detections(count)
    wanted = Nms()(**feed).tolist()
    assert len(wanted) == 92
    assert classic.run(file, feed)[0].tolist() == wanted[:kept]


@pytest.mark.parametrize(("kind", "model"), ROUTES + TORCH_ROUTES + FEW_ONLY)
def test_classic_keeps_the_boxes_with_negative_scores(kind, model, convert, tmp_path):
    feed = detections(200, model is BatchedNms)
    result = convert(saved(kind, model(), feed, tmp_path), *inputs_of(feed), **RELEASE)
    assert on_classic(result, feed) == model()(**feed).tolist()
    assert not codes(result)


@pytest.mark.parametrize(("kind", "model"), ROUTES + [long(*route) for route in TORCH_ROUTES])
def test_classic_looks_at_all_of_8400_boxes(kind, model, convert, tmp_path):
    feed = detections(MANY, model is BatchedNms)
    result = convert(saved(kind, model(), feed, tmp_path), *inputs_of(feed), **RELEASE)
    assert on_classic(result, feed) == model()(**feed).tolist()
    assert codes(result) == ["exact-nms"]
    assert [output.count for output in result.report.outputs] == [None]


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_scores_that_are_masked_keep_their_order(precision, convert):
    feed = detections(92)
    result = convert(MaskedNms(), *inputs_of(feed), precision=precision, **DEVICE)
    assert on_classic(result, feed) == MaskedNms()(**feed).tolist()


@pytest.mark.long
def test_many_boxes_are_repaired_in_half_precision_too(convert):
    feed = detections(MANY)
    result = convert(Nms(), *inputs_of(feed), precision="fp16", **RELEASE)
    assert codes(result) == ["exact-nms"]
    assert on_classic(result, feed) == Nms()(**feed).tolist()


@pytest.mark.long
def test_a_scripted_batched_nms_keeps_its_boxes_on_both_of_its_paths(convert):
    """Past 1,000 boxes torchvision loops over the distinct labels, which only padding can build."""
    for count in (200, MANY):
        feed = detections(count, labelled=True)
        result = convert(BatchedNms(), *inputs_of(feed), repairs="all", **RELEASE)
        wanted = BatchedNms()(**feed).tolist()
        assert on_classic(result, feed) == wanted + [0] * (count - len(wanted))


def test_a_suppression_in_a_branch_gets_its_threshold(convert):
    class Branching(nn.Module):
        def forward(self, corners: Tensor, scores: Tensor) -> Tensor:
            if bool(scores.max() > 0):
                return torchvision.ops.nms(squares(corners), scores, 0.5)
            return scores.argsort()

    feed = detections(92)
    assert len(on_classic(convert(Branching(), *inputs_of(feed)), feed)) == 92


@pytest.mark.parametrize(
    ("spec", "hint"),
    [
        (DEVICE, '"tensorrt_release"'),
        (RELEASE | {"repairs": "none"}, '"repairs": "safe"'),
        pytest.param(
            RELEASE | {"max_repair_nodes": 5}, "`max_repair_nodes`", marks=pytest.mark.long
        ),
    ],
)
def test_too_many_boxes_that_are_not_repaired_fail_at_their_line(spec, hint, convert):
    corners, scores = inputs_of(detections(8))
    corners |= {"min_shape": [1, 2], "max_shape": [5001, 2]}
    scores |= {"min_shape": [1], "max_shape": [5001]}
    result = convert(Nms(), corners, scores, **spec)
    failure = result.report.failure
    assert (failure.code, failure.stage) == ("tensorrt-unsupported", "build")
    assert "5,000 best boxes" in failure.cause
    assert "torchvision.ops.nms(" in failure.location.source
    assert hint in failure.hints[0]
    assert result.files == ["model.onnx"]


def test_the_last_item_of_a_sequence_needs_no_repair(convert):
    class Last(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x[-1] + x[0]

    x = np.arange(12, dtype="f").reshape(3, 4)
    assert on_classic(convert(Last(), making.FREE_X, **DEVICE), {"x": x}) == [8, 10, 12, 14]


@pytest.mark.parametrize(("offset", "status"), [(1.0, "succeeded"), (1e9, "failed")])
def test_float64_passes_only_where_float32_is_enough(offset, status, convert):
    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = offset

        def forward(self, x: Tensor) -> Tensor:
            doubled = x.double() * 2
            moved = doubled + self.offset
            return (moved - self.offset).float()

    result = convert(Offset(), making.X, **DEVICE)
    assert result.report.status == status
    if failure := result.report.failure:
        assert "computes float64 in float32" in failure.cause
        assert "moved - self.offset" in failure.location.source
    assert ir.load(result.out / "model.onnx").graph.num_nodes() < 8
