"""The ways from a model to ONNX. Each only proposes a graph; verification decides."""

from __future__ import annotations

from modelkiln.export.deprecated_exporter import DeprecatedExporter
from modelkiln.export.dynamo_exporter import DynamoExporter
from modelkiln.export.lifter.route import Lifter
from modelkiln.export.route import Route
from modelkiln.export.uploaded_onnx import UploadedOnnx
from modelkiln.sources.base import Source
from modelkiln.sources.exported import ExportedSource
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.sources.torchscript import TorchScriptSource


def routes_for(source: Source) -> list[Route]:
    """In the order to try them."""
    if isinstance(source, TorchScriptSource):
        return [Lifter(source), *([] if source.exposed else [DeprecatedExporter(source)])]
    if isinstance(source, ExportedSource):
        return [DynamoExporter(source)]
    assert isinstance(source, OnnxSource)
    return [UploadedOnnx(source)]


def quantized_routes_for(source: Source) -> list[Route]:
    """For a quantized model of which int8 is asked: first with Q/DQ nodes, then without."""
    if not isinstance(source, TorchScriptSource):
        return routes_for(source)
    exact, *others = routes_for(source)
    exact.name += " (float arithmetic)"
    return [Lifter(source, writes_qdq=True), exact, *others]
