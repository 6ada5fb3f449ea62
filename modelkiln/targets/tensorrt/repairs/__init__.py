"""The repairs that only TensorRT needs."""
