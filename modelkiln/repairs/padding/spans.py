"""Bounds on the elements of a tensor, since a size may be computed from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from modelkiln.repairs.padding.call import Call
from modelkiln.repairs.padding.values import Padded
from modelkiln.tensors import ranges, symbols
from modelkiln.tensors.ranges import UNBOUNDED, Bounds

_ROUNDING = 1e-5
_WIDEST_TRUSTED = 2**31 - 1
_REARRANGING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice"}
_REARRANGING |= {"Gather", "GatherElements", "GatherND", "Expand", "Tile", "Split", "Compress"}
_REARRANGING |= {"TopK", "Unique"}
_RISING: dict[str, Callable[[float], float]] = {
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Round": round,
    "Sqrt": lambda x: math.sqrt(max(x, 0)),
    "Exp": lambda x: math.exp(x) if x < 80 else math.inf,
}
_FIXED = {"Sigmoid": (0, 1), "Softmax": (0, 1), "HardSigmoid": (0, 1), "Tanh": (-1, 1)}


def spans_of(call: Call, index: int, result: Padded) -> tuple[Bounds, Bounds]:
    always, assumed = (
        _as_stored(_span(call, index, [x.spans[k] if x else None for x in call.operands]), result)
        for k in (0, 1)
    )
    return always, assumed


def hull(spans: Sequence[Bounds]) -> Bounds:
    return min(low for low, _ in spans), max(high for _, high in spans)


def of_type(dtype: torch.dtype) -> Bounds:
    """The wide integers count as unbounded: nobody wants that much padding."""
    if dtype == torch.bool:
        return 0, 1
    if dtype in (torch.uint8, torch.int8, torch.int16, torch.uint16):
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return UNBOUNDED


def _as_stored(span: Bounds, result: Padded) -> Bounds:
    (low, high), (least, most) = span, of_type(result.dtype)
    if math.isnan(low) or math.isnan(high):
        return least, most
    if result.dtype.is_floating_point:
        slack = max(_ROUNDING, 8 * torch.finfo(result.dtype).eps)
        return low - abs(low) * slack if low > -math.inf else low, high + abs(high) * slack
    if result.dtype == torch.bool or low < least or high > most:
        return least, most  # it may wrap around
    return (
        math.trunc(low) if abs(low) < _WIDEST_TRUSTED else -math.inf,
        math.trunc(high) if abs(high) < _WIDEST_TRUSTED else math.inf,
    )


def _span(call: Call, index: int, operands: Sequence[Bounds | None]) -> Bounds:
    op, given = call.op, [span for span in operands if span is not None]
    if op == "ConstantOfShape":
        value = call.attribute("value")
        return (0, 0) if value is None else (float(value.numpy().item()),) * 2
    if not given:
        return UNBOUNDED
    (low, high), elements = given[0], symbols.extremes(symbols.product(call[0].sizes))
    if op in ("ArgMax", "ArgMin") or (op, index) == ("TopK", 1):
        size = call[0].sizes[call.axis()]
        return 0, max(symbols.extremes(size)[1] - 1, 0)
    if op == "NonZero" or (op == "Unique" and index):
        return 0, elements[1]
    if op == "NonMaxSuppression":
        return 0, math.inf
    if op in _REARRANGING or op == "Cast":
        return low, high
    if op in ("ReduceMax", "ReduceMin", "ReduceMean"):
        if elements[0] > 0:
            return low, high
        return (-math.inf, high) if op == "ReduceMax" else UNBOUNDED
    if op in ("ReduceSum", "CumSum"):
        return ranges.bounds_of("mul", (_Known(given[0]), _Known((0, _summed(call)))))
    if op in ("Concat", "Range"):
        return hull(given if op == "Concat" else given[:2])
    if op == "Where":
        return hull(given[1:])
    if op == "Pad":
        return hull([given[0], (operands[2] if len(operands) > 2 else None) or (0, 0)])
    if op in ("ScatterElements", "ScatterND") and call.attribute("reduction") not in ("add", "mul"):
        return hull([given[0], given[2]])
    return _arithmetic(op, [*operands, None, None])


def _summed(call: Call) -> float:
    """The most elements that go into one sum."""
    x, axes = call[0], call.optional(1)
    chosen = [] if axes is None or axes.numbers is None else list(axes.numbers.flat)
    if not chosen or not all(isinstance(axis, int) for axis in chosen):
        chosen = list(range(x.rank))
    return symbols.extremes(symbols.product(x.sizes[axis] for axis in chosen))[1]


class _Known:
    """What `ranges` takes in place of a symbol."""

    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds


def _arithmetic(op: str, operands: Sequence[Bounds | None]) -> Bounds:
    given = [span for span in operands if span is not None]
    (low, high), (other_low, other_high) = given[0], given[-1]
    if op in _RISING:
        low, high = (end if math.isinf(end) else _RISING[op](end) for end in (low, high))
        return (max(low, 0) if op in ("Sqrt", "Exp") else low), high
    if op in ("Min", "Max"):
        pick = min if op == "Min" else max
        return pick(span[0] for span in given), pick(span[1] for span in given)
    if op in ("Clip", "Relu"):
        floor = operands[1] or (0 if op == "Relu" else -math.inf,) * 2
        ceiling = operands[2] or (math.inf, math.inf)
        return min(max(low, floor[0]), ceiling[0]), min(max(high, floor[1]), ceiling[1])
    if op == "Mul":
        return ranges.bounds_of("mul", (_Known(given[0]), _Known(given[1])))
    if op == "Div" and other_low > 0:
        return ranges.bounds_of("div", (_Known(given[0]), _Known(given[1])))
    if op == "Mod" and other_low > 0:
        return (0 if low >= 0 else -other_high), other_high
    return {
        "Add": (low + other_low, high + other_high),
        "Sub": (low - other_high, high - other_low),
        "Neg": (-high, -low),
        "Abs": (max(low, -high, 0), max(high, -low)),
        **_FIXED,
    }.get(op, UNBOUNDED)
