"""Lowers an operator that has no rule through PyTorch's own decomposition of it.

The decomposition is traced on fake tensors whose dynamic sizes are torch's symbols, and the trace
is replayed on lifted values. Whatever torch assumed about those sizes is then checked for the
range.
"""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, reduce
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from modelkiln.export.lifter.fx import ON_SIZES, Replay
from modelkiln.export.lifter.heap import List, Maybe, Ref
from modelkiln.export.lifter.operators import Operator, leaves, mapped, operator_for, operator_of
from modelkiln.tensors import symbols
from modelkiln.tensors.composites import Complex, Composite, DynamicList
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.symbols import Sym, extremes, static
from modelkiln.tensors.tensor import Tensor

_MOST_NODES = 5000
_LARGEST_HINT = 2**20
_under_way: ContextVar[tuple[Operator, ...]] = ContextVar("under_way", default=())
_IN_GUARDS: dict[str, Callable[..., Any]] = {
    "Add": python.add,
    "Mul": python.mul,
    "Pow": ON_SIZES[python.pow],
    "FloorDiv": python.floordiv,
    "Mod": python.mod,
    "PythonMod": python.mod,
    "Max": symbols.maximum,
    "Min": symbols.minimum,
    "Equality": symbols.equal,
    "Unequality": ON_SIZES[python.ne],
    "StrictLessThan": python.lt,
    "LessThan": python.le,
    "StrictGreaterThan": python.gt,
    "GreaterThan": python.ge,
    "And": symbols.both,
    "Or": symbols.either,
}


@cache
def _decompositions() -> dict[Any, Any]:
    table = torch._decomp.decomposition_table
    return {op: f for op, f in table.items() if hasattr(op, "_schema") and not operator_of(op).rule}


def run(
    operator: Operator,
    arguments: Sequence[Any],
    values: Sequence[Any],
    missing: NoRule,
    call: Callable[[Operator, Sequence[Any]], Any],
    held: Callable[[Any], Any],
) -> Any:
    """Raises `missing` if PyTorch has no decomposition that gets any further."""
    found = list(leaves(list(values)))
    if any(isinstance(x, DynamicList | Composite) and not isinstance(x, Complex) for x in found):
        raise missing
    if operator in _under_way.get():
        raise missing
    token = _under_way.set((*_under_way.get(), operator))
    try:
        if operator.written:
            return _in_place(operator, arguments, call)
        tensors = [x for x in found if isinstance(x, Tensor | Complex)]
        traced, sizes = _checked_trace(operator, values, tensors)
        refs = [ref for argument in arguments for ref in _tensors_in(argument)]
        traced.graph.eliminate_dead_code()
        return Replay(call, held).run(traced, [*refs, *sizes])
    except NoRule as inner:
        raise missing from inner
    finally:
        _under_way.reset(token)


def _in_place(
    operator: Operator, arguments: Sequence[Any], call: Callable[[Operator, Sequence[Any]], Any]
) -> Any:
    """The twin that returns its result, and then a copy into the target."""
    [place, *more] = operator.written
    if more or torch.Tag.inplace_view in operator.overload.tags:
        raise NoRule("it does more than write one result")
    kept = [i for i in range(len(operator.parameters)) if i != place or not place]
    wanted = [str(operator.schema.arguments[i].type) for i in kept]
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{operator.plain_name}"):
        twin = operator_for(str(schema))
        if twin.written or twin.is_view:
            continue
        if [str(argument.type) for argument in schema.arguments] == wanted:
            result = call(twin, [arguments[i] for i in kept])
            if not isinstance(result, Ref) or result.read().shape != arguments[place].read().shape:
                break
            copy = operator_of(torch.ops.aten.copy_.default)
            return call(copy, [arguments[place], result, False])
    raise NoRule("it writes in place, and has no variant that returns a new tensor")


def _checked_trace(
    operator: Operator, values: Sequence[Any], tensors: Sequence[Any]
) -> tuple[Any, list[Sym]]:
    """The trace, and the dynamic sizes that it takes after the tensors."""
    numbers = [*leaves(list(values)), *(size for tensor in tensors for size in tensor.shape)]
    sizes = list(dict.fromkeys(number for number in numbers if isinstance(number, Sym)))
    if any(size.kind is not int or size < 0 for size in sizes):
        raise NoRule("it takes a number that is known only at run time and is not a size")
    # torch makes constants of 0 and 1.
    hints = {
        size: int(min(most, _LARGEST_HINT)) if (most := extremes(size)[1]) > 1 else static(size)
        for size in sizes
    }
    try:
        function = _as_function(operator, values, sizes)
        traced, guards = _trace(operator, function, tensors, hints)
    except Exception as error:
        raise NoRule("PyTorch cannot trace it") from error
    targets = [node.target for node in traced.graph.nodes]
    if operator.overload in targets or len(targets) > _MOST_NODES:
        raise NoRule("PyTorch has no short decomposition of it")
    if not all(guards):  # asks for a case where the range does not decide one
        raise NoRule("PyTorch's decomposition does not hold at these sizes")
    if not all(_holds_at(traced, function, tensors, small) for small in _small_sizes(sizes)):
        for size in sizes:
            bool(size > 1)  # asks for the small sizes as a case of their own
        raise NoRule("PyTorch's decomposition does not hold at the smallest sizes")
    return traced, sizes


