"""Sums of floats, where adding them one by one in float32 loses digits that torch keeps.

torch adds a plain sum pairwise, a running sum in float64, and a variance by Welford's method. On
noise the errors of a simple loop cancel, but on a constant region they all lean one way. All that
is emitted here stays in float32, since TensorRT has nothing wider.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import onnx_ir as ir

from modelkiln.numerics.registry import MOVES, Rewrite, Subject, again, corrects
from modelkiln.repairs.lifted import Call, Results
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import Tensor, binary, where

LONG_SUM = 16_384
"""Up to this many equal terms, a loop is within 2.5e-4 of the true sum."""
BLOCK = 1024
"""A longer sum is taken in blocks of this many terms."""
EXACT_IN_FLOATS = 2**24
"""A float32 holds every integer up to this one."""
_REFINED_PAST = (32, 4096, 2**19)
"""A running sum is refined once for each of these that its length passes."""
_MOST_FEATURES = 8192
_MEANS = ("ReduceMean", "GlobalAveragePool")
_TERMS: dict[str, Callable[[Tensor], Tensor]] = {"ReduceL1": abs}
_TERMS |= dict.fromkeys(("ReduceL2", "ReduceSumSquare"), lambda x: x * x)


def _total(x: Tensor, lengths: Mapping[int, int]) -> Tensor:
    """Keeps the axes. A long sum is taken one axis at a time, and a long axis in blocks."""
    if math.prod(lengths.values()) <= LONG_SUM:
        return arrays.total(x, list(lengths), True)
    for axis, length in sorted(lengths.items(), reverse=True):
        while length > LONG_SUM // 4:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            count = symbols.ceil_divide(size, BLOCK)
            x = arrays.pad(x, [(0, count * BLOCK - size), *[(0, 0)] * len(after)])
            x = arrays.total(arrays.reshape(x, [*before, count, BLOCK, *after]), axis + 1)
            length = -(-length // BLOCK)
        x = x if x.shape[axis] == 1 else arrays.total(x, axis, True)
    return x


def _mean(x: Tensor, lengths: Mapping[int, int]) -> Tensor:
    if math.prod(lengths.values()) <= LONG_SUM:
        return arrays.mean(x, list(lengths), True)
    return binary("Div", _total(x, lengths), symbols.product(x.shape[axis] for axis in lengths))


def _if_finite(rough: Tensor, refined: Tensor, is_finite: bool) -> Tensor:
    """What is left over from an infinite sum is NaN."""
    return refined if is_finite else where(abs(rough) < math.inf, refined, rough)


@corrects(*_MEANS)
def centre(subject: Subject) -> Rewrite | None:
    """A mean that is taken off its own terms gets the mean of what is then left added to it.

    The rounding error of the mean is otherwise all that is left of a constant region, and a
    normalisation scales it up to about 1. A mean over the features of a linear layer needs no
    correction.
    """
    x, mean = subject.input(0), subject.node.outputs[0]
    if subject.dtype() != ir.DataType.FLOAT or not _is_taken_off(mean, x):
        return None
    lengths = subject.lengths(axes := subject.axes())
    is_last = axes == [(subject.sizes.rank(x) or 0) - 1]
    if not axes or (is_last and lengths[axes[0]] <= _MOST_FEATURES and _holds_features(x)):
        return None
    is_finite = not subject.bounds().may_be_infinite

    def rewrite(call: Call) -> Tensor:
        rough = _mean(call[0], lengths)
        refined = _if_finite(rough, rough + _mean(call[0] - rough, lengths), is_finite)
        return refined if call.attribute("keepdims", 1) else arrays.squeeze(refined, axes)

    return rewrite


def _is_taken_off(mean: ir.Value, x: ir.Value) -> bool:
    return any(
        (user.op_type == "Sub" and x in user.inputs)
        or (user.op_type in MOVES and _is_taken_off(user.outputs[0], x))
        for user in mean.consumers()
    )


def _holds_features(x: ir.Value) -> bool:
    """Whether a linear layer or a table adds to its last axis, which is then never constant."""
    waiting = {x}
    while makers := {maker for value in waiting if (maker := value.producer())}:
        for maker in makers:
            if maker.op_type in ("MatMul", "Gemm", "Gather") and any(map(_is_weight, maker.inputs)):
                return True
        sums = [maker for maker in makers if maker.op_type == "Add"]
        waiting = {value for maker in sums for value in maker.inputs if value}
    return False


def _is_weight(value: ir.Value | None) -> bool:
    if value and (maker := value.producer()) and maker.op_type == "Transpose":
        value = maker.inputs[0]
    tensor = value.const_value if value else None
    return tensor is not None and tensor.dtype.is_floating_point()


@corrects("InstanceNormalization")
def instance_norm(subject: Subject) -> Rewrite | None:
    """Its input is centred first, so that the operator's own mean refines that one."""
    lengths = subject.lengths(list(range(2, subject.sizes.rank(subject.input(0)) or 0)))

    def rewrite(call: Call) -> Results:
        return again(call, call[0] - _mean(call[0], lengths))

    return rewrite if lengths and subject.dtype() == ir.DataType.FLOAT else None


@corrects("ReduceSum", *_MEANS, *_TERMS)
def long_sum(subject: Subject) -> Rewrite | None:
    if subject.dtype() != ir.DataType.FLOAT:
        return None
    lengths = subject.lengths(axes := subject.axes())

    def rewrite(call: Call) -> Tensor:
        terms = _TERMS[call.op](call[0]) if call.op in _TERMS else call[0]
        result = (_mean if call.op in _MEANS else _total)(terms, lengths)
        result = result.apply("Sqrt") if call.op == "ReduceL2" else result
        return result if call.attribute("keepdims", 1) else arrays.squeeze(result, axes)

    count = math.prod(lengths.values())
    return rewrite if count > LONG_SUM and not _is_exact(subject, count) else None


def _is_exact(subject: Subject, count: int) -> bool:
    """Whether it adds whole numbers, such as a mask's, to a sum that float32 holds."""
    maker = subject.input(0).producer()
    while maker and maker.op_type in MOVES:
        maker = maker.inputs[0].producer() if maker.inputs[0] else None
    if maker is None or maker.op_type != "Cast":
        return False
    is_whole = not Subject(maker, subject.context).dtype().is_floating_point()
    return is_whole and subject.bounds().magnitude * count <= EXACT_IN_FLOATS


@corrects("CumSum")
def running_sum(subject: Subject) -> Rewrite | None:
    """The steps of a rough running sum show what it lost of each term, and that is summed too."""
    axes = subject.numbers(1)
    if subject.dtype() != ir.DataType.FLOAT or not axes:
        return None
    length = subject.lengths(axes)[axes[0]]
    rounds = sum(length > limit for limit in _REFINED_PAST)
    is_plain = not (subject.attribute("exclusive") or subject.attribute("reverse"))
    if not rounds or not is_plain or _is_exact(subject, length):
        return None
    is_finite = not subject.bounds().may_be_infinite

    def rewrite(call: Call) -> Tensor:
        left, axis = call[0], call[0].axis(axes[0])
        sums = [arrays.running_sum(left, axis)]
        for _ in range(rounds):
            shifted = arrays.pad(sums[-1], [(1, 0), *[(0, 0)] * (left.rank - axis - 1)])
            left = left - (sums[-1] - arrays.narrow(shifted, axis, 0, left.shape[axis]))
            sums.append(arrays.running_sum(left, axis))
        return _if_finite(sums[0], sum(reversed(sums[:-1]), sums[-1]), is_finite)

    return rewrite
