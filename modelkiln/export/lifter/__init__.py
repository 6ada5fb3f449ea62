"""The lifter: a small compiler from TorchScript to ONNX. docs/lifter.md is its guide.

It interprets the TorchScript graph on values that stand for every input in the spec's range. It
is never shown an example, so it cannot take a branch by an example's value.
"""
