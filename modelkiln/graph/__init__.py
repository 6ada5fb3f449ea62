"""ONNX graphs: reading, writing, their nodes' origins, and what is known of sizes and values."""
