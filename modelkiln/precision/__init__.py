"""Takes a verified float32 graph to fp16, bf16, int8 or fp8. Start at `lowered.py`.

The precision is written into the graph, as casts or Q/DQ nodes, so an engine needs no builder flag.
The lowered graph is checked by simulation, and `validate` holds the engine to the same bounds.

For half precision, `magnitudes` and `worst_cases` find how large each tensor can get anywhere in
the domain, `hazards` keeps the layers that those ranges rule out, and `halves` rewrites the rest.

For int8 and fp8, `placement` chooses the tensors to quantize, `histograms` gives their scales, and
`quantizer` writes the nodes. Every other layer is in float16 by the rules above, and those layers
may use a quarter of the accuracy budget. Below opset 19 they stay in float32.

In both cases `lowering` and `search` then keep the layers that the result cannot do without.
"""
