"""Non-maximum suppression of boxes whose corners are out of order.

ONNX puts the corners in order. In torchvision such a box overlaps nothing, so here it is given no
area. So is a box with a NaN.
"""

from __future__ import annotations

from modelkiln.numerics.extremes import sort_key
from modelkiln.numerics.registry import Rewrite, Subject, again, corrects
from modelkiln.repairs.lifted import Call, Results
from modelkiln.tensors import arrays
from modelkiln.tensors.operators.arithmetic import isnan
from modelkiln.tensors.tensor import binary, where


@corrects("NonMaxSuppression")
def suppression(subject: Subject) -> Rewrite | None:
    of_boxes, of_scores = subject.bounds(0), subject.bounds(1)

    def rewrite(call: Call) -> Results:
        boxes, scores = call[0], call[1]
        if of_boxes.nan:
            boxes = where(arrays.total(isnan(boxes).floating(), 2, True) > 0, 0.0, boxes)
        first, second = (arrays.narrow(boxes, 2, start, 2) for start in (0, 2))
        boxes = arrays.cat([first, binary("Max", first, second)], 2)
        return again(call, boxes, sort_key(scores, of_scores.pos_inf) if of_scores.nan else scores)

    return None if subject.attribute("center_point_box") else rewrite
