"""A structure in a graph that TensorRT refuses. `conditions` finds them, and rules cure them.

Only TensorRT-RTX was asked. What classic TensorRT refuses is taken from its headers, its parser's
source and its users' reports.

A new kind needs its condition in `conditions`, its explanation in targets/tensorrt/limits.py, and a
place in the `cures` of a rule, unless a preemptive rule removes it.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir


class Kind(Enum):
    """No TensorRT is known to take those in `CERTAIN`. Some take each of the others."""

    LIST = auto()
    """An operator on a sequence."""
    TOO_MANY_AXES = auto()
    """A step whose operand or result has more than 8 axes."""
    DYNAMIC_FILTER = auto()
    """A convolution, or a transposed one, whose weights have a dynamic shape."""
    STRIDED_DILATED_DECONVOLUTION = auto()
    """A transposed convolution with both a stride and a dilation, which TensorRT-RTX refuses."""
    LONG_TOP_K = auto()
    """A top-k of more than 3,840 elements."""
    CROWDED_SCATTER = auto()
    """A scatter of more values than its target has places."""
    DYNAMIC_DEPTH = auto()
    """A OneHot whose number of classes is not fixed."""
    SQUEEZE_RANKS = auto()
    """A Squeeze that names no axes, of a tensor with a dynamic size that can be 1."""
    DYNAMIC_SQUEEZE = auto()
    """The same where no dynamic size can be 1, which the parser of classic TensorRT refuses."""

    BRANCH_RANKS = auto()
    """An If whose sides give different numbers of axes."""
    BRANCH_SHAPES = auto()
    """An If whose sides give different shapes, which NvInfer.h allows from TensorRT 10.11."""
    UNFIT_SIDE = auto()
    """An If with a side that does not fit the sizes at which the other is taken."""
    UNCHECKED_SIDE = auto()
    """The same at a Squeeze, a Concat or a MatMul, which TensorRT-RTX builds all the same."""
    LOOP_IN_BRANCH = auto()
    """An If whose while loop shares a constant with the graph outside. TensorRT-RTX refuses it."""
    EMPTY_GATHER = auto()
    """A gather from an axis that is empty where its loop or its branch is not entered."""
    CHANGING_CARRY = auto()
    """A Loop that carries a tensor whose shape changes."""
    UNLIMITED_COUNTER = auto()
    """A Loop that has no limit, and reads the number of its iteration."""
    UNFINISHED_STACK = auto()
    """A Loop that stacks a result of each iteration, and that its condition can end.

    TensorRT builds it, but makes the stack too long.
    """

    NONZERO = auto()
    """Classic TensorRT takes it from 8.5, with the sizes that follow from it. RTX refuses it."""
    SUPPRESSION = auto()
    """A NonMaxSuppression. The same holds for it."""
    UNIQUE = auto()
    """A Unique or a Compress."""
    SIZE_FROM_DATA = auto()
    """A size that a layer computes from the data, on the GPU. None before 8.5 takes it."""
    SIZE_FROM_LOOP = auto()
    """A size that is a loop's result. The same holds for it."""
    SIZE_FROM_FLOAT_INPUT = auto()
    """A size that plain arithmetic computes from an input that is neither int32 nor int64."""
    SIZE_FROM_BRANCH = auto()
    """A size that is the result of an If."""
    SIZE_PER_ITERATION = auto()
    """A size that follows from a loop's counter, or from what the loop carries."""
    NESTED_DATA_SIZE = auto()
    """A size that is known only as the engine runs, inside a branch or a loop. RTX refuses it."""


CERTAIN = frozenset(Kind) - {
    Kind.STRIDED_DILATED_DECONVOLUTION,
    Kind.DYNAMIC_SQUEEZE,
    Kind.BRANCH_SHAPES,
    Kind.UNCHECKED_SIDE,
    Kind.LOOP_IN_BRANCH,
    Kind.NONZERO,
    Kind.SUPPRESSION,
    Kind.SIZE_FROM_DATA,
    Kind.SIZE_FROM_LOOP,
}


@dataclass(frozen=True)
class Fault:
    node: ir.Node
    kind: Kind
