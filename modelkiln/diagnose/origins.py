"""What each ONNX node remembers of the code that it came from, in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from modelkiln.contracts.report import Location
from modelkiln.diagnose.locations import Frame, locate

STACK, MODULE, OPERATOR = "modelkiln.stack", "modelkiln.module", "modelkiln.op"
REPLACES = "modelkiln.replaces"
"""On a node that a repair made: the name of the one that it stands for."""


def notes(chain: Sequence[Frame], module: str, operator: str | None) -> dict[str, str]:
    """`chain` is innermost first."""
    return {STACK: json.dumps(chain), MODULE: module} | ({OPERATOR: operator} if operator else {})


def chain_of(metadata: Mapping[str, str]) -> list[Frame]:
    try:
        return [
            Frame(str(file), int(line), source and str(source), span and (span[0], span[1]))
            for file, line, source, span in json.loads(metadata.get(STACK, "[]"))
        ]
    except (ValueError, TypeError, LookupError):  # an uploaded graph may hold anything
        return []


def location_of(metadata: Mapping[str, str]) -> Location | None:
    return locate(chain_of(metadata), metadata.get(MODULE))


def place_of(node: ir.Node) -> Location:
    place = location_of(node.metadata_props) or Location()
    return place.model_copy(update={"node": node.metadata_props.get(REPLACES) or node.name})
