"""Lowers an operator that has no rule through PyTorch's own decomposition of it.

The decomposition is traced on fake tensors whose free sizes are torch's symbols, and the trace is
replayed on lifted values. Whatever torch assumed about those sizes is then checked for the range.
"""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from modelkiln.export.lifter import symbols
from modelkiln.export.lifter.composites import Complex, Composite, DynamicList, from_torch
from modelkiln.export.lifter.errors import NoRule
from modelkiln.export.lifter.heap import List, Maybe, Ref
from modelkiln.export.lifter.operators import Operator, leaves, mapped, operator_for
from modelkiln.export.lifter.symbols import Sym
from modelkiln.export.lifter.tensor import Tensor

_MOST_NODES = 5000
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{getattr(python, name): getattr(python, name) for name in ("add", "sub", "mul", "neg")},
    **{getattr(python, name): getattr(python, name) for name in ("floordiv", "mod", "truediv")},
    **{getattr(python, name): getattr(python, name) for name in ("lt", "le", "gt", "ge")},
    python.eq: symbols.equal,
    python.ne: lambda a, b: symbols.negation(symbols.equal(a, b)),
    python.pow: lambda a, b: (
        symbols.product([a] * b) if isinstance(b, int) else symbols.function("pow", a, b)
    ),
    torch.sym_float: symbols.to_float,
    torch.sym_int: symbols.to_int,
    math.trunc: symbols.to_int,
    math.floor: lambda a: symbols.to_int(symbols.function("floor", a)),
    math.ceil: lambda a: -symbols.to_int(symbols.function("floor", -a)),
    torch.sym_max: symbols.maximum,
    torch.sym_min: symbols.minimum,
    torch.sym_sum: sum,
}
_IN_GUARDS: dict[str, Callable[..., Any]] = {
    "Add": python.add,
    "Mul": python.mul,
    "Pow": _ON_SIZES[python.pow],
    "FloorDiv": python.floordiv,
    "Mod": python.mod,
    "PythonMod": python.mod,
    "Max": symbols.maximum,
    "Min": symbols.minimum,
    "Equality": symbols.equal,
    "Unequality": _ON_SIZES[python.ne],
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
    return {op: f for op, f in table.items() if hasattr(op, "_schema") and not _operator(op).rule}


def _operator(overload: Any) -> Operator:
    return operator_for(str(overload._schema))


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
    tensors = [x for x in found if isinstance(x, Tensor | Complex)]
    numbers = [x for x in (*found, *(s for t in tensors for s in t.shape)) if isinstance(x, Sym)]
    sizes = list(dict.fromkeys(numbers))
    try:
        traced, guards = _trace(operator, values, tensors, sizes)
    except Exception as error:
        raise missing from error
    targets = [node.target for node in traced.graph.nodes]
    if operator.overload in targets or len(targets) > _MOST_NODES:
        raise missing
    if not all(guards):  # asks for a case where the range does not decide one
        raise missing
    refs = [ref for argument in arguments for ref in _tensors_in(argument)]
    try:
        return _replay(traced, [*refs, *sizes], call, held)
    except NoRule as inner:
        raise missing from inner


def _tensors_in(argument: Any) -> list[Any]:
    if isinstance(argument, List):
        return [ref for item in argument.read() for ref in _tensors_in(item)]
    if isinstance(argument, Maybe) and argument.present:
        return _tensors_in(argument.value)
    return [argument] if isinstance(argument, Ref) else []


def _trace(
    operator: Operator, values: Sequence[Any], tensors: Sequence[Any], sizes: Sequence[Sym]
) -> tuple[Any, list[Any]]:
    environment = ShapeEnv()
    theirs: dict[Any, Any] = {}
    for index, size in enumerate(sizes):
        if size.kind is not int:
            raise NoRule
        hint = int(min(symbols.extremes(size)[1], 2**20))
        symbol = environment.create_symbol(hint, ConstantSource(f"s{index}"), DimDynamic.DYNAMIC)
        theirs[size] = environment.create_symintnode(symbol, hint=hint)
    with FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True):
        fakes = [torch.empty([theirs.get(s, s) for s in t.shape], dtype=t.dtype) for t in tensors]

    def decomposed(*given: Any) -> Any:
        waiting, numbers = iter(given), dict(zip(sizes, given[len(fakes) :], strict=True))

        def swap(x: Any) -> Any:
            return (
                next(waiting)
                if isinstance(x, Tensor | Complex)
                else numbers[x]
                if isinstance(x, Sym)
                else x
            )

        positions, keywords = operator.split(mapped(list(values), swap))
        return operator.overload(*positions, **keywords)

    table = _decompositions() | {
        op: f for op in [operator.overload] if (f := torch._decomp.decomposition_table.get(op))
    }
    traced = make_fx(decomposed, table, "symbolic", _allow_non_fake_inputs=True)(
        *fakes, *theirs.values()
    )
    ours = {
        their.node._expr: size for size, their in theirs.items() if isinstance(their, torch.SymInt)
    }
    return traced, [
        _condition(guard.expr, ours)
        for guard in environment.guards
        if not _is_about_one(guard.expr)
    ]


def _is_about_one(guard: Any) -> bool:
    """torch rules out sizes of 1 only to settle strides, which have no meaning in ONNX."""
    return type(guard).__name__ == "Unequality" and guard.rhs in (0, 1)


def _condition(expression: Any, ours: dict[Any, Sym]) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return ours[expression]
    parts = [_condition(part, ours) for part in expression.args]
    return reduce(_IN_GUARDS[type(expression).__name__], parts)


def _replay(
    traced: Any,
    inputs: Sequence[Any],
    call: Callable[[Operator, Sequence[Any]], Any],
    held: Callable[[Any], Any],
) -> Any:
    results: dict[Any, Any] = {}
    waiting = iter(inputs)

    def value(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return List(tuple(map(value, argument)))
        return results[argument] if isinstance(argument, torch.fx.Node) else argument

    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        if node.op == "placeholder":
            results[node] = next(waiting)
        elif node.op == "get_attr":
            results[node] = held(from_torch(getattr(traced, node.target)))
        elif node.op == "output":
            result = node.args[0]
            return tuple(map(value, result)) if isinstance(result, tuple) else value(result)
        elif node.target is python.getitem:
            whole = results[node.args[0]]
            results[node] = (whole.read() if isinstance(whole, List) else whole)[node.args[1]]
        elif node.target in _ON_SIZES:
            results[node] = _ON_SIZES[node.target](
                *torch.fx.map_arg(node.args, results.__getitem__)
            )
        elif hasattr(node.target, "_schema"):
            later = node.target._schema.arguments[len(node.args) :]
            given = [*node.args, *(node.kwargs.get(a.name, a.default_value) for a in later)]
            results[node] = call(_operator(node.target), [*map(value, given)])
        else:
            break
    raise NoRule
