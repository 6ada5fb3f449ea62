"""What each ONNX node remembers of the code that it came from, in its metadata."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from modelkiln.contracts.frames import Frame, frames, locate
from modelkiln.contracts.origin_table import Node, Row
from modelkiln.contracts.report import Location

STACK, MODULE, OPERATOR = "modelkiln.stack", "modelkiln.module", "modelkiln.op"
REPLACES = "modelkiln.replaces"
"""On a node that a repair made: the name of the one that it stands for."""
REPLACED_OP = "modelkiln.replaced_op"
"""Beside that: the ONNX operator of that node."""
REFUSED = "modelkiln.refused"
"""On a node of the operator that a target has complained of."""
TORCH_STACK = "pkg.torch.onnx.stack_trace"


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


def places_of(nodes: Iterable[ir.Node]) -> list[Location]:
    """One for each line and module, in the nodes' order."""
    places: dict[object, Location] = {}
    for place in map(place_of, nodes):
        places.setdefault((str(place), place.module), place)
    return list(places.values())


def operator_of(node: ir.Node) -> str:
    """The operator that the user called, or else ONNX's."""
    return node.metadata_props.get(OPERATOR) or node.metadata_props.get(REPLACED_OP) or node.op_type


def table_of(nodes: Iterable[tuple[str | None, Mapping[str, str], str | None]]) -> list[Row]:
    """Groups nodes, each a name with its metadata and doc string, by their chain of calls.

    An ONNX upload has its chains where one of PyTorch's exporters left them.
    """
    by_text: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for name, metadata, doc_string in nodes:
        ours, theirs = metadata.get(STACK, ""), metadata.get(TORCH_STACK) or doc_string or ""
        module, op, replaces = (metadata.get(key) or None for key in (MODULE, OPERATOR, REPLACES))
        if name and (ours or theirs or replaces):
            node = Node(name=name, module=module, op=op, replaces=replaces)
            by_text[ours, "" if ours else theirs].append(node)
    rows = []
    for (ours, theirs), members in by_text.items():
        chain = chain_of({STACK: ours}) if ours else frames(theirs)
        if chain or not theirs:  # else the doc string is no stack trace
            with suppress(ValueError):  # an uploaded graph may hold anything
                rows.append(Row(stack=tuple(chain), nodes=members))
    return rows


def restore(graph: ir.Graph, table: Iterable[Row]) -> None:
    """Gives the nodes of a published graph their origins again, but not those of its subgraphs."""
    waiting = {node.name: node for node in graph}
    for row in table:
        for entry in row.nodes:
            if node := waiting.pop(entry.name, None):
                node.metadata_props.update(notes(row.stack, entry.module or "", entry.op))
                node.metadata_props.update({REPLACES: entry.replaces} if entry.replaces else {})
