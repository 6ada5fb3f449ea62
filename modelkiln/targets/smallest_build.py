"""One convolution, which shows that a builder works and makes it load its kernels."""

from __future__ import annotations

from pathlib import Path

import onnx

from modelkiln.targets.examiner import Examiner
from modelkiln.targets.input_ranges import Range

_GRAPH = """<ir_version: 8, opset_import: ["": 17]>
    smallest (float[1, 1, 4, 4] x) => (float[1, 1, 3, 3] y) <float[1, 1, 2, 2] w = {1, 2, 3, 4}>
    { y = Conv(x, w) }"""


def make(examiner: Examiner, folder: Path, *, only_parse: bool = False) -> object:
    """Returns what holds the builder, whose kernels stay loaded for as long as it is kept."""
    onnx.save(onnx.parser.parse_model(_GRAPH), file := folder / "smallest.onnx")
    build = examiner.parse(file)
    if not only_parse:
        build({"x": Range([[1, 1, 4, 4]] * 3, None)})
    return build
