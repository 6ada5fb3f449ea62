"""The Python that TorchScript has: numbers, containers, and questions about tensors."""
