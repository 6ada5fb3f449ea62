"""Lists. One of known length is a tuple of values in a cell; any other is a HeldList."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from modelkiln.export.lifter import branches, loops
from modelkiln.export.lifter.heap import List, Ref
from modelkiln.export.lifter.python.numbers import NUMBERS
from modelkiln.export.lifter.sequences import HeldList
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import NeedsCase, Raised
from modelkiln.tensors.symbols import Number, Sym, equal, static
from modelkiln.tensors.tensor import item, scalar


def length(target: List) -> Number:
    content = target.read()
    return content.length if isinstance(content, HeldList) else len(content)


def items(target: List, count: int | None = None) -> tuple[Any, ...]:
    """If the length varies, the graph is made once for each."""
    content = target.read()
    if not isinstance(content, HeldList):
        return tuple(content)
    try:
        count = static(content.length) if count is None else count
    except NeedsCase as error:
        raise NeedsCase(error.condition, "the length of a list must be known here") from None
    return tuple(get(target, index) for index in range(count))


def get(target: List, index: Number) -> Any:
    content = target.read()
    return content.item(index) if isinstance(content, HeldList) else pick(content, index)


def pick(options: tuple[Any, ...], index: Number) -> Any:
    if not isinstance(index := symbols.simplest(index), Sym):
        if not -len(options) <= index < len(options):
            raise Raised("index out of range")
        return options[index]
    if not options:
        raise Raised("index out of range")
    if all(map(symbols.is_number, options)):
        return item(arrays.take(arrays.stack([scalar(option) for option in options]), 0, index))
    return _search(options, index % len(options), 0, len(options))


def _search(options: tuple[Any, ...], index: Sym, start: int, end: int) -> Any:
    if end - start == 1:
        return options[start]
    middle = (start + end) // 2
    halves = [partial(_search, options, index, *half) for half in ((start, middle), (middle, end))]
    return branches.branch(index < middle, lambda: [halves[0]()], lambda: [halves[1]()])[0]


def _set(target: List, index: Number, value: Any) -> List:
    content = target.read()
    if isinstance(content, HeldList):
        index = index % content.length
        target.write(content.removing(index).adding(value, index))
    elif isinstance(index := symbols.simplest(index), Sym):
        chosen = [equal(index % len(content), place) for place in range(len(content))]
        pairs = zip(chosen, content, strict=True)
        target.write(tuple(_either(is_it, value, old) for is_it, old in pairs))
    else:
        pick(content, index)
        target.write((*content[:index], value, *content[index:][1:]))
    return target


def _either(condition: Number, a: Any, b: Any) -> Any:
    return branches.branch(condition, lambda: [a], lambda: [b])[0]


def _append(target: List, value: Any) -> List:
    content = target.read()
    target.write(content.adding(value) if isinstance(content, HeldList) else (*content, value))
    return target


def _extend(target: List, other: List) -> List:
    if _varies(other):
        return _append_each(target, _copy(other), 0, length(other), 1)
    if isinstance(target.read(), HeldList):
        return reduce(_append, items(other), target)
    target.write(items(target) + items(other))
    return target


def _varies(target: List) -> bool:
    return isinstance(symbols.simplest(length(target)), Sym)


def _append_each(target: List, source: List, start: Number, count: Number, step: int) -> List:
    def iteration(number: Number, _: Any) -> list[Any]:
        _append(target, get(source, start + number * step))
        return [True]

    total = length(target) + count
    loops.loop(count, True, [], iteration)
    if isinstance(content := target.read(), HeldList):
        target.set(content.known_to_have(total))
    return target


def _pop(target: List, index: Number = -1) -> Any:
    found, content = get(target, index), target.read()
    if isinstance(content, HeldList):
        target.write(content.removing(index))
    else:
        target.write((*content[: static(index)], *content[static(index) :][1:]))
    return found


def _insert(target: List, index: Number, value: Any) -> None:
    if isinstance(content := target.read(), HeldList):
        target.write(content.adding(value, _bound(index, content.length, 0)))
    else:
        target.write((*content[: static(index)], value, *content[static(index) :]))


def _bound(index: Number, count: Number, least: int) -> Number:
    """Where a slice's end falls. `least` is -1 for one that runs backwards."""
    place = symbols.select(index < 0, index + count, index)
    return symbols.minimum(symbols.maximum(place, least), count + least)


