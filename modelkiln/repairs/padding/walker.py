"""Goes through a graph in order, and emits it again with every count padded.

A node that no count reaches is copied. Any other goes to its operator's handler, and an operator
that has none is declined by name.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir
import torch

from modelkiln.graph import graphs, inference
from modelkiln.graph.bounds import Interval, weights
from modelkiln.graph.size_arithmetic import objects
from modelkiln.repairs.context import RepairDeclined
from modelkiln.repairs.padding import branches, loops, numbers
from modelkiln.repairs.padding.call import HANDLERS, Call, Handler, Site, copy, dtype_of
from modelkiln.repairs.padding.counts import assumed_bounds, is_count, ledger
from modelkiln.repairs.padding.data_dependence import SIZE_OPERANDS, comes_from_a_list
from modelkiln.repairs.padding.spans import Spans
from modelkiln.repairs.padding.values import Padded
from modelkiln.tensors import arrays, ranges, symbols
from modelkiln.tensors.builder import Value, builder
from modelkiln.tensors.errors import LiftError
from modelkiln.tensors.tensor import Size, constant, ints, wrap

_CAN_FAIL = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Div", "Mod"}
Found = Padded | Value
"""A bare Value is a list, or a tensor of unknown rank: only copied nodes can read it."""


class Walker:
    def __init__(self, opened: Collection[ir.Node] = ()) -> None:
        self.opened = opened
        """The Ifs of which both sides are to run."""
        self.limits: dict[ir.Node, int] = {}
        """The most iterations of each Loop that has no limit of its own, where that was found."""
        self.assumed_limits: dict[ir.Node, float] = {}
        """For each Loop with no bound, the most iterations for inputs within the spec."""
        self.found: dict[ir.Value, Found] = {}
        self.originals: dict[Value, ir.Value] = {}
        """The inputs and weights, which stay as they are."""
        self.rewritten: dict[ir.Node, ir.Node] = {}
        """Each node that was not copied, with the source that it is put down to."""
        self._source: ir.Node | None = None

    def walk(self, graph: ir.Graph, inputs: Sequence[Found] = ()) -> list[Found]:
        self.found.update(zip(graph.inputs, inputs, strict=False))
        site = builder().site
        for node in graph:
            try:
                self._node(node)
            except RepairDeclined as decline:
                raise decline.at(node) from None
        builder().site = site
        return [self.operand(value) for value in graph.outputs]

    def operand(self, value: ir.Value) -> Found:
        if value not in self.found:
            self.found[value] = self._weight(value)
        return self.found[value]

    def note_rewritten(self, node: ir.Node, *, is_source: bool) -> None:
        if is_source or self._source is None:
            self._source = node
        self.rewritten[node] = self._source
        builder().site = Site(node, self._source)

    def _node(self, node: ir.Node) -> None:
        builder().site = Site(node)
        operands = [None if value is None else self.operand(value) for value in node.inputs]
        results: Sequence[Found]
        if node.op_type == "Constant" and inference.constant(node.outputs[0]) is not None:
            results = [self._weight(node.outputs[0])]
        elif node.op_type in ("If", "Loop") and not node.domain:
            results = (branches.branch if node.op_type == "If" else loops.loop)(
                self, node, operands
            )
        elif graphs.subgraphs(node):
            raise Call(node, []).decline("it has a subgraph")
        else:
            results = self._operator(node, operands)
        self.found.update(zip(node.outputs, results, strict=False))

    def _operator(self, node: ir.Node, operands: Sequence[Found | None]) -> Sequence[Found]:
        call = Call(node, [x if isinstance(x, Padded) else None for x in operands])
        is_whole = not any(isinstance(x, Value) for x in operands)
        handler = HANDLERS.get(node.op_type) if is_whole and not node.domain else None
        results = self._rewritten(call, handler)
        if results is None:
            shapes: list[Sequence[Size] | None] = [None] * len(node.outputs)
            with suppress(
                RepairDeclined, LiftError, LookupError
            ):  # the handler only tells the sizes
                for index, result in enumerate(
                    _listed(handler(call)) if handler and not _is_sized(call) else ()
                ):
                    shapes[index] = result.sizes
            values = copy(node, [None if x is None else branches.value_of(x) for x in operands])
            results = [*map(self.plain, values, node.outputs, shapes)]
        if not is_whole or node.domain:
            return results
        pairs = [*zip(node.outputs, results, strict=False)]
        self.found.update(pairs)
        return [_noted(call, self._spanned(v, x)) if isinstance(x, Padded) else x for v, x in pairs]

    def _spanned(self, value: ir.Value, x: Padded) -> Padded:
        always, assumed = (Spans(self.found, value, assumes).of(value) for assumes in (False, True))
        return replace(x, spans=(always, assumed))

    def _rewritten(self, call: Call, handler: Handler | None) -> Sequence[Found] | None:
        """None if the node is to be copied."""
        is_padded, selects = any(x.padded_axes for x in call.given), call.op in graphs.SELECTIONS
        is_sized = _is_sized(call)
        may_fail = call.op in _CAN_FAIL and ledger().is_wanted is not True
        if not (is_padded or selects or may_fail or (is_sized and not _waits(call))):
            return None
        if handler is None:
            raise call.decline(
                "there is no padding rule for this operator, or for its kind of input"
            )
        self.note_rewritten(call.node, is_source=selects or (is_sized and not is_padded))
        return _listed(handler(call))

    def plain(self, value: Value, old: ir.Value, shape: Sequence[Size] | None = None) -> Found:
        """An unpadded result. Where `shape` says too little, the sizes of the original count."""
        sizes = ledger().context.sizes
        if not isinstance(old.type, ir.TensorType | None):
            value.is_sequence = True
            return value
        if shape is None:
            if (rank := sizes.rank(old)) is None:
                return value
            shape = [None] * rank
        known = list(shape)
        for axis, size in enumerate(shape):
            declared = old.shape[axis] if old.shape and len(old.shape) == len(shape) else None
            if isinstance(declared, int) and not isinstance(size, int):
                known[axis] = declared
            elif size is None or math.isinf(symbols.extremes(size)[1]):
                most = sizes.most(old, axis)
                bounds = (0, math.inf if most is None else most)
                known[axis] = symbols.make("size", int, value, axis, bounds=bounds)
        return Padded(wrap(value, known), tuple(known))

    def _weight(self, old: ir.Value) -> Padded:
        stored, dtype = ir.convenience.get_const_tensor(old), dtype_of(old)
        assert stored is not None
        shape = tuple(stored.shape.numpy())
        is_plain = dtype in (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)
        if is_plain and stored.size <= inference.SMALL:
            tensor = constant(torch.from_numpy(stored.numpy().copy()))
        else:
            tensor = wrap(Value(builder().root, dtype), shape)
            self.originals[tensor.value] = ir.val(old.name, const_value=stored)
        x = Padded(tensor, shape, from_data=False)
        if is_plain and (tensor.constant is not None or not tensor.is_float):
            x = replace(x, spans=(weights.of_tensor(stored),) * 2)
        if tensor.constant is not None and numbers.may_hold_sizes(x):
            return replace(x, numbers=stored.numpy().astype(object))
        return x


def _is_sized(call: Call) -> bool:
    return any(x and x.from_data for x in map(call.optional, SIZE_OPERANDS.get(call.op, ())))


def _waits(call: Call) -> bool:
    """A size that comes from a list gets a bound once another rule has made that a tensor."""
    return any(map(comes_from_a_list, call.node.inputs))


def _listed(results: Padded | Sequence[Padded]) -> Sequence[Padded]:
    return [results] if isinstance(results, Padded) else results


def _noted(call: Call, x: Padded) -> Padded:
    """The result with its elements as symbols, if it may hold sizes."""
    if call.op in ("Shape", "Size"):
        sizes = call[0].sizes[call.attribute("start") : call.attribute("end")]
        sizes = sizes if call.op == "Shape" else (symbols.product(sizes),)
        x = replace(x, numbers=objects(sizes).reshape(x.sizes))
    else:
        from_data = any(operand.from_data for operand in call.given)
        x = replace(x, from_data=from_data, numbers=None)
        if numbers.may_hold_sizes(x):
            found = numbers.computed(call, x)
            x = replace(x, numbers=numbers.read(x) if found is None else found)
    if x.numbers is None or not x.numbers.size or x.dtype == torch.float64:
        return x
    line = list(x.numbers.flat)
    always, assumed = (ranges.hull(map(of, line)) for of in (symbols.extremes, assumed_bounds))
    tensor, from_data = x.tensor, any(map(is_count, line))
    if not from_data and x.from_data and call.op not in ("Shape", "Size"):
        # Such as the 4 of [count, 4]. TensorRT must not see it come from the data.
        tensor = arrays.reshape(ints([symbols.to_int(n) for n in line]), x.sizes).to(x.dtype)
    return replace(
        x, tensor=tensor, from_data=from_data, spans=(Interval(*always), Interval(*assumed))
    )
