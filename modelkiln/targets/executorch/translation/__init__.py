"""The verified ONNX graph as a program of ATen operators, which is what ExecuTorch lowers."""