def _small_sizes(sizes: Sequence[Sym]) -> Iterator[dict[Sym, int]]:
    """torch takes every dynamic size to be at least 2, and records no guard for that."""
    ranges = {size: extremes(size) for size in sizes}
    usual = {size: int(min(max(low, 2), high)) for size, (low, high) in ranges.items()}
    for small in (1, 0):
        can = [size for size, (low, high) in ranges.items() if low <= small and high > 1]
        yield from (usual | {size: small} for size in can)
        if len(can) > 1:
            yield usual | dict.fromkeys(can, small)


def _holds_at(traced: Any, function: Any, tensors: Sequence[Any], sizes: dict[Sym, int]) -> bool:
    generator = torch.Generator().manual_seed(0)
    given = [
        (torch.rand([sizes.get(s, s) for s in t.shape], generator=generator) + 0.5).to(t.dtype)
        for t in tensors
    ]
    try:
        wanted = function(*given, *sizes.values())
    except Exception:  # then the model raises here too
        return True
    try:
        got = traced(*given, *sizes.values())
        torch.testing.assert_close(got, wanted, rtol=1e-2, atol=1e-3, equal_nan=True)
    except Exception:
        return False
    return True


def _tensors_in(argument: Any) -> list[Any]:
    if isinstance(argument, List):
        return [ref for item in argument.read() for ref in _tensors_in(item)]
    if isinstance(argument, Maybe) and argument.present:
        return _tensors_in(argument.value)
    return [argument] if isinstance(argument, Ref) else []


def _as_function(operator: Operator, values: Sequence[Any], sizes: Sequence[Sym]) -> Any:
    """The call, as a function of its tensors and then of the dynamic sizes."""

    def function(*given: Any) -> Any:
        waiting = iter(given)
        numbers = dict(zip(sizes, given[len(given) - len(sizes) :], strict=True))

        def swap(x: Any) -> Any:
            if isinstance(x, Tensor | Complex):
                return next(waiting)
            return numbers[x] if isinstance(x, Sym) else x

        positions, keywords = operator.split(mapped(list(values), swap))
        return operator.overload(*positions, **keywords)

    return function


def _trace(
    operator: Operator, function: Any, tensors: Sequence[Any], hints: dict[Sym, int]
) -> tuple[Any, list[Any]]:
    """The graph, and what torch assumed about the sizes."""
    environment = ShapeEnv()
    theirs: dict[Any, Any] = {}
    ours = {}
    for index, (size, hint) in enumerate(hints.items()):
        symbol = environment.create_symbol(hint, ConstantSource(f"s{index}"), DimDynamic.DYNAMIC)
        theirs[size], ours[symbol] = environment.create_symintnode(symbol, hint=hint), size
    with FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True):
        fakes = [torch.empty([theirs.get(s, s) for s in t.shape], dtype=t.dtype) for t in tensors]
    table = dict(_decompositions())
    if own := torch._decomp.decomposition_table.get(operator.overload):
        table[operator.overload] = own
    trace = make_fx(function, table, "symbolic", _allow_non_fake_inputs=True)
    traced = trace(*fakes, *theirs.values())
    guards = [guard.expr for guard in environment.guards if not _is_about_one(guard.expr)]
    return traced, [_condition(guard, ours) for guard in guards]


def _is_about_one(guard: Any) -> bool:
    """These mostly settle strides, which ONNX lacks. The trial at small sizes covers the rest."""
    is_product = guard.args and (guard.args[0].is_Symbol or guard.args[0].is_Mul)
    return type(guard).__name__ == "Unequality" and bool(is_product) and guard.rhs in (0, 1)


def _condition(expression: Any, ours: dict[Any, Sym]) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return ours[expression]
    parts = [_condition(part, ours) for part in expression.args]
    return reduce(_IN_GUARDS[type(expression).__name__], parts)
