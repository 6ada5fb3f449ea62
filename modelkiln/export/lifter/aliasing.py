"""Calls an operator on the model's tensors, keeping track of views and of writes through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from modelkiln.export.lifter import custom, decompositions, operators
from modelkiln.export.lifter.heap import Cell, List, Maybe, Ref, Unusable, View
from modelkiln.export.lifter.operators import Operator, operator_for
from modelkiln.export.lifter.sequences import HeldList
from modelkiln.extensions.operators import CustomOperator
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.builder import builder
from modelkiln.tensors.composites import Composite, DynamicList
from modelkiln.tensors.errors import CannotLift, NoRule
from modelkiln.tensors.tensor import Tensor, as_tensor

_SAME_ORDER = {"view", "view_as", "squeeze", "unsqueeze", "unflatten", "detach", "alias", "data"}
_VIEW_IF_CONTIGUOUS = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_SELF_IF_UNCHANGED = {"to", "type_as", "cpu", "resolve_conj", "resolve_neg", "positive"}
_SELF_IF_UNCHANGED |= {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_TRANSPOSES = {"t", "transpose", "permute", "movedim", "swapaxes", "numpy_T", "mT"}
_ALWAYS_CONTIGUOUS = {"linear", "matmul", "mm", "bmm", "addmm", "layer_norm", "softmax", "stack"}
_CHANGE_THEIR_SHAPE = {"squeeze", "unsqueeze", "t", "transpose"}
_SELECT, _SLICE = str(torch.ops.aten.select.int._schema), str(torch.ops.aten.slice.Tensor._schema)


def plain(value: Any) -> Any:
    """What a rule takes: tensors as they are now, and Python lists."""
    if isinstance(value, Ref):
        return value.read()
    if isinstance(value, List):
        items = value.read()
        return items.whole() if isinstance(items, HeldList) else [plain(item) for item in items]
    if isinstance(value, Maybe):
        return plain(value.value) if value.present else None
    if isinstance(value, Unusable):
        value.fail()
    return tuple(map(plain, value)) if isinstance(value, tuple) else value


def held(value: Any, contiguous: bool | None = True) -> Any:
    """The inverse of `plain`, for a result that has memory of its own."""
    if isinstance(value, Tensor | Composite):
        return Ref(Cell(value), contiguous=contiguous)
    if isinstance(value, DynamicList):
        return List(HeldList.of(value))
    if isinstance(value, list | tuple):
        parts = tuple(held(part, contiguous) for part in value)
        return List(parts) if isinstance(value, list) else parts
    return value


def call(operator: Operator, arguments: Sequence[Any]) -> Any:
    values = [plain(argument) for argument in arguments]
    try:
        result = operators.apply(operator, values)
    except NoRule as missing:
        try:
            return decompositions.run(operator, arguments, values, missing, call, held)
        except NoRule:
            if (installed := CustomOperator.named(operator.name)) is None:
                raise
        return held(custom.as_node(installed, operator, values), None)
    name, first = operator.plain_name, arguments[0] if arguments else None
    if operator.written:
        return _write(operator, arguments, result)
    if name in _SELF_IF_UNCHANGED:
        copies = any(
            p[0] == "copy" and v for p, v in zip(operator.parameters, values, strict=False)
        )
        if result.dtype == values[0].dtype and not copies:
            return first
    elif operator.is_view and isinstance(first, Ref):
        return _view(operator, first, values, result)
    refs = [a for a in arguments if isinstance(a, Ref)]
    dense = name in _ALWAYS_CONTIGUOUS or all(ref.contiguous for ref in refs)
    return held(result, dense or None)


def _write(operator: Operator, arguments: Sequence[Any], result: Any) -> Any:
    targets = [arguments[index] for index in operator.written]
    if not all(isinstance(target, Ref) for target in targets):
        raise NoRule("it writes to a list of tensors")
    for target, new in zip(targets, result if len(targets) > 1 else [result], strict=True):
        old = target.read()
        if operator.plain_name in _CHANGE_THEIR_SHAPE:
            _change_shape(operator, target, [plain(argument) for argument in arguments], new)
            continue
        if isinstance(new, Tensor) and isinstance(old, Tensor):
            new = as_tensor(new, old.dtype)
        if new.rank != old.rank and target.view is not None:
            raise CannotLift("it changes the rank of a view in place")
        target.write(new)
    return tuple(targets) if len(targets) > 1 else targets[0]


def _change_shape(operator: Operator, target: Ref, values: list[Any], new: Any) -> None:
    """The tensor becomes a view of what it was, and other views of its memory stay as they are."""
    if not all(scope.is_case for scope in builder().scopes[target.made_in.depth + 1 :]):
        raise CannotLift(
            "inside a branch or a loop, it changes the shape of a tensor that was made outside"
        )
    was = Ref(target.memory, target.parent, target.view, target.contiguous)
    vars(target).update(vars(_view(operator, was, values, new)))


def _view(operator: Operator, base: Ref, values: list[Any], result: Any) -> Any:
    name = operator.plain_name

    def of(tensor: Any) -> Any:
        return operators.apply(operator, [tensor, *values[1:]])

    if isinstance(result, DynamicList):
        return List(HeldList.of(result, [base.memory], partial(_piece, name, base, values)))
    if isinstance(result, list):
        parts = [lambda tensor, index=index: of(tensor)[index] for index in range(len(result))]
        views = zip(parts, result, strict=True)
        return List(tuple(_ref(base, View(part, _by_position(part)), r, None) for part, r in views))
    if name in _VIEW_IF_CONTIGUOUS and not base.contiguous:
        copy = Ref(Cell(result), contiguous=name == "contiguous" or None)
        if base.contiguous is None or name != "contiguous":
            copy.memory.may_be(base.memory)
        return copy
    if name in _SAME_ORDER or name in _VIEW_IF_CONTIGUOUS:
        return _ref(base, View(of, _by_reshaping), result, base.contiguous)
    if name in ("slice", "narrow") and result.shape == values[0].shape:
        return _ref(base, View(of, _by_reshaping), result, base.contiguous)
    if name in ("slice", "narrow", "select"):
        axis = symbols.static(values[1]) % values[0].rank
        outermost = all(size == 1 for size in values[0].shape[:axis]) and (
            name != "slice" or values[4] == 1
        )
        dense = True if base.contiguous and outermost else None
        return _ref(base, View(of, _along_axis(operator, values, axis)), result, dense)
    return _ref(base, View(of, _by_position(of)), result, _after_transpose(name, base, result))


def _piece(name: str, base: Ref, values: list[Any], index: symbols.Number) -> Any:
    """One of the views that unbind, split or chunk gives."""
    if name == "unbind":
        return call(operator_for(_SELECT), [base, values[1], index])
    whole, size, dim = values
    if name.endswith("chunk"):
        size = symbols.ceil_divide(whole.shape[whole.axis(dim)], size)
    return call(operator_for(_SLICE), [base, dim, index * size, (index + 1) * size, 1])


def _ref(base: Ref, view: View, result: Any, contiguous: bool | None) -> Ref:
    return Ref(base.memory, base, view, contiguous, (base.memory.content, result))


def _after_transpose(name: str, base: Ref, result: Any) -> bool | None:
    if name not in _TRANSPOSES or not base.contiguous:
        return None
    before, after = ([s for s in x.shape if symbols.known(s > 1)] for x in (base.read(), result))
    return (
        False
        if before != after or (name in ("t", "mT") and len(after) == result.rank > 1)
        else None
    )


def _each_part(write: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    def write_back(base: Any, new: Any) -> Any:
        if type(base) is not type(new):
            raise CannotLift("it writes through a view that has another type")
        if isinstance(base, Tensor):
            return write(base, new)
        parts = iter(new.parts)
        return base.map(lambda part: write(part, next(parts)))

    return write_back


_by_reshaping = _each_part(lambda base, new: arrays.reshape(new, base.shape))


def _along_axis(operator: Operator, values: list[Any], axis: int) -> Callable[[Any, Any], Any]:
    def write(base: Tensor, new: Tensor) -> Tensor:
        places = operators.apply(operator, [arrays.arange(base.shape[axis]), 0, *values[2:]])
        new = new if places.rank else arrays.unsqueeze(new, axis)
        return arrays.put(base, axis, arrays.flat(places), new)

    return _each_part(write)


def _by_position(of: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """Any view of the elements' own positions tells where each element of it lives."""

    def write(base: Tensor, new: Tensor) -> Tensor:
        places = of(arrays.reshape(arrays.arange(base.numel), base.shape))
        written = arrays.put(arrays.flat(base), 0, arrays.flat(places), arrays.flat(new))
        return arrays.reshape(written, base.shape)

    return _each_part(write)
