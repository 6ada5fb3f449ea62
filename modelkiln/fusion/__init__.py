"""Fused operators for TensorRT, found among the primitives that every route writes.

TensorRT has fast kernels for a few whole operators. They are found by what the graph computes,
whether the model called torch's function or wrote the formula out. pipeline/fusions.py decides
which of them a job may use.
"""
