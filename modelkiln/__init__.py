"""Turns a PyTorch or ONNX model into verified artifacts, or a report that says why not."""

from modelkiln.contracts.report import Report
from modelkiln.contracts.spec import Input, Spec
from modelkiln.converter import Converter, DiskFull, Limits

__all__ = ["Converter", "DiskFull", "Input", "Limits", "Report", "Spec"]
