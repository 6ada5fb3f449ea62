"""The forms of resizes and windows that the translation takes from the shared geometry."""

import numpy as np
import pytest
import torch

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.targets.executorch.translation.values import Untranslatable
from tests import edge_graphs
from tests.edge_graphs import FIXED_IMAGE, floats, ints, weight
from tests.targets.executorch.test_translation import translated

TALLER = FIXED_IMAGE | {"max_shape": [2, 4, 10, 6]}
SYMMETRIC = 'coordinate_transformation_mode = "half_pixel_symmetric"'
GRAPHS = {
    "symmetric resize": (TALLER, floats(by=[1.0, 1.0, 1.25, 0.75]) + f"""
        y0 = Resize<mode = "linear", {SYMMETRIC}>(x, , by)
    """),
    "deconvolutions to a shape": (FIXED_IMAGE, weight("w", 4, 2, 3, 3) + """
        y0 = ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w)
        y1 = ConvTranspose<strides = [2, 1], auto_pad = "SAME_LOWER">(x, w)
        y2 = ConvTranspose<strides = [2, 2], output_shape = [12, 14]>(x, w)
    """),
}  # fmt: skip
CROP = floats(part=[0.0, 0.0, 0.2, 0.2, 1.0, 1.0, 0.7, 0.7]) + ints(to=FIXED_IMAGE["shape"])
CROP += 'y0 = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, part, , to)'


@pytest.mark.parametrize("name", GRAPHS)
def test_the_program_agrees_with_onnx_runtime(name, tmp_path, monkeypatch):
    monkeypatch.setitem(edge_graphs.GRAPHS, name, GRAPHS[name])
    file, inputs = edge_graphs.saved(name, tmp_path)
    program, runner = translated(file, inputs)[1], OnnxRuntimeRunner(file)
    kinds = program.graph_signature.input_specs
    constants = [program.constants[kind.target] for kind in kinds if kind.target]
    for feed in edge_graphs.feeds(ShapeRange(inputs)):
        results = program.graph_module(*constants, torch.from_numpy(feed["x"]))
        for got, wanted in zip(results, runner.run(feed).values(), strict=True):
            np.testing.assert_allclose(got.numpy(), wanted, 1e-4, 1e-5, strict=True)


def test_a_crop_that_keeps_the_size_is_left_to_the_repair(tmp_path, monkeypatch):
    monkeypatch.setitem(edge_graphs.GRAPHS, "crop", (FIXED_IMAGE, CROP))
    with pytest.raises(Untranslatable, match="tf_crop_and_resize"):
        translated(*edge_graphs.saved("crop", tmp_path))
