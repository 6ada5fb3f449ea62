"""Resizing, pooling, convolutions and regions."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator

from tests.repairing import assert_builds, repaired, run
from tests.repairs.one_operator import RULES, Fixed, floats, graph_of, holds, normal, one_of, seeds

pytestmark = pytest.mark.usefixtures("tensorrt")
PLACINGS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def numbers(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def images(rng, rank, channels=2, least=9, make=normal):
    """Two of different sizes."""
    return [make(rng, batch, channels, *numbers(rng, least, least + 4, rank)) for batch in (2, 1)]


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 6, 12, 13, 14, 15, 16, 20])
def test_resize(seed):
    rng = np.random.default_rng(seed)
    options = {"mode": one_of(rng, "linear", "cubic"), "antialias": 1, "axes": [2, 3]}
    options |= {"exclude_outside": seed // 2 % 2, "cubic_coeff_a": one_of(rng, -0.5, -0.75)}
    options["coordinate_transformation_mode"] = one_of(rng, *PLACINGS)
    target = [None, None, Fixed(numbers(rng, 1, 20, 2))]
    if seed % 2:
        target = [None, Fixed(rng.uniform(0.2, 0.9, 2) + rng.integers(0, 2, 2), np.float32)]
    if seed >= 14:
        options |= {"antialias": 0, "exclude_outside": 0}
        options["mode"] = one_of(rng, "nearest", "linear", "cubic")
        options["nearest_mode"] = one_of(rng, "floor", "ceil", "round_prefer_floor")
    if seed >= 12 and seed % 2:
        options["coordinate_transformation_mode"] = "half_pixel_symmetric"
    elif seed >= 20:
        options |= {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
        target[0], options["extrapolation_value"] = Fixed([0.1, -0.2, 0.8, 1.1], np.float32), 7.0
    elif seed >= 12:
        options["keep_aspect_ratio_policy"] = one_of(rng, "not_larger", "not_smaller")
    # A symmetric resize to the nearest pixel is declined over a range of sizes.
    is_fixed = seed % 3 == 2 or (seed % 2 and options["mode"] == "nearest")
    rows = [[x, *target] for x in images(rng, 2)][: 1 if is_fixed else 2]
    holds("Resize", rows, opset=19, close=2e-5, builds=seed in (0, 2), **options)


def test_resize_of_the_channels_too():
    x = normal(np.random.default_rng(0), 2, 3, 4, 5)
    model, [feed], _ = graph_of("Resize", [[x, None, None, Fixed([2, 5, 4, 9])]], mode="cubic")
    [wanted] = ReferenceEvaluator(ir.to_proto(model)).run(None, feed)
    context = repaired(RULES, model)
    np.testing.assert_allclose(run(context.model, feed)[0], wanted, atol=1e-5)
    assert_builds(context)


def test_an_infinity_stays_near_its_place_in_a_resize():
    x = normal(np.random.default_rng(0), 1, 1, 40, 30)
    x[0, 0, 20, 3] = np.inf
    options = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
    model, [feed], _ = graph_of("Resize", [[x, None, None, Fixed([1, 1, 9, 7])]], **options)
    wanted = F.interpolate(torch.from_numpy(x), (9, 7), mode="bilinear", antialias=True)
    np.testing.assert_allclose(run(repaired(RULES, model).model, feed)[0], wanted, atol=1e-5)


def window(rng, rank, dilated=True):
    options = {"kernel_shape": numbers(rng, 2, 3, rank), "strides": numbers(rng, 1, 3, rank)}
    options["dilations"] = [2, *numbers(rng, 1, 3, rank - 1)] if dilated else [1] * rank
    return options | {"pads": numbers(rng, 0, 1, 2 * rank)}


@seeds(9)
def test_dilated_pooling(seed):
    rng = np.random.default_rng(seed)
    op, rank = ("MaxPool", "AveragePool", "LpPool")[seed % 3], int(rng.integers(1, 4))
    options = window(rng, rank) | {"ceil_mode": int(rng.integers(2))}
    options |= ({}, {"count_include_pad": seed % 2}, {"p": 1 + seed % 4})[seed % 3]
    rows = [[x] for x in images(rng, rank, make=lambda *given: floats(*given, odd=[np.inf]))]
    holds(op, rows, opset=22, close=1e-5, builds=seed == 1, **options)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("kernel", [[320, 330], [1, 100_001]])
def test_very_large_pooling(op, kernel):
    x = normal(np.random.default_rng(0), 1, 1, *(size + 2 for size in kernel))
    holds(op, [[x]], kernel_shape=kernel, strides=[2, 1], close=1e-5, builds=True)


@seeds(7)
def test_pooling_with_positions(seed):
    rng = np.random.default_rng(seed)
    options = window(rng, rank := 1 + seed % 3, dilated=seed % 2)
    options |= {"ceil_mode": int(rng.integers(2)), "storage_order": int(rng.integers(2))}
    if seed in (4, 6):
        options |= {"auto_pad": one_of(rng, "SAME_UPPER", "SAME_LOWER"), "pads": None}
        options |= {"ceil_mode": 0, "kernel_shape": [3] * rank}
    rows = [[x] for x in images(rng, rank, make=lambda *given: floats(*given, odd=[np.inf]))]
    holds("MaxPool", rows, outputs=2, builds=seed == 1, **options)


@seeds(6)
def test_unpooling(seed):
    rng = np.random.default_rng(seed)
    options = {"kernel_shape": [2 + seed % 2] * (rank := 1 + seed % 3), "strides": [2] * rank}
    rows = []
    for x in images(rng, rank, least=4)[: 1 + (seed < 3)]:
        model, [feed], _ = graph_of("MaxPool", [[x]], outputs=2, **options)
        pooled, places = run(model, feed)
        if seed < 3:  # the size that unpooling assumes
            x = x[(..., *(slice(2 * size + seed % 2) for size in pooled.shape[2:]))].copy()
            places = run(graph_of("MaxPool", [[x]], outputs=2, **options)[0], {"x0": x})[1]
        rows += [
            [floats(rng, *pooled.shape, odd=[np.nan]), places, Fixed(x.shape)][: 2 + seed // 3]
        ]
    holds("MaxUnpool", rows, builds=seed in (3, 4), **options)


@seeds(5)
def test_col2im(seed):
    rng = np.random.default_rng(seed)
    # ONNX Runtime has dilations wrong for other than two axes.
    options = window(rng, rank := 1 + seed % 3, dilated=seed % 3 == 1)
    sizes = numbers(rng, 7, 9, rank)
    model, [feed], _ = graph_of("MaxPool", [[normal(rng, 1, 1, *sizes)]], **options)
    count, kernel = run(model, feed)[0].size, options.pop("kernel_shape")
    columns = (floats(rng, n, 2 * np.prod(kernel), count, odd=[np.inf, np.nan]) for n in (2, 1))
    holds(
        "Col2Im", [[x, Fixed(sizes), Fixed(kernel)] for x in columns], builds=seed == 1, **options
    )


@pytest.mark.parametrize("seed", [0, 1, 2, 6, 7, 9])
def test_strided_dilated_deconvolution(seed):
    rng = np.random.default_rng(seed)
    options = window(rng, rank := 1 + seed % 3) | {"group": 1 + seed % 2}
    options |= {"strides": numbers(rng, 2, 3, rank), "output_padding": numbers(rng, 0, 1, rank)}
    weights = [Fixed(normal(rng, 4, 3, *options["kernel_shape"]))]
    weights += [Fixed(normal(rng, 3 * options["group"]))] * (seed % 4 < 2)
    rows = [[x, *weights] for x in images(rng, rank, channels=4, least=3)]
    rows[0][0].flat[5] = np.inf
    if seed >= 6:
        options |= {"auto_pad": ("SAME_UPPER", "SAME_LOWER")[seed % 2], "pads": None}
    if seed >= 8:
        rows = rows[:1]
        options["output_shape"] = (np.array(rows[0][0].shape[2:]) * 2 - 1).tolist()
    holds("ConvTranspose", rows, close=1e-5, builds=seed == 1, **options)


@seeds(6)
def test_convolution_with_weights_of_a_free_shape(seed):
    rng = np.random.default_rng(seed)
    op, groups, rows = ("Conv", "ConvTranspose")[seed % 2], 1 + seed // 4, []
    options = window(rng, rank := 1 + seed % 3, dilated=seed % 4 < 2) | {"kernel_shape": None}
    for inner, outer, kernel in ((2, 3, 2), (1, 2, 3)):
        shape = (outer * groups, inner) if op == "Conv" else (inner * groups, outer)
        x = floats(rng, 2, inner * groups, *[8] * rank, odd=[np.nan])
        rows.append([x, normal(rng, *shape, *[kernel] * rank), normal(rng, outer * groups)])
    holds(op, rows, group=groups, close=1e-5, builds=seed == 0, **options)


@seeds(5)
def test_deformable_convolution(seed):
    rng = np.random.default_rng(seed)
    options, groups, rows = window(rng, 2, dilated=seed % 2), numbers(rng, 1, 2, 2), []
    weight, bias = Fixed(normal(rng, 6, 4 // groups[0], *options["kernel_shape"])), normal(rng, 6)
    for x in images(rng, 2, channels=4):
        model, [feed], _ = graph_of("MaxPool", [[x]], **options)
        shape = [groups[1] * np.prod(options["kernel_shape"]), *run(model, feed)[0].shape[2:]]
        offsets = 3 * normal(rng, len(x), 2 * shape[0], *shape[1:])
        rows.append([x, weight, offsets, bias, normal(rng, len(x), *shape)][: 3 + seed % 3])
    options |= {"group": groups[0], "offset_group": groups[1], "opset": (19, 22)[seed % 2]}
    holds("DeformConv", rows[: 1 + (seed > 1)], close=5e-5, builds=seed == 1, **options)


def boxes(rng, count):
    """Some are empty, turned over, or off the map."""
    corners = rng.uniform(-6, 20, (count, 2))
    return np.hstack([corners, corners + rng.integers(-1, 15, (count, 2))]).astype(np.float32)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 9, 11])
def test_roi_align(seed):
    rng = np.random.default_rng(seed)
    options = {"sampling_ratio": seed % 3, "mode": "max" if seed >= 9 else "avg"}
    options["coordinate_transformation_mode"] = ("half_pixel", "output_half_pixel")[seed % 2]
    options |= {"output_height": 3, "output_width": int(rng.integers(1, 4))}
    maps = [*images(rng, 2), normal(rng, 1, 2, 1, 1), normal(rng, 1, 2, 3, 3)]
    rows = [
        [x, boxes(rng, count), rng.integers(0, len(x), count)]
        for x, count in zip(maps, (9, 20, 5, 0), strict=True)
    ]
    rows[1][0][0, 0, 4, 4] = np.nan if seed < 9 else 9
    scale = one_of(rng, 1.0, 0.5)
    holds("RoiAlign", rows, spatial_scale=scale, close=1e-5, builds=seed == 0, **options)


def test_roi_align_reads_inside_the_map_whatever_the_boxes_hold():
    rng = np.random.default_rng(0)
    row = [normal(rng, 2, 2, 6, 6), boxes(rng, 4), np.array([0, 1, 7, -3])]
    model, [feed], _ = graph_of("RoiAlign", [row], output_height=2, output_width=2)
    wanted = run(model, feed | {"x2": np.array([0, 1, 0, 0])})[0][:2]
    feed["x1"][2:] = [[np.nan, 0, 3, 3], [-np.inf, 0, np.inf, np.inf]]
    np.testing.assert_allclose(run(repaired(RULES, model).model, feed)[0][:2], wanted, atol=1e-5)


@seeds(2)
def test_roi_pool(seed):
    rng = np.random.default_rng(seed)
    rows = [
        [x, np.hstack([rng.integers(0, len(x), (count, 1)), boxes(rng, count)], dtype=np.float32)]
        for x, count in zip(images(rng, 2, make=floats), (12, 1), strict=True)
    ]
    options = {"pooled_shape": numbers(rng, 1, 3, 2), "spatial_scale": one_of(rng, 1.0, 0.5)}
    holds("MaxRoiPool", rows, builds=seed == 0, **options)


@seeds(4)
def test_affine_grid(seed):
    rng, rank = np.random.default_rng(seed), 2 + seed // 2
    row = [normal(rng, 2, rank, rank + 1), Fixed([2, 1, *numbers(rng, 2, 5, rank)])]
    holds("AffineGrid", [row], opset=20, align_corners=seed % 2, close=1e-5, builds=seed == 0)
