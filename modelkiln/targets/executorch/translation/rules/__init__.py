"""One rule for each ONNX operator, in the ATen operators that ExecuTorch has kernels for."""

from modelkiln.targets.executorch.translation.call import RULES
from modelkiln.targets.executorch.translation.rules import (
    control,
    detection,
    elementwise,
    indexing,
    layers,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    windows,
)

__all__ = [
    "RULES",
    "control",
    "detection",
    "elementwise",
    "indexing",
    "layers",
    "recurrent",
    "reductions",
    "resizing",
    "sequences",
    "shapes",
    "windows",
]
