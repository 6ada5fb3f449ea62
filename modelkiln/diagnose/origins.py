"""What each ONNX node remembers of the code that it came from, in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from modelkiln.contracts.report import Location
from modelkiln.diagnose.locations import users_line

STACK, MODULE, OPERATOR = "modelkiln.stack", "modelkiln.module", "modelkiln.op"


def notes(chain: Sequence[Location], module: str, operator: str | None) -> dict[str, str]:
    """`chain` is innermost first."""
    stack = [[frame.file, frame.line, frame.source] for frame in chain]
    return {STACK: json.dumps(stack), MODULE: module} | ({OPERATOR: operator} if operator else {})


def chain_of(metadata: Mapping[str, str]) -> list[Location]:
    stack = json.loads(metadata.get(STACK, "[]"))
    return [Location(file=file, line=line, source=source) for file, line, source in stack]


def location_of(metadata: Mapping[str, str]) -> Location | None:
    return users_line(chain_of(metadata), metadata.get(MODULE))
