"""The types of values that cross the edge of an If or a Loop.

A value is first frozen: read through its cells, as it is at that moment. A Form then describes
several frozen values at once. It packs each into the same list of ONNX values, and unpacks such a
list into a value again.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch

from modelkiln.export.lifter.heap import (
    Cell,
    Dict,
    Frozen,
    List,
    Maybe,
    Object,
    Ref,
    Uninitialized,
    Unusable,
)
from modelkiln.export.lifter.records import UNLIKE_ITEMS, Layout, RecordList, dissect
from modelkiln.export.lifter.sequences import HeldList
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.builder import Value
from modelkiln.tensors.composites import Composite, DynamicList
from modelkiln.tensors.number_nodes import DTYPES
from modelkiln.tensors.symbols import Sym, is_number
from modelkiln.tensors.tensor import Size, Tensor, item, scalar, wrap

NewValue = Callable[[torch.dtype], Value]


def freeze(value: Any, since: int) -> Any:
    if isinstance(value, Ref):
        unusable = isinstance(value.memory.content, Unusable)
        return Frozen(value, value.memory.content if unusable else value.read())
    if isinstance(value, Cell):
        return Frozen(value, freeze(value.content, since))
    if isinstance(value, Object) and value.born > since and value.loaded is None:
        return Frozen(value, {k: freeze(c.content, since) for k, c in value.attributes.items()})
    if isinstance(value, tuple):
        return tuple(freeze(part, since) for part in value)
    if isinstance(value, dict):
        return {key: freeze(part, since) for key, part in value.items()}
    if isinstance(value, Maybe):
        return Maybe(value.present, freeze(value.value, since))
    if isinstance(value, HeldList) and isinstance(value.memory.content, Unusable):
        return value.memory.content
    return value


class Form(ABC):
    """Equality ignores the values that the form was made from."""

    def pack(self, frozen: Any) -> Iterator[Value]:
        """Uninitialized packs as a filler."""
        return iter(())

    def mismatches(self) -> Iterator[str]:
        """Why parts of it cannot be carried."""
        return iter(())

    @abstractmethod
    def unpack(self, new: NewValue) -> Any: ...


@dataclass(frozen=True)
class Same(Form):
    value: Any

    def unpack(self, new: NewValue) -> Any:
        return self.value


@dataclass(frozen=True)
class Lost(Form):
    value: Unusable = field(compare=False)
    is_new: bool = field(default=False, compare=False)

    def mismatches(self) -> Iterator[str]:
        return iter([self.value.why] * self.is_new)

    def unpack(self, new: NewValue) -> Any:
        return self.value


@dataclass(frozen=True)
class TensorForm(Form):
    dtype: torch.dtype
    shape: tuple[Size | None, ...]

    def pack(self, frozen: Any) -> Iterator[Value]:
        if frozen is Uninitialized:
            frozen = arrays.full(
                [s if isinstance(s, int) else 1 for s in self.shape], 0, self.dtype
            )
        yield frozen.value

    def unpack(self, new: NewValue) -> Any:
        return wrap(new(self.dtype), self.shape)


@dataclass(frozen=True)
class NumberForm(Form):
    kind: type

    def pack(self, frozen: Any) -> Iterator[Value]:
        yield scalar(0 if frozen is Uninitialized else frozen, DTYPES[self.kind]).value

    def unpack(self, new: NewValue) -> Any:
        return item(wrap(new(DTYPES[self.kind]), []))


@dataclass(frozen=True)
class Group(Form):
    """Anything that is a fixed number of parts."""

    parts: tuple[Form, ...]
    take_apart: Callable[[Any], Sequence[Any]] = field(compare=False)
    put_together: Callable[[tuple[Any, ...]], Any] = field(compare=False)

    def pack(self, frozen: Any) -> Iterator[Value]:
        filler = [Uninitialized] * len(self.parts)
        values = filler if frozen is Uninitialized else self.take_apart(frozen)
        for form, value in zip(self.parts, values, strict=True):
            yield from form.pack(value)

    def mismatches(self) -> Iterator[str]:
        return (why for form in self.parts for why in form.mismatches())

    def unpack(self, new: NewValue) -> Any:
        return self.put_together(tuple(form.unpack(new) for form in self.parts))


@dataclass(frozen=True)
class DynamicListForm(Form):
    dtype: torch.dtype
    shape: tuple[Size | None, ...]
    of_numbers: bool
    shared: tuple[Cell, ...] = field(compare=False)

    def pack(self, frozen: Any) -> Iterator[Value]:
        if not isinstance(frozen, DynamicList):
            items, frozen = frozen, DynamicList.empty(self.dtype, self.shape, self.of_numbers)
            for part in () if items is Uninitialized else items:
                frozen = frozen.inserted(_content(part))
        yield frozen.value

    def unpack(self, new: NewValue) -> Any:
        items = DynamicList.wrap(new(self.dtype), self.shape, self.of_numbers)
        return HeldList.of(items, self.shared)


@dataclass(frozen=True)
class Joiner:
    """Finds the form of several frozen values, from outside the scopes that made them."""

    since: int
    condition: Sym | None = None
    """For the two sides of a branch: what chose between them."""

    def form(self, values: Sequence[Any], *, is_list: bool = False) -> Form:
        given = [value for value in values if value is not Uninitialized]
        if not given:
            return Same(Uninitialized)
        first = given[0]
        if unusable := [value for value in given if isinstance(value, Unusable)]:
            return Lost(unusable[0])
        if all(self._same(value, first) for value in given):
            return Same(first.original if isinstance(first, Frozen) else first)
        if any(value is None or isinstance(value, Maybe) for value in given):
            return self._optional(values)
        if all(map(is_number, given)):
            return self._number(values, given)
        if is_list and (len({_length(v) for v in given}) > 1 or _length(first) is None):
            return self._dynamic_list(given)
        if len({_layout(value) for value in given}) > 1:
            return self._lost(first, next(v for v in given if _layout(v) != _layout(first)))
        if isinstance(first, Tensor):
            columns = zip(*(tensor.shape for tensor in given), strict=True)
            return TensorForm(first.dtype, tuple(map(self._size, columns)))
        return self._group(values, given)

    def _same(self, a: Any, b: Any) -> bool:
        if isinstance(a, Frozen) and isinstance(b, Frozen):
            owner = a.original.memory if isinstance(a.original, Ref) else a.original
            return a.original is b.original and owner.born < self.since and _outlives(a.original)
        if isinstance(a, Tensor | Composite):
            return a is b and a.visible
        if isinstance(a, DynamicList):
            return a is b and a.value.scope.is_open
        if isinstance(a, Sym):
            return a is b and symbols.visible(a)
        if isinstance(a, bool | int | float | str | Enum | torch.device):
            return type(a) is type(b) and a == b
        return a is b and not isinstance(a, tuple | dict | Maybe)

    def _size(self, sizes: Sequence[Size | None]) -> Size | None:
        if any(size is None or not symbols.visible(size) for size in sizes):
            return None
        if all(size == sizes[0] for size in sizes):
            return sizes[0]
        return symbols.select(self.condition, *sizes) if self.condition is not None else None

    def _number(self, values: Sequence[Any], given: Sequence[Any]) -> Form:
        if self.condition is not None and all(map(symbols.visible, given)):
            return Same(symbols.select(self.condition, *values))
        kinds = {symbols.kind_of(number) for number in given}
        return NumberForm(next(kind for kind in (float, int, bool) if kind in kinds))

    def _optional(self, values: Sequence[Any]) -> Form:
        def take_apart(value: Any) -> tuple[Any, Any]:
            if isinstance(value, Maybe):
                return value.present, value.value
            return (False, Uninitialized) if value is None else (True, value)

        def put_together(parts: tuple[Any, ...]) -> Any:
            return Maybe(*parts) if isinstance(parts[0], Sym) else parts[1] if parts[0] else None

        return self._parts(values, take_apart, put_together)

    def _dynamic_list(self, lists: Sequence[Any]) -> Form:
        parts = [dissect(part) for found in lists if isinstance(found, tuple) for part in found]
        layouts = {layout for layout, _, _ in parts}
        layouts |= {found.layout for found in lists if isinstance(found, RecordList)}
        if len(layouts) > 1 or any(not leaves for _, leaves, _ in parts):
            return self._unusable(UNLIKE_ITEMS)
        if layouts - {Layout()}:
            return self._records(lists, layouts.pop(), [c for _, _, cells in parts for c in cells])
        return self._sequence(lists)

    def _records(self, lists: Sequence[Any], layout: Layout, containers: Sequence[Cell]) -> Form:
        def columns_of(found: Any) -> Sequence[Any]:
            if isinstance(found, RecordList):
                return found.columns
            return list(zip(*(dissect(part)[1] for part in found), strict=True))

        count = max(len(columns_of(found)) for found in lists)

        def take_apart(found: Any) -> Sequence[Any]:
            return columns_of(found) or [()] * count

        def put_together(columns: tuple[Any, ...]) -> RecordList:
            memory = Cell(None)
            for cell in (*containers, *(f.memory for f in lists if isinstance(f, RecordList))):
                memory.may_be(cell)
            return RecordList.of_columns(layout, columns, memory)

        forms = tuple(map(self._sequence, zip(*map(take_apart, lists), strict=True)))
        lost = next((form for form in forms if isinstance(form, Lost)), None)
        return lost or Group(forms, take_apart, put_together)

    def _sequence(self, lists: Sequence[Any]) -> Form:
        kinds: list[tuple[torch.dtype, tuple[Any, ...], bool]] = []
        for found in lists:
            if isinstance(found, DynamicList):
                kinds.append((found.value.dtype, found.item_shape, found.of_numbers))
                continue
            for part in map(_content, found):
                if is_number(part):
                    kinds.append((DTYPES[symbols.kind_of(part)], (), True))
                elif isinstance(part, Tensor):
                    kinds.append((part.dtype, part.shape, False))
                else:
                    return self._unusable(
                        "a list of varying length holds more than tensors and numbers"
                    )
        if len({(dtype, len(shape)) for dtype, shape, _ in kinds}) > 1:
            return self._unusable(
                "a list of varying length holds items of different ranks or types"
            )
        if kinds[0][2] and self.condition is not None and self.condition.dimensions:
            return self._unusable("the length of a list of sizes follows the input's shape")
        columns = zip(*(shape for _, shape, _ in kinds), strict=True)
        shape = tuple(map(replace(self, condition=None)._size, columns))
        shared = [found.memory for found in lists if isinstance(found, HeldList)]
        known = (part for found in lists if isinstance(found, tuple) for part in found)
        shared += [part.original.memory for part in known if isinstance(part, Frozen)]
        return DynamicListForm(kinds[0][0], shape, kinds[0][2], tuple(shared))

    def _group(self, values: Sequence[Any], given: Sequence[Any]) -> Form:
        first = given[0]
        if isinstance(first, tuple):
            return self._parts(values, tuple, tuple)
        if isinstance(first, dict):
            keys = list(first)
            return self._parts(
                values, lambda d: [*d.values()], lambda p: dict(zip(keys, p, strict=True))
            )
        if isinstance(first, Composite):
            return self._parts(values, lambda c: c.parts, lambda parts: replace(first, parts=parts))
        if not isinstance(first, Frozen):
            return self._lost(first, given[-1])
        contents = [v if v is Uninitialized else v.content for v in values]
        inner = self.form(contents, is_list=isinstance(first.original, List))
        return Group((inner,), lambda f: [f.content], lambda parts: self._holder(parts[0], given))

    def _parts(
        self,
        values: Sequence[Any],
        take_apart: Callable[[Any], Sequence[Any]],
        put_together: Callable[[tuple[Any, ...]], Any],
    ) -> Form:
        rows = [None if value is Uninitialized else take_apart(value) for value in values]
        count = len(next(row for row in rows if row is not None))
        columns = [[Uninitialized if r is None else r[i] for r in rows] for i in range(count)]
        return Group(tuple(map(self.form, columns)), take_apart, put_together)

    def _holder(self, content: Any, given: Sequence[Frozen]) -> Any:
        """A new tensor, list, dict or object, which may be any of the old ones."""
        originals = [frozen.original for frozen in given]
        if isinstance(originals[0], Object):
            return Object(originals[0].type_name, {k: Cell(v) for k, v in content.items()})
        is_tensor = isinstance(originals[0], Ref)
        cell = Cell(content) if is_tensor else type(originals[0])(content)
        cell.doubt = self.condition
        for original in originals:
            cell.may_be(original.memory if is_tensor else original)
        if not is_tensor:
            return cell
        layouts = {original.contiguous for original in originals}
        return Ref(cell, contiguous=layouts.pop() if len(layouts) == 1 else None)

    def _lost(self, a: Any, b: Any) -> Form:
        return self._unusable(f"a value is {_words(a)} on one path and {_words(b)} on another")

    def _unusable(self, why: str) -> Form:
        return Lost(Unusable(why, self.condition), is_new=True)


def _outlives(original: Any) -> bool:
    """A view that was made inside a branch may use numbers that ended with it."""
    return not isinstance(original, Ref) or original.view is None or original.made_in.is_open


def _content(value: Any) -> Any:
    return value.content if isinstance(value, Frozen) else value


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, tuple) else None


def _layout(value: Any) -> Any:
    """What must be equal for two values to share a form."""
    if isinstance(value, Frozen):
        return type(value.original), getattr(value.original, "type_name", None)
    if isinstance(value, Tensor):
        return value.dtype, value.rank
    if isinstance(value, Composite):
        return type(value), *(v for k, v in vars(value).items() if k != "parts")
    if isinstance(value, dict):
        return Dict, *value
    return type(value), _length(value)


def _words(value: Any) -> str:
    value = _content(value)
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor with {value.rank} axes"
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    return repr(value) if isinstance(value, str | Enum) else f"a {type(value).__name__.lower()}"
