"""The `dlc` target: a Qualcomm DLC file, written by ONNX Runtime's QNN provider.

No such file of ours has been loaded on a device, or in SNPE's or QNN's own tools. ONNX Runtime
cannot give a DLC file to the x86 back end, so `validate` runs the graph that the file was written
from.

That back end has no float32 kernel for GELU, layer norm, Where or gathers, among others. Their
rewrites have many more operators, and may overflow in a device's float16. So a graph keeps QNN's
own operators if the spec has a `tolerance` that float16 meets.
"""
