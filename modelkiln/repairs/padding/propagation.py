"""The pass as a whole: from the graph's inputs to its padded outputs and their counts."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch

from modelkiln.contracts.dimensions import Dimension
from modelkiln.contracts.report import Count
from modelkiln.graph.bounds import ANYTHING, Interval, dtypes
from modelkiln.repairs.context import Change, Context, RepairDeclined
from modelkiln.repairs.padding import consumers, counts, sources
from modelkiln.repairs.padding.assembly import Rebuilder
from modelkiln.repairs.padding.branches import number_in, value_of, with_numbers
from modelkiln.repairs.padding.call import Site, dtype_of
from modelkiln.repairs.padding.values import Padded, filled
from modelkiln.repairs.padding.walker import Found, Walker
from modelkiln.tensors import symbols
from modelkiln.tensors.builder import Builder, Value, builder, building
from modelkiln.tensors.errors import LiftError
from modelkiln.tensors.tensor import Size, scalar, wrap

__all__ = [
    "assumed_iteration_limits",
    "consumers",
    "iteration_limits",
    "pad",
    "sources",
    "unused",
]  # importing the two packages registers their handlers
_PYTHON_FRAMES = 20_000  # a symbol is emitted by recursion


@dataclass(frozen=True)
class _Output:
    name: str
    value: Value
    shape: ir.Shape | None = None


@contextmanager
def _emitting(context: Context) -> Iterator[Builder]:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _PYTHON_FRAMES))
    with building() as emitted, counts.counting(context), torch.no_grad():
        try:
            yield emitted
        except LiftError as error:
            reason = f"Padding cannot pass through this step: {error}."
            raise RepairDeclined(reason, node=emitted.site and emitted.site.node) from error


def iteration_limits(context: Context) -> dict[ir.Node, int]:
    """The most iterations of the while loops. They hold for any input, whatever the spec bounds."""
    return _as_far_as_it_gets(context).limits


def assumed_iteration_limits(context: Context) -> dict[ir.Node, float]:
    return _as_far_as_it_gets(context).assumed_limits


def _as_far_as_it_gets(context: Context) -> Walker:
    walker, spec = Walker(), context.spec.model_copy(update={"pad_to": None})
    with suppress(RepairDeclined), _emitting(replace(context, spec=spec)):
        walker.walk(context.model.graph, _inputs(context, walker))
    return walker


def pad(context: Context, *, may_change_outputs: bool, opened: Collection[ir.Node] = ()) -> None:
    old, walker = context.model.graph, Walker(opened)
    with _emitting(context) as emitted:
        results = walker.walk(old, _inputs(context, walker))
        if not walker.rewritten:
            return
        last = next(reversed(walker.rewritten.values()))
        emitted.site = Site(last, last)
        changed = replace(context, outputs=list(context.outputs))
        outputs, notes = _outputs(changed, results)
        if notes and not may_change_outputs:
            if context.spec.repairs == "all":
                return  # the next rule may
            raise RepairDeclined(
                f"It would change the outputs. {' '.join(notes)}", setting="repairs"
            )
        context.outputs, context.overflow = changed.outputs, changed.overflow
        emitted.root.outputs = [output.value for output in outputs]
        rebuilder = Rebuilder(walker.originals, context.opset)
        context.model.graph = rebuilder.main(emitted.root, old)
    for value, output in zip(context.model.graph.outputs, outputs, strict=True):
        value.name, value.shape = output.name, output.shape or value.shape
    context.afford(nodes=context.model.graph.num_nodes() - old.num_nodes())
    replaced = defaultdict(list)
    for node, source in walker.rewritten.items():
        replaced[source].append(node)
    for source, nodes in replaced.items():
        summary = " ".join(notes) if notes and source is last else None
        before = "\n".join(map(str, nodes))
        context.changes.append(Change(source, before, rebuilder.added[source], len(nodes), summary))
    for analysis in ("sizes", "bounds"):
        vars(context).pop(analysis, None)


def _inputs(context: Context, walker: Walker) -> list[Found]:
    graph, sizes, found = builder(), dict[Dimension, Size](), list[Found]()
    items = {item.name: item for item in context.shapes.inputs}
    for old in context.model.graph.inputs:
        item, value = items[old.name or ""], Value(graph.root, dtype_of(old))
        graph.root.inputs.append(value)
        walker.originals[value] = old
        for axis, size in enumerate(context.shapes.axes[item.name]):
            if isinstance(size, Dimension) and not size.leader.terms and size not in sizes:
                bounds = (size.least, size.most)
                sizes[size] = symbols.make("dimension", int, value, axis, bounds=bounds)

    def size_of(axis: int | Dimension) -> Size:
        if isinstance(axis, Dimension) and axis.leader.terms:
            return sum((factor * sizes[term] for factor, term in axis.terms), axis.offset)
        return axis if isinstance(axis, int) else sizes[axis]

    for old, value in zip(context.model.graph.inputs, graph.root.inputs, strict=True):
        item = items[old.name or ""]
        shape = tuple(map(size_of, context.shapes.axes[item.name]))
        low, high = dtypes.of_type(old.dtype).ends
        assumed = Interval(
            low if item.low is None else item.low, high if item.high is None else item.high
        )
        found.append(Padded(wrap(value, shape), shape, spans=(ANYTHING, assumed)))
    graph.dimensions = list(sizes.values())
    if nodes := list(context.model.graph):
        graph.site = Site(nodes[0])
    return [with_numbers(x) for x in found if isinstance(x, Padded)]


def _outputs(context: Context, results: list[Found]) -> tuple[list[_Output], list[str]]:
    """The graph's outputs, and a sentence for each change. An earlier pass may have added some."""
    graph, notes = context.model.graph, []
    taken = {value.name for value in (*graph.inputs, *graph.outputs)}
    found = {old.name or "": x for old, x in zip(graph.outputs, results, strict=True)}
    was_cut = counts.past_bound()
    if context.overflow:
        was_cut = symbols.either(was_cut, number_in(found[context.overflow]))
    outputs, numbers = [], {}
    for index, (old, output) in enumerate(zip(graph.outputs, context.outputs, strict=False)):
        x, count = found[name := old.name or ""], output.count
        if isinstance(x, Padded) and x.padded_axes:
            count = Count(output=unused(f"{name}_count", taken), axis=_only_axis(old, x))
            padded_to = x.tensor.shape[count.axis]
            context.outputs[index] = output.model_copy(
                update={"count": count, "padded_to": padded_to}
            )
            size, x = x.sizes[count.axis], replace(x, tensor=filled(x, 0))
            notes.append(
                f"'{name}' is padded with zeros to {padded_to:,} along axis "
                f"{count.axis}, and '{count.output}' says how much of it is valid."
            )
        elif count:
            size = number_in(found[count.output])
        if count and isinstance(x, Padded):
            numbers[count.output] = symbols.select(was_cut, x.tensor.shape[count.axis] + 1, size)
        outputs.append(_Output(name, value_of(x), _declared(old, x)))
    if was_cut is not False:
        if context.overflow is None:
            context.overflow = flag = unused("overflow", taken)
            notes.append(f"'{flag}' is true when a size goes past the bound that the spec gives.")
        numbers[context.overflow] = was_cut
    return outputs + [_Output(name, scalar(n).value) for name, n in numbers.items()], notes


def _only_axis(output: ir.Value, x: Padded) -> int:
    if len(x.padded_axes) > 1:
        raise RepairDeclined(
            f"The sizes of {len(x.padded_axes)} axes of the output '{output.name}' depend on the "
            "data, and an output can have only one count.",
            node=output.producer(),
        )
    return x.padded_axes[0]


def _declared(old: ir.Value, x: Found) -> ir.Shape | None:
    if not isinstance(x, Padded):
        return old.shape
    names = old.shape if old.shape is not None and len(old.shape) == x.rank else [None] * x.rank
    pairs = zip(x.tensor.shape, names, strict=True)
    return ir.Shape([size if isinstance(size, int) else name for size, name in pairs])


def unused(name: str, taken: set[str | None]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
