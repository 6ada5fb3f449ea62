"""MaxUnpool = a scatter of the flattened values into flattened zeros.

Windows that overlap can name one place twice, and the last then wins. It declines only past the
memory limit.
"""

from __future__ import annotations

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.operators import combination
from modelkiln.repairs.operators.crowded_scatter import overwritten
from modelkiln.tensors import arrays, symbols, windows
from modelkiln.tensors.tensor import Tensor


class MaxUnpool(LiftedRule):
    code = "max-unpool"
    summary = "An unpooling became a scatter."
    order = 1160
    operators = ("MaxUnpool",)

    def compute(self, call: Call) -> Tensor:
        x, places = call[0], arrays.flat(call[1])
        slides = windows.slides(call.node, call.attribute("kernel_shape"), x.shape[2:])
        shape = [*x.shape[:2], *(s.covered(n) for s, n in zip(slides, x.shape[2:], strict=True))]
        shape = call.sizes(2) if call.has(2) else shape
        zeros = arrays.full([symbols.product(shape)], 0, x.dtype)
        if all(slide.stride >= slide.kernel for slide in slides):
            return arrays.reshape(arrays.scatter(zeros, 0, places, arrays.flat(x)), shape)
        count = call.g.sizes.elements(call.node.outputs[0])
        few = count is not None and count**2 <= combination.MOST_PAIRS
        return arrays.reshape(overwritten(zeros, 0, places, arrays.flat(x), few), shape)
