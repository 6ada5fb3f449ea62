"""TensorRT's known limits, in the user's terms. The first that fits a complaint explains it.

If none fits, the faults that `repairs.conditions` finds in the graph do, through `limit_of`.

Whether a limit is one of every TensorRT follows the operator table and the checks of the ONNX
parser of TensorRT 10.0, and what TensorRT-RTX was seen to refuse.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from modelkiln.contracts.codes import Code
from modelkiln.contracts.report import LimitOf
from modelkiln.repairs.fault import Kind

EVERY: LimitOf = "every-tensorrt"
INSTALLED: LimitOf = "installed-tensorrt"
NO_IMPORTER = r"^false$|Plugin not found|not found in the plugin registry|has no runners"


@dataclass(frozen=True)
class Limit:
    cause: str
    """May name the {tensorrt}, the ONNX {op}, the {reason} given, and the groups of `reason`."""
    hint: str
    of: LimitOf
    op: str = ".*"
    reason: str = ""
    code: Code | None = None
    by_operator: Mapping[str, str] = field(default_factory=dict)
    """Better hints, by the torch operator that the node came from."""
    blames: str | None = None
    """The If or the Loop around the node that TensorRT names."""
    follows_dynamic_axes: bool = False
    kind: Kind | None = None
    """The fault that shows it in a graph. Its cause then names only the {tensorrt} and the {op}."""

    def fits(self, op: str | None, reason: str) -> bool:
        return bool(re.fullmatch(self.op, op or "") and re.search(self.reason, reason))


_KEEP_ALL_ROWS = (
    "Keep every row, move the chosen ones to the front, and return how many there are:\n"
    "    order = torch.sort(keep.float(), descending=True, stable=True)[1]\n"
    "    return rows[order], keep.sum()\n"
    "If the selection is only summed or written back, torch.where(keep, x, other) is enough."
)
_SUM_BY_PRODUCT = (
    "Write the sum as a matrix product, for `n` targets:\n"
    "    hits = (index[None, :] == torch.arange(n)[:, None]).float()\n"
    "    total = hits @ rows"
)
_COMBINE_BY_MASK = (
    "Mask the rows for each of the `n` targets, and reduce. For a maximum:\n"
    "    hits = index[None] == torch.arange(n).view(-1, 1, 1)\n"
    "    most = torch.where(hits, rows, -1e30).amax(1)\n"
    "For a sum or a mean, fill with 0 and use sum(1); for a product, fill with 1 and use prod(1)."
)
_OVERLAP_ADD = (
    "Overlapping pieces can be added by a transposed convolution whose weight is an identity "
    "matrix, with the same stride: F.conv_transpose1d or F.conv_transpose2d."
)
SCATTER_HINTS = {
    **dict.fromkeys(("index_add", "index_put"), _SUM_BY_PRODUCT),
    "embedding_bag": "Pad the bags to one length, and sum a plain embedding under a mask:\n"
    "    total = (F.embedding(ids, weight) * real[..., None]).sum(1)\n"
    "For the mode `mean`, divide by real.sum(1, keepdim=True).",
    **dict.fromkeys(("col2im", "istft"), _OVERLAP_ADD),
    "bincount": "Count by comparing, for `n` classes:\n"
    "    counts = (labels[:, None] == torch.arange(n)).sum(0)",
    "repeat_interleave": "Make a fixed number `n` of rows, and return how many are valid:\n"
    "    ends = repeats.cumsum(0)\n"
    "    index = (torch.arange(n)[:, None] >= ends).sum(1).clamp(max=len(ends) - 1)\n"
    "    return rows[index], ends[-1]",
}
_LACKING_IN_ALL = (
    "AffineGrid|BitShift|BlackmanWindow|CenterCropPad|Col2Im|ConvInteger|DFT|Det|"
    "DynamicQuantizeLinear|HammingWindow|HannWindow|MatMulInteger|MaxRoiPool|MaxUnpool|"
    "MelWeightMatrix|NegativeLogLikelihoodLoss|Optional.*|QLinear.*|STFT|SoftmaxCrossEntropyLoss|"
    "String.*|TfIdfVectorizer"
)
_PASS_INTEGERS = (
    'Pass the sizes as an integer tensor: set "dtype": "int64", with `low` and `high`, on that '
    "input."
)
_MASK_INSTEAD = (
    "Keep the tensor at its largest size, and mask what lies past the size:\n"
    "    real = torch.arange(x.size(0)) < size\n"
    "    x = torch.where(real[:, None], x, 0.0)"
)
_MOVE_OUT = "Make the model return this step's inputs, and do the step in the calling program."

LIMITS = (
    Limit(
        "A list here has a length that is known only at run time, and TensorRT has no lists.",
        "Make the whole tensor first, and fill it:\n"
        "    out = torch.zeros(count, width)\n"
        "    for i in range(count):\n"
        "        out[i] = step(i)\n"
        "In place of split or chunk, pad to a multiple of the piece's size and reshape.",
        EVERY,
        op="Sequence.*|.*Sequence(?<!ReverseSequence)",
        kind=Kind.LIST,
        follows_dynamic_axes=True,
    ),
    Limit(
        "How many elements are selected here depends on the data ({op}), and {tensorrt} must know "
        "each size from the inputs' shapes.",
        _KEEP_ALL_ROWS,
        INSTALLED,
        op="NonZero",
        kind=Kind.NONZERO,
        code=Code.DATA_DEPENDENT_SHAPE,
        by_operator=dict.fromkeys(
            ("_pack_padded_sequence", "_pad_packed_sequence"),
            "Leave the batch padded, and mask it by the lengths:\n"
            "    real = torch.arange(x.size(1)) < lengths[:, None]\n"
            "    x = torch.where(real[..., None], x, 0.0)\n"
            "That is exact around a forward RNN, whose last state is its output at lengths - 1. "
            "For the backward direction, reverse each row within its length first.",
        ),
    ),
    Limit(
        "How many boxes non-maximum suppression keeps depends on the data, and {tensorrt} cannot "
        "run it.",
        "Return the boxes and their scores, and call torchvision.ops.nms in the calling program.",
        INSTALLED,
        op="NonMaxSuppression",
        kind=Kind.SUPPRESSION,
        code=Code.DATA_DEPENDENT_SHAPE,
    ),
    Limit(
        "How many values are left here depends on the data, and TensorRT has no {op}.",
        "If the values are integers below `n`, count each of them instead:\n"
        "    counts = (values.flatten()[:, None] == torch.arange(n)).sum(0)",
        EVERY,
        op="Unique|Compress",
        kind=Kind.UNIQUE,
        code=Code.DATA_DEPENDENT_SHAPE,
    ),
    Limit(
        "This step combines values that land on the same place (a scatter with a reduction), and "
        "{tensorrt} can only overwrite.",
        _COMBINE_BY_MASK,
        INSTALLED,
        op="ScatterElements|",
        reason="Unsupported reduction type",
        by_operator=SCATTER_HINTS,
    ),
    Limit(
        "This step scatters more rows than its target has, which TensorRT does not take.",
        _COMBINE_BY_MASK,
        EVERY,
        reason="Indices dimensions must be less",
        kind=Kind.CROWDED_SCATTER,
        by_operator=SCATTER_HINTS,
    ),
    Limit(
        "This step sorts or selects more than 3840 elements along an axis, TensorRT's limit.",
        "If the first ones are enough, take those: x.topk(3840, dim). Else sort in the calling "
        "program.",
        EVERY,
        reason="K exceeds the maximum",
        kind=Kind.LONG_TOP_K,
    ),
    Limit(
        "The `k` of this topk is computed from the data, and {tensorrt} fails on that.",
        "Take the most that `k` can be, and return the count too:\n"
        "    return scores.topk(most)[0], count",
        "unknown",
        op="TopK",
        reason="isInFlight",
    ),
    Limit(
        "This pooling has a dilation, and TensorRT pools only neighbouring elements.",
        "Take the maximum over shifted slices instead. For a kernel of 3 and a dilation of 2:\n"
        "    x = torch.stack([x[..., :-4], x[..., 2:-2], x[..., 4:]]).amax(0)\n"
        "Then do the same along the other axis.",
        EVERY,
        reason="dilations other than 1",
    ),
    Limit(
        "This step makes a tensor of more than 8 axes, TensorRT's limit.",
        "Leave out the axes of size 1, merge axes that stay neighbours, or permute in two steps.",
        EVERY,
        reason="MAX_DIMS",
        kind=Kind.TOO_MANY_AXES,
    ),
    Limit(
        "This step ({op}) works on uint8, which TensorRT can only convert to another type.",
        "Make the conversion the model's first step: x = x.float(), or x.int().",
        EVERY,
        reason="type UInt8",
    ),
    Limit(
        "A size here is computed from the values of the float input '{input}', and TensorRT takes "
        "sizes only from integer inputs.",
        _PASS_INTEGERS,
        EVERY,
        reason=r"input (?P<input>.+) is a shape tensor and must have type",
    ),
    Limit(
        "A tensor changes its shape from one iteration of this loop to the next, and TensorRT's "
        "loops must keep each shape.",
        "Make the tensor at its largest size before the loop and write into it, or give the loop a "
        "fixed number of iterations, so that it is unrolled.",
        EVERY,
        reason="IRecurrenceLayer",
        kind=Kind.CHANGING_CARRY,
        blames="Loop",
        follows_dynamic_axes=True,
    ),
    Limit(
        "The result of this step has one number of axes for some inputs and another for others, "
        "and an engine's tensors each have a fixed number.",
        "Give both sides of the branch the same number of axes.",
        EVERY,
        reason="IConditionalOutputLayer.*equal ranks",
        kind=Kind.BRANCH_RANKS,
        by_operator={"squeeze": "squeeze drops the axis only when its size is 1. Leave it in."},
        blames="If",
        follows_dynamic_axes=True,
    ),
    Limit(
        "squeeze() drops every axis of size 1, so its result's number of axes depends on a dynamic "
        "size.",
        "Name the axes to drop, or use flatten(1).",
        EVERY,
        reason="ISqueezeLayer",
        kind=Kind.SQUEEZE_RANKS,
        follows_dynamic_axes=True,
    ),
    Limit(
        "This step takes one path for some sizes and another for the rest. {tensorrt} checks both "
        "paths at every size, and one of them does not fit.",
        "Write it so that one path serves every size in the range.",
        "unknown",
        op="If",
        reason="violate shape constraints",
        kind=Kind.UNFIT_SIDE,
        by_operator={
            "squeeze": "squeeze() also drops a dynamic axis when its size is 1. Name the axes to "
            "drop, or use flatten(1)."
        },
        follows_dynamic_axes=True,
    ),
    Limit(
        "The number of channels or groups of this convolution depends on a dynamic size, and "
        "TensorRT needs it fixed.",
        "Write it as F.unfold and a batched matmul, or move the dynamic size into the batch axis.",
        EVERY,
        op="Conv.*",
        reason="channel dimension|nbOutputChannels",
        kind=Kind.DYNAMIC_FILTER,
        follows_dynamic_axes=True,
    ),
    Limit(
        "This transposed convolution has both a stride and a dilation, which {tensorrt} lacks.",
        "Spread the weight over a larger kernel with zeros between, and use a dilation of 1.",
        "unknown",
        reason="Strided & Dilated Deconv",
        kind=Kind.STRIDED_DILATED_DECONVOLUTION,
    ),
    Limit(
        "TensorRT has no bitwise operators on integers ({op}).",
        "Use arithmetic: `x & 15` is `x % 16`, and `x >> 4` is `x // 16`. "
        "On single bits, & is a product and ^ is a sum % 2. Convert uint8 first.",
        EVERY,
        op="Bitwise.*",
    ),
    Limit(
        "{tensorrt} has no layer or plugin for {op}.",
        "F.grid_sample can do the same sampling. Or return the feature map, and do this step in "
        "the calling program.",
        INSTALLED,
        op="RoiAlign|DeformConv",
        reason=NO_IMPORTER,
    ),
    Limit("TensorRT has no layer for {op}.", _MOVE_OUT, EVERY, _LACKING_IN_ALL, NO_IMPORTER),
    Limit("{tensorrt} has no layer or plugin for {op}.", _MOVE_OUT, "unknown", ".+", NO_IMPORTER),
)
_OF_FAULTS_ONLY = (
    Limit(
        "The number of classes of this one-hot is not fixed, and TensorRT needs it fixed.",
        "Compare with the classes instead:\n    hot = labels[..., None] == torch.arange(n)",
        EVERY,
        kind=Kind.DYNAMIC_DEPTH,
    ),
    Limit(
        "squeeze() names no axes here, and {tensorrt} takes that only for a fixed shape.",
        "Name the axes to drop, or use flatten(1).",
        "unknown",
        follows_dynamic_axes=True,
        kind=Kind.DYNAMIC_SQUEEZE,
    ),
    Limit(
        "The two sides of this branch give different shapes, which {tensorrt} does not take.",
        "Give both sides the same shape, or do without the branch.",
        "unknown",
        blames="If",
        follows_dynamic_axes=True,
        kind=Kind.BRANCH_SHAPES,
    ),
    Limit(
        "This branch holds a while loop, and {tensorrt} fails on that.",
        "Run the loop before the branch, and choose its result with torch.where.",
        "unknown",
        blames="If",
        kind=Kind.LOOP_IN_BRANCH,
    ),
    Limit(
        "This step reads from an axis that can be empty. TensorRT checks it even where its loop "
        "or its branch is not entered.",
        "Raise that axis's minimum size to 1 in `min_shape`.",
        EVERY,
        kind=Kind.EMPTY_GATHER,
    ),
    Limit(
        "This loop reads the number of its iteration and has no limit, and {tensorrt} counts "
        "iterations only in a loop that has one.",
        "Give the loop a limit, or count in a variable that it carries.",
        "unknown",
        blames="Loop",
        kind=Kind.UNLIMITED_COUNTER,
    ),
    Limit(
        "This loop stacks a result of each iteration, and the data decides when it ends. TensorRT "
        "makes the stack as long as the loop's limit, and does not tell how much of it is valid.",
        "Make the whole tensor first, write a row in each iteration, and return the number of "
        "iterations.",
        EVERY,
        code=Code.DATA_DEPENDENT_SHAPE,
        blames="Loop",
        kind=Kind.UNFINISHED_STACK,
    ),
    Limit(
        "A size of this step ({op}) is computed from the data, which {tensorrt} does not take.",
        _MASK_INSTEAD,
        "unknown",
        code=Code.DATA_DEPENDENT_SHAPE,
        kind=Kind.SIZE_FROM_DATA,
    ),
    Limit(
        "A size of this step ({op}) is the result of a loop, which {tensorrt} does not take.",
        _MASK_INSTEAD,
        "unknown",
        code=Code.DATA_DEPENDENT_SHAPE,
        kind=Kind.SIZE_FROM_LOOP,
    ),
    Limit(
        "A size of this step ({op}) is computed from the values of an input that is neither int32 "
        "nor int64, and TensorRT takes sizes only from such inputs.",
        _PASS_INTEGERS,
        EVERY,
        kind=Kind.SIZE_FROM_FLOAT_INPUT,
    ),
    Limit(
        "A size of this step ({op}) is the result of a branch, and TensorRT takes none from there.",
        "Compute the size without a branch, as with min() or max().",
        EVERY,
        follows_dynamic_axes=True,
        kind=Kind.SIZE_FROM_BRANCH,
    ),
    Limit(
        "A size or a bound of this step ({op}) changes from one iteration of its loop to the next, "
        "and {tensorrt} works out a loop's shapes only once.",
        "Read with an index in place of a slice, as in x[start + torch.arange(width)], or give the "
        "loop a fixed number of iterations, so that it is unrolled.",
        "unknown",
        follows_dynamic_axes=True,
        kind=Kind.SIZE_PER_ITERATION,
    ),
    Limit(
        "A size of this step ({op}) is known only as the engine runs, and {tensorrt} takes no "
        "such size inside a branch or a loop.",
        _MASK_INSTEAD,
        "unknown",
        code=Code.DATA_DEPENDENT_SHAPE,
        kind=Kind.NESTED_DATA_SIZE,
    ),
)
_BY_KIND = {limit.kind: limit for limit in (*LIMITS, *_OF_FAULTS_ONLY)}
_BY_KIND[Kind.UNCHECKED_SIDE] = _BY_KIND[Kind.UNFIT_SIDE]


def limit_of(kind: Kind) -> Limit:
    """The limit that explains a kind of fault."""
    return _BY_KIND[kind]