def _sort(target: List, reverse: bool = False) -> None:
    target.write(tuple(sorted(items(target), reverse=reverse)))


def same(a: Any, b: Any) -> Number:
    """Python's ==."""
    if isinstance(a, List) and isinstance(b, List):
        a, b = items(a), items(b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and reduce(symbols.both, map(same, a, b), True)
    if isinstance(a, Ref) or isinstance(b, Ref):
        raise NeedsCase(None, "containers of tensors are compared")
    return equal(a, b) if symbols.is_number(a) and symbols.is_number(b) else a == b


def _index(target: List, value: Any) -> int:
    for place, candidate in enumerate(items(target)):
        if same(candidate, value):
            return place
    raise Raised("not in the list")


def _slice(target: List, start: Number, end: Number, step: Number = 1) -> List:
    if not _varies(target):
        return List(items(target)[start:end:step])
    size, step = length(target), static(step)
    least = -(step < 0)
    first, last = (0, size) if step > 0 else (size - 1, -1)
    first = first if start is None else _bound(start, size, least)
    last = last if end is None else _bound(end, size, least)
    span = last - first if step > 0 else first - last
    count = symbols.maximum(symbols.ceil_divide(span, abs(step)), 0)
    return _append_each(List(()), target, first, count, step)


def _repeat(a: Any, b: Any) -> List:
    target, times = (a, b) if isinstance(a, List) else (b, a)
    return List(items(target) * static(times))


def _sum(target: List) -> Number:
    if isinstance(content := target.read(), HeldList):
        return item(arrays.total(content.vector(), None))
    return sum(content)


def _contains(target: List, wanted: Any) -> Number:
    if isinstance(content := target.read(), HeldList) and content.of_numbers:
        return item(arrays.total(content.vector().equals(wanted), None)) > 0
    return reduce(symbols.either, (same(found, wanted) for found in items(target)), False)


def _extreme(name: str, target: List) -> Number:
    if isinstance(content := target.read(), HeldList):
        return item(arrays.reduce(f"Reduce{name.title()}", content.vector(), None))
    return NUMBERS[name](*content)


def _copy(target: List) -> List:
    return List(target.read())


LISTS: dict[str, Callable[..., Any]] = {
    "len": length,
    "__getitem__": get,
    "select": get,
    "_set_item": _set,
    "append": _append,
    "extend": _extend,
    "add_": _extend,
    "add": lambda a, b: _extend(_copy(a), b),
    "mul": _repeat,
    "pop": _pop,
    "Delete": _pop,
    "remove": lambda target, value: _pop(target, _index(target, value)),
    "insert": _insert,
    "reverse": lambda target: target.write(_slice(target, None, None, -1).read()),
    "clear": lambda target: target.write(()),
    "sort": _sort,
    "sorted": lambda target: List(tuple(sorted(items(target)))),
    "slice": _slice,
    "list": _copy,
    "copy": _copy,
    "index": _index,
    "count": lambda target, value: sum(symbols.to_int(same(x, value)) for x in items(target)),
    "__contains__": _contains,
    "eq": same,
    "ne": lambda a, b: symbols.negation(same(a, b)),
    "sum": _sum,
    "any": lambda target: reduce(symbols.either, map(symbols.to_bool, items(target)), False),
    "all": lambda target: reduce(symbols.both, map(symbols.to_bool, items(target)), True),
    **{name: partial(_extreme, name) for name in ("min", "max")},
}
