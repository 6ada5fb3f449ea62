"""Turns a PyTorch or ONNX model into verified artifacts, or a report that says why not."""

from modelkiln.contracts.inputs import Input
from modelkiln.contracts.report import Report
from modelkiln.contracts.spec import Spec
from modelkiln.converter import Converter, DiskFull, InTheWay, Limits

__all__ = ["Converter", "DiskFull", "InTheWay", "Input", "Limits", "Report", "Spec"]
