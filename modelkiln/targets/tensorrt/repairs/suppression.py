"""NonMaxSuppression = a loop that keeps the best box that is left, and a NonZero of its slots.

The result has the same rows in the same order, and its size still depends on the data, so the
interface stays. It declines only past the memory limit.
"""

from __future__ import annotations

import onnx_ir as ir
import torch

from modelkiln.graph import nesting
from modelkiln.graph.call import NodeCall
from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.padding.consumers.sorting import sort_key
from modelkiln.repairs.padding.sources.suppression import boxes_of, one_by_one
from modelkiln.repairs.rule import Context
from modelkiln.targets.tensorrt.repairs.miscomputed import Miscomputed
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import Tensor, emit

MOST_BOXES = 5000
"""It is 2,000 on SM 5.3 and 6.2, but those Jetsons stop at TensorRT 8.2, which has no INMSLayer."""


class ExactSuppression(Miscomputed, LiftedRule):
    """Known from the header.

    It also applies where no bound on the boxes is known, as inside a loop. It costs one iteration
    for each box that is kept. A model with one class keeps TensorRT's own layer if it first takes
    its best boxes with a `topk` of at most 3,840.
    """

    code = "exact-nms"
    summary = "Non-maximum suppression became a loop that looks at every box."
    order = 2000
    on_rtx = "refused"
    fault = (
        f"TensorRT's non-maximum suppression looks only at the {MOST_BOXES:,} best boxes of an "
        "image, and orders its result by score where ONNX orders it by class."
    )
    operators = ("NonMaxSuppression",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        classes, boxes = (_most(NodeCall(node).input(1), axis, context) for axis in (1, 2))
        return classes is None or boxes is None or classes > 1 or boxes > MOST_BOXES

    def compute(self, call: Call) -> Tensor:
        count = call[1].shape[2]
        # One more box, which is no candidate, keeps the loop's tensors from being empty.
        boxes, scores = arrays.pad(call[0], [(0, 1), (0, 0)]), arrays.pad(call[1], [(0, 1)])
        candidates = arrays.expand(arrays.arange(count + 1) < count, scores.shape)
        if (least := call.optional(4)) is not None:
            candidates &= scores > arrays.reshape(least, [])
        overlap = arrays.reshape(call[3], []) if call.has(3) else 0.0
        limit = symbols.minimum(call.sizes(2)[0], count) if call.has(2) else 0
        slots = symbols.maximum(limit, 1)
        order, is_kept = one_by_one(
            boxes_of(boxes, centred=bool(call.attribute("center_point_box"))),
            sort_key(scores, candidates, largest=True),
            overlap,
            slots,
        )
        is_kept &= arrays.arange(slots) < limit
        found = emit("NonZero", [is_kept], torch.int64, [3, None])
        image, label, slot = (arrays.take(found, 0, row) for row in range(3))
        place = (image * order.shape[1] + label) * slots + slot
        return arrays.stack([image, label, arrays.take(arrays.flat(order), 0, place)], 1)


def _most(scores: ir.Value, axis: int, context: Context) -> int | None:
    if scores.shape is not None and isinstance(size := scores.shape[axis], int):
        return size
    owner = nesting.owner_of(scores.graph)
    while owner is not None and owner.op_type == "If":
        owner = nesting.owner_of(owner.graph)
    # The sizes are those of a loop's first iteration, which bound no later one.
    return context.sizes.most(scores, axis) if owner is None else None
