"""Weighted sums, normalisations and recurrent layers."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modelkiln.graph import inference
from modelkiln.graph.bounds import algebra, dtypes
from modelkiln.graph.bounds.interval import ANYTHING, EMPTY, FINITE, NAN, ZERO, Interval, hull
from modelkiln.graph.bounds.rules.call import Call, rule
from modelkiln.graph.bounds.weights import ChannelSums

_ONE = Interval(1, 1)


@rule("Conv", "ConvTranspose", is_loose=True)
def _convolution(call: Call) -> Interval:
    is_plain = call.op == "Conv"
    is_padded = any(call.attribute("pads", ())) or "SAME" in call.attribute("auto_pad")
    x = call[0] if is_plain and not is_padded else hull(call[0], ZERO)
    found = _weighted(call, x, 1, 0 if is_plain else 1)
    if found is None:
        found = _dot(call, x, call[1], call.count(1, slice(int(is_plain), None)))
    return _biased(call, found, call.optional(2, ZERO))


@rule("Gemm", is_loose=True)
def _gemm(call: Call) -> Interval:
    is_transposed = bool(call.attribute("transB"))
    found = _weighted(call, call[0], 1, int(not is_transposed))
    if found is None:
        found = _dot(call, call[0], call[1], call.count(1, [int(is_transposed)]))
    if call.is_whole:
        return ANYTHING
    alpha, beta = (Interval.point(call.attribute(name)) for name in ("alpha", "beta"))
    bias = algebra.multiply(call.optional(2, ZERO), beta)
    return _biased(call, algebra.multiply(found, alpha), bias)


@rule("MatMul", is_loose=True)
def _matmul(call: Call) -> Interval:
    for data, weight, axis in ((0, 1, 1), (1, 0, 0)):
        shape = call.input(weight).shape
        is_matrix = shape is not None and len(shape) == 2
        if is_matrix and (found := _weighted(call, call[data], weight, axis)):
            return found
    a, b = call.operands
    shares = call.maker(0, "Softmax")
    if shares and shares.attributes.get_int("axis") == -1:  # each row is a weighted mean
        share = 2 * algebra.rounding_of_a_sum(call.count(0, [-1]).high, _step(call)) + call.slack
        return _with_infinities(hull(b, ZERO).widened(share), a, b)
    return _dot(call, a, b, call.count(0, [-1]))


def _step(call: Call) -> float:
    return dtypes.float_format(call.dtype).eps


@rule("Einsum", is_loose=True)
def _einsum(call: Call) -> Interval:
    operands = call.operands
    left, arrow, right = call.attribute("equation").replace(" ", "").partition("->")
    product, most, seen = _ONE, 1.0, set(right)
    for position, term in enumerate(left.split(",")):
        head, dots, tail = term.partition("...")
        axes = {**dict(enumerate(head)), **dict(enumerate(tail, -len(tail)))}
        summed = [axis for axis, letter in axes.items() if letter not in seen]
        is_dropped = dots and arrow and "..." not in right
        size = call.count(position, slice(None) if is_dropped else summed)
        # An axis of size 1 is broadcast, so a later operand may give the letter its size.
        seen |= {axes[axis] for axis in summed if call.count(position, [axis]).low > 1}
        product = algebra.multiply(product, operands[position])
        most = max(size.high, 1) * (int(most) if call.is_whole else most)
    found = algebra.total(product.finite, Interval(0, most), len(operands) * call.eps)
    return _with_infinities(found, *operands)


def _weighted(call: Call, x: Interval, position: int, axis: int) -> Interval | None:
    """Bounds the sums of each output channel, if the operand at `position` is a weight."""
    weight = call.input(position)
    tensor = ir.convenience.get_const_tensor(weight)
    if tensor is None or not tensor.size or call.is_whole or not call.of(weight).is_finite:
        return None
    if not x.has_finite or x.magnitude == math.inf:
        return _dot(call, x, call.of(weight), Interval(1, tensor.size))
    if (weight, axis) not in call.analysis.sums:
        call.analysis.sums[weight, axis] = ChannelSums.of(tensor.numpy(), axis)
    sums = call.analysis.sums[weight, axis]
    share = algebra.rounding_of_a_sum(sums.terms, call.eps)

    def highest(low: float, high: float) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            parts = np.stack([sums.positive * high, sums.negative * low])
            return float(np.nan_to_num((parts + share * np.abs(parts)).sum(0).max(), nan=np.inf))

    found = Interval(-highest(-x.high, -x.low), highest(x.low, x.high))
    return _with_infinities(found, x)


def _dot(call: Call, a: Interval, b: Interval, count: Interval) -> Interval:
    products = algebra.multiply(a.finite, b.finite)
    return _with_infinities(algebra.total(products, hull(count, ZERO), call.eps), a, b)


def _biased(call: Call, sums: Interval, bias: Interval) -> Interval:
    """The bias may be the first term, and so be rounded again with each of the others."""
    return algebra.add(sums, bias.widened(algebra.rounding_of_a_sum(call.count(1).high, call.eps)))


def _with_infinities(found: Interval, *operands: Interval) -> Interval:
    """An infinity in a weighted sum may come out with either sign, or as NaN."""
    if any(operand.may_be_infinite for operand in operands):
        return replace(found, neg_inf=True, pos_inf=True, nan=True)
    return hull(found, NAN) if any(operand.nan for operand in operands) else found


@rule("BatchNormalization", is_loose=True)
def _batch_normalization(call: Call) -> Interval:
    x, parts = call[0], [inference.constant(value) for value in call.node.inputs[1:]]
    arrays = [part.astype(np.float64) for part in parts if part is not None]
    if call.index or call.attribute("training_mode"):
        return FINITE if all(operand.is_finite for operand in call.operands) else ANYTHING
    epsilon = call.attribute("epsilon")
    if len(arrays) < len(parts) or not (x.has_finite and math.isfinite(x.magnitude)):
        is_safe = call[4].low + epsilon > 0 and all(each.is_finite for each in call.operands[1:])
        return _with_infinities(FINITE, x) if is_safe else ANYTHING
    scale, bias, mean, variance = arrays
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + epsilon)
        ends = np.stack([(end - mean) * gain + bias for end in (x.low, x.high)])
        error = call.slack * ((x.magnitude + np.abs(mean)) * np.abs(gain) + np.abs(bias))
    if not np.isfinite(ends + error).all():
        return ANYTHING
    return _with_infinities(Interval(float((ends - error).min()), float((ends + error).max())), x)


@rule(
    *("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization"),
    is_loose=True,
)
def _normalization(call: Call) -> Interval:
    op, x = call.op, call[0]
    if call.index or not x.is_finite:
        return FINITE if x.is_finite and call.attribute("epsilon") > 0 else ANYTHING
    first = {"InstanceNormalization": 2, "GroupNormalization": 1}.get(op, call.attribute("axis"))
    # Of n numbers with a mean square of 1, none is past the root of n. The 2 is for rounding.
    most = 2 * math.sqrt(call.count(0, slice(first, None)).high)
    standard = Interval(-most, most, nan=call.attribute("epsilon") <= 0)
    return algebra.add(algebra.multiply(standard, call[1]), call.optional(2, ZERO))


@rule("LpNormalization")
def _unit_vectors(call: Call) -> Interval:
    x = call[0]
    found = Interval(-1 if x.least < 0 else 0, 1, nan=not x.is_finite or 0 in x)
    return found.widened(call.slack)


@rule("LRN", is_loose=True)
def _local_response(call: Call) -> Interval:
    alpha, beta, bias = map(call.attribute, ("alpha", "beta", "bias"))
    if alpha < 0 or beta < 0 or bias <= 0 or not call[0].is_finite:
        return ANYTHING
    return algebra.multiply(call[0], Interval(0, bias**-beta)).widened(64 * call.slack)


@rule("LSTM", "GRU", "RNN", is_loose=True)
def _recurrent(call: Call) -> Interval:
    if not all(operand.is_finite for operand in call.operands):
        return ANYTHING
    if call.index > 1 or not {*call.attribute("activations", ())} <= {"Sigmoid", "Tanh"}:
        return FINITE
    return hull(Interval(-1, 1), call.optional(5, EMPTY)).widened(64 * call.slack)


@rule("DeformConv", "DFT", "STFT", "Det", "AffineGrid", "RotaryEmbedding", is_loose=True)
def _products_and_sums(call: Call) -> Interval:
    return _with_infinities(FINITE, *call.operands)
