"""A symmetric resize to the nearest pixel is right at every size, or is refused."""

import numpy as np

from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from tests import making

GRAPH = """g (float[1,1,1,N] x) => (float[1,1,1,M] y) <float[4] by = {{1, 1, 1, {scale}}}> {{
    y = Resize<mode = "nearest", coordinate_transformation_mode = "half_pixel_symmetric">(x, , by)
}}"""
ROW = {"name": "x", "shape": [1, 1, 1, 8], "max_shape": [1, 1, 1, 200]}


def upload(scale, folder):
    return making.onnx_file(GRAPH.format(scale=scale), folder / "m.onnx", 19)


def test_a_fractional_scale_over_a_range_is_declined(convert, tensorrt, tmp_path):
    report = convert(upload(0.75, tmp_path), ROW, target="tensorrt").report
    declined = {each.code: each.reason for each in report.declined_repairs}
    assert (report.failure.stage, declined.keys()) == ("build", {"resize", "fractional-scale"})
    assert all("equally near at some sizes" in reason for reason in declined.values())


def test_a_whole_scale_is_right_at_every_size(convert, tensorrt, tmp_path):
    result = convert(file := upload(3, tmp_path), ROW, target="tensorrt")
    assert [repair.code for repair in result.report.repairs] == ["resize"]
    ours, theirs = OnnxRuntimeRunner(result.out / "model.onnx"), OnnxRuntimeRunner(file)
    for size in range(8, 201):
        feed = {"x": np.arange(size, dtype=np.float32).reshape(1, 1, 1, -1)}
        np.testing.assert_array_equal(ours.run(feed)["y"], theirs.run(feed)["y"])
