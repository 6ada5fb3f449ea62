"""Finds where a trace may have kept a count that came from its example's data.

A trace records only tensor operations. A number that Python read is a constant in it, so all that
can be found are the marks that such a number leaves.

These are a fixed number of rows taken from a selection whose size depends on the data, one line
that takes rows at uneven places, and an argument that is never read. `verify/rejections.py` adds
two that show only when the trace is run.

Some numbers leave no mark. In `x[: int((x > 0).sum())]` the trace holds only a constant slice, and
nothing can tell it from one that the author wrote.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from modelkiln.contracts.codes import Caution
from modelkiln.contracts.refusal import caution
from modelkiln.contracts.report import Finding, Location
from modelkiln.sources.script_program import Graph, Node, ScriptProgram, place_of

SCRIPT_IT = "Script that part, with @torch.jit.script on a function of its own, and trace the rest."

_SELECT = {"nonzero", "nonzero_numpy", "argwhere", "masked_select", "nms", "_unique2", "_unique"}
_MAKE_MASKS = {"gt", "ge", "lt", "le", "eq", "ne", "isnan", "isfinite", "isin", "any", "all"}
_JOIN_MASKS = {"__and__", "__or__", "bitwise_and", "bitwise_or", "bitwise_not", "select", "slice"}
_KEEP_ROWS = {"ListConstruct", "ListUnpack", "index", "slice", "squeeze", "flatten", "to", "clone"}
_KEEP_ROWS |= {"detach", "contiguous", "sort", "argsort", "add", "sub", "mul", "div", "clamp"}
_KEEP_ROWS |= {"index_select", "select", "view", "reshape"}
_MAY_MARK = _SELECT | {"where", "index", "select"}
_FEWEST_IRREGULAR = 4


def find(program: ScriptProgram) -> list[Finding]:
    marks = list(_ignored_inputs(program.entry.graph))
    if any(_name(site.node) in _MAY_MARK for site in program.sites):
        graph = program.entry.inlined_graph
        marks = [*_counted_rows(graph), *_picked_rows(graph), *marks]
    found: dict[str, Finding] = {}
    for what, place in marks:
        summary = f"{what} {SCRIPT_IT}"
        found.setdefault(str(place or what), caution(Caution.TRACE_MAY_BE_FROZEN, summary, place))
    return list(found.values())


def _name(node: Node) -> str:
    return str(node.kind().partition("::")[2])


def _constant(value: Any) -> Any:
    node = value.node()
    if node.kind() == "prim::ListConstruct":
        return [*map(_constant, node.inputs())]
    return value.toIValue() if node.kind() == "prim::Constant" else None


def _counted_rows(graph: Graph) -> Iterator[tuple[str, Location | None]]:
    """Steps that need a number of rows, of a tensor whose number of rows follows the data."""
    masks, selected = set[int](), set[int]()
    data = {value.unique() for value in list(graph.inputs())[1:]}
    needs: dict[str, tuple[int, Node]] = {}
    for node in graph.nodes():
        name, given = _name(node), [value.unique() for value in node.inputs()]
        made = [value.unique() for value in node.outputs()]
        if name == "size" or data.isdisjoint(given):
            continue
        data.update(made)
        reads_mask = not masks.isdisjoint(given)
        if name in _MAKE_MASKS or (reads_mask and name in (*_JOIN_MASKS, "ListConstruct")):
            masks.update(made)
        elif (
            name in _SELECT
            or (name == "where" and len(given) == 1)
            or (name == "index" and given[1] in masks)
        ):
            selected.update(made)
        elif given and given[0] in selected and (rows := _rows_needed(node)):
            line = str(place_of(node))
            needs[line] = max(needs.get(line, (0, node)), (rows, node), key=lambda pair: pair[0])
        elif name in _KEEP_ROWS and not selected.isdisjoint(given):
            selected.update(made)
    for rows, node in needs.values():
        what = (
            f"This step always takes {rows} rows, as many as the tracing example had, from a "
            "selection whose size depends on the data. It fails on fewer, and loses any more."
            if rows > 1
            else "This step takes the first row of a selection whose size depends on the data, so "
            "it fails when nothing is selected. A trace keeps no `if` that guarded it."
        )
        yield what, place_of(node)


def _rows_needed(node: Node) -> int:
    name, rest = _name(node), list(node.inputs())[1:]
    if name == "select" and _constant(rest[0]) == 0 and (index := _constant(rest[1])) is not None:
        return int(max(index + 1, -index))
    if name == "unbind" and _constant(rest[0]) == 0:
        return max((use.user.outputsSize() for use in node.output().uses()), default=0)
    if name in ("view", "reshape") and isinstance(sizes := _constant(rest[0]), list) and sizes:
        return 0 if None in sizes or -1 in sizes or sizes[0] < 2 else int(sizes[0])
    return 0


def _picked_rows(graph: Graph) -> Iterator[tuple[str, Location | None]]:
    """One line that takes many rows at uneven places was a loop with a test on the data."""
    taken: dict[tuple[int, int, str], dict[int, Node]] = defaultdict(dict)
    for node in graph.findAllNodes("aten::select"):
        whole, axis, index = node.inputs()
        if len(whole.uses()) >= _FEWEST_IRREGULAR and (row := _constant(index)) is not None:
            line = node.sourceRange().partition("\n")[0]
            taken[whole.unique(), _constant(axis), line][row] = node
    for rows in taken.values():
        order = sorted(rows)
        gaps = {b - a for a, b in pairwise(order)}
        if len(order) >= _FEWEST_IRREGULAR and len(gaps) > 1 and order[0] >= 0:
            shown = ", ".join(map(str, order[:6])) + ", …" * (len(order) > 6)
            what = (
                f"This step always takes the same {len(order)} rows ({shown}). If the data chose "
                "them, the trace has kept the choice of its example."
            )
            yield what, place_of(rows[order[0]])


def _ignored_inputs(graph: Graph) -> Iterator[tuple[str, Location | None]]:
    for value in list(graph.inputs())[1:]:
        if value.type().kind() == "TensorType" and not value.uses():
            what = (
                f"The trace never reads its argument '{value.debugName().partition('.')[0]}'. If "
                "Python read it, as with int(), tolist() or an `if`, the trace has kept what the "
                "example gave."
            )
            yield what, None
