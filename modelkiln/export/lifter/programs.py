"""The front end for torch.export's programs: their weights, control flow and autocast regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, getitem
from typing import Any

import torch

from modelkiln.export.lifter import aliasing, branches, loops
from modelkiln.export.lifter.fx import Replay, parts_of
from modelkiln.export.lifter.heap import List, Ref
from modelkiln.export.lifter.interpreter import Detour, attributed_to
from modelkiln.export.lifter.objects import Importer
from modelkiln.export.lifter.operators import Operator, operator_of
from modelkiln.export.lifter.python import lists
from modelkiln.sources.program_site import ProgramSite
from modelkiln.tensors import symbols
from modelkiln.tensors.builder import builder
from modelkiln.tensors.errors import CannotLift
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Tensor, item

_READ_A_NUMBER = ("aten::item", "aten::_local_scalar_dense")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")
_CAST_BY_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)
_ENDLESS = 2**63 - 1


class Program(Replay):
    def __init__(self, module: Any, importer: Importer, detour: Detour | None = None) -> None:
        super().__init__(self._operator, aliasing.held)
        self._root, self._importer, self._detour = module, importer, detour
        self._casts = False

    def attribute(self, module: Any, path: str) -> Any:
        value = attrgetter(path)(module)
        if isinstance(value, torch.fx.GraphModule):
            return value
        return self._importer.named(path, value) if module is self._root else self.held(value)

    def step(self, node: Any, value: Callable[[Any], Any]) -> Any:
        if _is_a_check(node):
            return None
        with attributed_to(ProgramSite(node)):
            if flow := _FLOWS.get(getattr(node.target, "__name__", "")):
                return tuple(flow(self, *map(value, node.args)))
            if node.target is getitem and isinstance(whole := value(node.args[0]), List):
                return lists.LISTS["__getitem__"](whole, node.args[1])
            return super().step(node, value)

    def _operator(self, operator: Operator, given: Sequence[Any]) -> Any:
        site = builder().site
        if operator.name in _READ_A_NUMBER:
            return item(given[0].read())
        if self._casts and _is_autocast(operator):
            given = [_in_type(argument, _result_type(site.node)) for argument in given]
        try:
            return aliasing.call(operator, given)
        except CannotLift as error:
            if self._detour is None or error.site is not None:
                raise
            error.site = site
            return self._detour(error, operator, given)

    def results(self, function: Any, *arguments: Any) -> Sequence[Any]:
        """Calls a subgraph, and gives its results as a sequence even if there is one."""
        result = self.run(function, arguments)
        return parts_of(result) if isinstance(result, List | tuple) else [result]

    def in_autocast(self, _device: str, _dtype: Any, enabled: bool, _cache: Any, *call: Any) -> Any:
        outer, self._casts = self._casts, enabled
        try:
            return self.results(*call)
        finally:
            self._casts = outer


def _is_a_check(node: Any) -> bool:
    """The converted model does not check the model's asserts, nor the sizes of its inputs."""
    schema = getattr(node.target, "_schema", None)
    return node.op == "call_module" or bool(schema and not (schema.returns or schema.is_mutable))


def _is_autocast(operator: Operator) -> bool:
    name = operator.overload.name()
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in _AUTOCAST_KEYS)


def _result_type(node: Any) -> torch.dtype:
    """Autocast gives an operator its floats in the type that its result then has."""
    result = node.meta["val"]
    dtype: torch.dtype = (result[0] if isinstance(result, list | tuple) else result).dtype
    return dtype


def _in_type(argument: Any, dtype: torch.dtype) -> Any:
    if isinstance(argument, List):
        return List(tuple(_in_type(part, dtype) for part in argument.read()))
    tensor = argument.read() if isinstance(argument, Ref) else None
    if isinstance(tensor, Tensor) and {tensor.dtype, dtype} <= {*_CAST_BY_AUTOCAST}:
        return aliasing.held(tensor.to(dtype))
    return argument


def _truth(condition: Any) -> Number:
    return symbols.to_bool(item(condition.read()) if isinstance(condition, Ref) else condition)


def _cond(program: Program, condition: Any, then: Any, otherwise: Any, operands: List) -> Any:
    sides = (partial(program.results, side, *operands.read()) for side in (then, otherwise))
    return branches.branch(_truth(condition), *sides)


def _while(program: Program, test: Any, body: Any, carried: List, others: List) -> Any:
    def goes_on(values: Sequence[Any]) -> Number:
        return _truth(*program.results(test, *values, *others.read()))

    def iteration(_: Number, values: Sequence[Any]) -> Sequence[Any]:
        new = program.results(body, *values, *others.read())
        return [goes_on(new), *new]

    return loops.loop(_ENDLESS, goes_on(carried.read()), carried.read(), iteration)


def _scan(program: Program, body: Any, first: List, rows: List, others: List, *_: Any) -> Any:
    """The body gives what it carries, and then what is stacked."""
    select, stack = map(operator_of, (torch.ops.aten.select.int, torch.ops.aten.stack.default))
    count = len(first.read())
    columns = [List(()) for _ in body.graph.output_node().args[0][count:]]

    def iteration(index: Number, values: Sequence[Any]) -> Sequence[Any]:
        own = [aliasing.call(select, [whole, 0, index]) for whole in rows.read()]
        results = program.results(body, *values, *own, *others.read())
        for column, result in zip(columns, results[count:], strict=True):
            lists.LISTS["append"](column, result)
        return [True, *results[:count]]

    last = loops.loop(rows.read()[0].read().shape[0], True, first.read(), iteration)
    return [*last, *(aliasing.call(stack, [column, 0]) for column in columns)]


_FLOWS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while,
    "scan": _scan,
    "map_impl": lambda program, body, rows, others: _scan(program, body, List(()), rows, others),
    "wrap_with_autocast": Program.in_autocast,
    "wrap_with_set_grad_enabled": lambda program, _, *call: program.results(*call),
}
