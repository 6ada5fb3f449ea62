"""The operators that ONNX Runtime's own tools write, each defined in standard ones."""
