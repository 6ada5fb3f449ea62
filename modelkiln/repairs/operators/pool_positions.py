"""MaxPool's indices = the place of each window's ArgMax, over the window's gathered taps.

The first of equal values wins. It declines past the memory limit, since it holds every tap.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.lifted import Call, LiftedRule, Results
from modelkiln.repairs.rule import Context
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators.pooling import Axis, max_with_places
from modelkiln.tensors.tensor import binary
from modelkiln.tensors.windows import of_pooling


class PoolPositions(LiftedRule):
    code = "pool-positions"
    summary = "A max pooling that returns indices became an argmax over each window."
    order = 1140
    operators = ("MaxPool",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return len(node.outputs) > 1

    def compute(self, call: Call) -> Results:
        sizes = (x := call[0]).shape[2:]
        axes = [
            Axis(size, slide.kernel, slide.stride, slide.before, slide.dilation, count)
            for size, (slide, count) in zip(sizes, of_pooling(call.node, sizes), strict=True)
        ]
        values, places = max_with_places(x.widened(), axes)
        if call.attribute("storage_order"):
            rest, places = places, binary("Mod", places, sizes[-1])
            for size, inner in zip(sizes[-2::-1], sizes[:0:-1], strict=True):
                rest = binary("Div", rest, inner)
                places = places * size + binary("Mod", rest, size)
        starts = arrays.arange(x.shape[0] * x.shape[1]) * symbols.product(sizes)
        return values.to(x.dtype), places + arrays.reshape(
            starts, [*x.shape[:2], *[1] * len(sizes)]
        )
