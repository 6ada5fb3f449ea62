"""Operators that keep the elements, and give them other axes."""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.counts import bounded, capacity, is_count
from modelkiln.repairs.padding.values import Padded, fit, padded, places, rows
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.symbols import known, product
from modelkiln.tensors.tensor import Size, Tensor, binary, ints, scalar


@handles("Shape Size")
def shape(call: Call) -> Padded:
    sizes = call[0].sizes[call.attribute("start") : call.attribute("end")]
    tensor = ints(sizes) if call.op == "Shape" else scalar(product(sizes))
    return padded(tensor, tensor.shape)


@handles("Transpose")
def transpose(call: Call) -> Sequence[Padded]:
    order = call.attribute("perm") or range(call[0].rank)[::-1]
    return call.again(call.tensors, [call[0].sizes[axis] for axis in order])


@handles("Unsqueeze")
def unsqueeze(call: Call) -> Sequence[Padded]:
    axes, sizes = call.ints(1), list(call[0].sizes)
    for axis in sorted(axis % (len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return call.again(call.tensors, sizes)


@handles("Squeeze")
def squeeze(call: Call) -> Padded:
    x, axes = call[0], call.ints(1)
    if not call.has(1):
        if not all(
            size == 1 or known(symbols.negation(symbols.equal(size, 1))) for size in x.sizes
        ):
            raise call.decline("it drops the axis when one row is kept, and not otherwise")
        axes = [axis for axis, size in enumerate(x.sizes) if size == 1]
    axes, tensor = [axis % x.rank for axis in axes], x.tensor
    for axis in set(axes) & set(x.padded_axes):
        tensor = fit(tensor, axis, 1)
    sizes = [size for axis, size in enumerate(x.sizes) if axis not in axes]
    return padded(arrays.squeeze(tensor, axes), sizes)


@handles("Flatten")
def flatten(call: Call) -> Padded:
    x, axis = call[0], call.attribute("axis")
    return reshaped(x, [product(x.sizes[:axis]), product(x.sizes[axis:])])


@handles("Reshape")
def reshape(call: Call) -> Padded:
    x, sizes = call[0], call.numbers(1)
    if not call.attribute("allowzero"):
        sizes = [x.sizes[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        others = product(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = product(x.sizes) // others
    if not x.padded_axes and not all(is_count(size) or known(size >= 0) for size in sizes):
        raise call.decline("one of its sizes may be -1")
    return reshaped(x, sizes)


def reshaped(x: Padded, sizes: Sequence[Size]) -> Padded:
    """Axes that stay at either end are left alone. Those between are merged, then split."""
    old, new = list(x.sizes), [*map(bounded, sizes)]
    first = _shared(old, new)
    last = _shared(old[first:][::-1], new[first:][::-1])
    merged, parts = old[first : len(old) - last], new[first : len(new) - last]
    shape, capacities = list(x.tensor.shape), [*map(capacity, new)]
    if _is_dense(merged) and _is_dense(parts) and _holds_as_much(x, new):
        return padded(arrays.reshape(x.tensor, capacities), new)
    middle = shape[first : len(old) - last]
    line = arrays.reshape(x.tensor, [*shape[:first], product(middle), *shape[len(old) - last :]])
    lengths = [*map(capacity, parts)]
    if _is_dense(merged) and _is_dense(parts):
        return padded(arrays.reshape(fit(line, first, product(lengths)), capacities), new)
    index = _stored_at(_counted_from(parts), merged, middle)
    return padded(rows(line, first, arrays.expand(index, lengths)), new)


def _holds_as_much(x: Padded, sizes: Sequence[Size]) -> bool:
    if not x.padded_axes and not any(map(is_count, sizes)):
        return True
    return bool(x.tensor.numel == product(map(capacity, sizes)))


def _shared(a: Sequence[Size], b: Sequence[Size]) -> int:
    pairs = list(zip(a, b, strict=False))
    return next((index for index, (x, y) in enumerate(pairs) if x != y), len(pairs))


def _is_dense(sizes: Sequence[Size]) -> bool:
    """Whether the valid elements come first in memory, with no padding among them."""
    return not any(map(is_count, [size for size in sizes if size != 1][1:]))


def _counted_from(sizes: Sequence[Size]) -> Tensor:
    """Each element's place in the order of the valid ones."""
    index = scalar(0)
    for size in sizes:
        index = arrays.unsqueeze(index * size, -1) + places(capacity(size))
    return index


def _stored_at(index: Tensor, sizes: Sequence[Size], lengths: Sequence[Size]) -> Tensor:
    stored, stride = scalar(0), 1
    for size, length in zip(sizes[:0:-1], lengths[:0:-1], strict=True):
        rest = binary("Div", index, divisor := symbols.maximum(size, 1))
        stored, index, stride = stored + (index - rest * divisor) * stride, rest, stride * length
    return stored + index * stride
