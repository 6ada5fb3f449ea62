"""What is built from the verified ONNX file, behind one interface."""

from __future__ import annotations

from modelkiln.contracts.spec import TargetName
from modelkiln.targets.base import Target
from modelkiln.targets.dlc.target import DlcTarget
from modelkiln.targets.executorch.target import ExecuTorchTarget
from modelkiln.targets.tensorrt.target import TensorRtTarget

# `onnx` has no entry: the verified file is its whole result.
TARGETS: dict[TargetName, type[Target]] = {
    "tensorrt": TensorRtTarget,
    "executorch": ExecuTorchTarget,
    "dlc": DlcTarget,
}
