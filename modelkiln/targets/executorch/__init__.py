"""The `executorch` target: the verified ONNX graph, traced to ATen and lowered for XNNPACK.

A model that has no ONNX form therefore has no .pte either. A quantized layer becomes the same
arithmetic in floats. The runtime sets memory aside for `max_shape` and refuses a larger input, but
checks nothing else of the shape range. XNNPACK takes nothing inside a branch or a loop, and nothing
whose size depends on the data.

Some kernels differ from torch's on unusual values. Another way is taken only where the bounds over
the domain allow such a value: translation/undelegated.py keeps a step from XNNPACK, and the rules
for resizing, normalisations, sums and integers write theirs in other operators. Where a rule's
matrix product would spread an infinity or a NaN, as in an antialiased resize or RoI align, it
leaves the node to the repairs.
"""
