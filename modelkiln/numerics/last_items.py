"""An item that is counted from the end of a dynamic axis, as in `x[:, -1]`.

NvInfer.h leaves a Gather at such an index undefined, and TensorRT takes a Slice. Doing this in the
export spares an ordinary sequence model the repair `negative-indices`, and a second verification.
"""

from __future__ import annotations

from modelkiln.graph.inference import small_constant
from modelkiln.numerics.registry import Rewrite, Subject, corrects
from modelkiln.repairs.lifted import Call
from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import Tensor, emit, ints

_END = 2**31 - 1


@corrects("Gather")
def from_the_end(subject: Subject) -> Rewrite | None:
    index, axis = small_constant(subject.input(1)), subject.attribute("axis")
    if index is None or index.ndim or (start := int(index)) >= 0:
        return None
    x, sizes = subject.input(0), subject.sizes
    if sizes.follows_data(x, axis) or sizes.fixed(x, axis) is not None:
        return None

    def rewrite(call: Call) -> Tensor:
        x = call[0]
        along = x.axis(axis)
        limits = [ints([number]) for number in (start, start + 1 or _END, along)]
        return arrays.squeeze(emit("Slice", [x, *limits], x.dtype, x.resized(along, 1)), [along])

    return rewrite
