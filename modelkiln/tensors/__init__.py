"""Symbolic tensors and operators' algorithms, in which the lifter and the repairs emit ONNX."""
