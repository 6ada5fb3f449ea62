"""The real warm parent and child, but a model is a Python script, as if it had taken over.

The script gets `request`, `emit` and `channel`, and may set `report`.
"""

import sys
from types import SimpleNamespace
from unittest import mock

from modelkiln.contracts.report import Artifact, Report


def script(request):
    return request.model.read_bytes().partition(b"\0")[0]


def convert(request, emit):
    channel = emit.__self__.socket
    (request.folder / "model.onnx").write_text("graph")
    artifact = Artifact(name="model.onnx", bytes=1, sha256="forged")
    names = {"request": request, "emit": emit, "channel": channel, "artifact": artifact}
    names["report"] = Report(status="succeeded", artifacts=[artifact])
    exec(script(request), names)
    return names["report"]


def examine(request, emit):
    exec(script(request), {"request": request, "emit": emit})
    return request.report


if __name__ == "__main__":
    slow = ("extensions.libraries", "targets", "pipeline.revalidation")
    for name in ("pipeline.inspection", "pipeline.machine", "pipeline.early_build", *slow):
        sys.modules[f"modelkiln.{name}"] = mock.Mock()
    sys.modules["modelkiln.pipeline.loop"] = SimpleNamespace(convert=convert)
    sys.modules["modelkiln.diagnose.examination"] = SimpleNamespace(examine=examine)
    from modelkiln.pipeline import entry
    from modelkiln.sandbox import parent

    entry._LAZY_IMPORTS, entry.TARGETS = (), {}
    parent.main()
