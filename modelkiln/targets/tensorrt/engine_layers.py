"""Summarises the engine inspector's JSON: each layer, its precisions, and what is fused in it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

_NODE = re.compile(r"\[ONNX Layer: (.*?)(?: \| |\])")


def summary(inspected: str) -> str:
    # TensorRT puts a raw control character between the nodes of a fusion.
    layers = json.loads(inspected, strict=False)["Layers"]
    return "".join(f"{line}\n" for layer in layers for line in _lines(layer))


def _lines(layer: Mapping[str, Any] | str) -> Iterator[str]:
    if isinstance(layer, str):  # an engine that was built without details has only names
        yield layer
        return
    yield f"{layer.get('LayerType', 'Layer')} {layer['Name']}"
    reads, writes = (", ".join(map(_tensor, layer.get(key, ()))) for key in ("Inputs", "Outputs"))
    yield f"    ({reads}) -> {writes}"
    if nodes := dict.fromkeys(_NODE.findall(layer.get("Metadata", ""))):
        yield f"    {'fuses' if len(nodes) > 1 else 'from'} {', '.join(nodes)}"
    if tactic := layer.get("TacticName"):
        yield f"    tactic {tactic}"


def _tensor(tensor: Mapping[str, Any]) -> str:
    precision = tensor.get("Datatype") or tensor.get("Format/Datatype", "")
    return f"{tensor['Name']}: {precision}{tensor.get('Dimensions', '')}"
