"""The ways from a model to ONNX. Each only proposes a graph; verification decides."""

from __future__ import annotations

from modelkiln.export.deprecated_exporter import DeprecatedExporter
from modelkiln.export.dynamo_exporter import DynamoExporter
from modelkiln.export.lifter.route import Lifter
from modelkiln.export.route import Route
from modelkiln.export.traced_lifter import TracedLifter
from modelkiln.export.uploaded_onnx import UploadedOnnx
from modelkiln.sources.base import Source
from modelkiln.sources.exported import ExportedSource
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.sources.pretrained.source import PretrainedSource
from modelkiln.sources.torch_source import TorchSource
from modelkiln.sources.torchscript import TorchScriptSource

# A model with these was made for Q/DQ nodes, so it gets them whatever precision is asked for.
_MEANT_AS_QDQ = ("quantized_decomposed::", "aten::fused_moving_avg_obs_fake_quant")


def routes_for(source: Source, *, with_qdq: bool = False) -> list[Route]:
    """Gives the routes in the order to try them.

    PyTorch's own exporters come after the lifter, and are left out for a model whose state becomes
    inputs and outputs. `with_qdq` is for a quantized model that is to be int8: it is lifted with
    Q/DQ nodes first, and then with its scales applied in float32.
    """
    if isinstance(source, OnnxSource):
        return [UploadedOnnx(source)]
    if isinstance(source, PretrainedSource):
        return [
            TracedLifter(source),
            TracedLifter(source, "trace at the largest sizes", at_largest=True),
        ]
    assert isinstance(source, TorchSource)
    routes: list[Route] = [Lifter(source)]
    if with_qdq or any(name.startswith(_MEANT_AS_QDQ) for name in source.operators):
        routes = [Lifter(source, writes_qdq=True), Lifter(source, "lifter (float arithmetic)")]
    if isinstance(source, TorchScriptSource) and not source.exposed:
        routes.append(DeprecatedExporter(source))
    if isinstance(source, ExportedSource) and not source.exposed:
        routes.append(DynamoExporter(source))
    return routes
