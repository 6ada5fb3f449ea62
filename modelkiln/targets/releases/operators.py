"""The operators that each release lists, and the types that it takes for them.

The names are those of operators.md in onnx/onnx-tensorrt. That page leaves out some types that both
the parser and the layer's entry in NvInfer.h take, such as integers in a sum, and those count here.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.contracts.releases import OPSETS, Release

Type = ir.DataType
FIRST = Release(8, 2)


def _since(names_by_release: dict[tuple[int, int], str]) -> dict[str, Release]:
    return {
        name: Release(*first) for first, names in names_by_release.items() for name in names.split()
    }


OPERATORS = _since(
    {
        FIRST: """
            Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool
            BatchNormalization Cast Ceil Celu Clip Concat Constant ConstantOfShape Conv
            ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal
            Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Gemm
            GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GRU HardSigmoid
            Identity If InstanceNormalization IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax Loop
            LpNormalization LpPool LRN LSTM MatMul Max MaxPool Mean Min Mul Neg Not Or Pad Pow PRelu
            QuantizeLinear RandomUniform RandomUniformLike Range ReduceL1 ReduceL2 ReduceLogSum
            ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu
            Reshape Resize ReverseSequence RNN Round Scan Scatter ScatterElements ScatterND Selu
            Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt
            Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Unsqueeze Upsample Where
            """,
        (8, 4): "HardSwish Reciprocal Shrink Xor",
        (8, 5): """
            GridSample MeanVarianceNormalization Mod NonMaxSuppression NonZero OneHot RandomNormal
            RandomNormalLike RoiAlign Trilu
            """,
        (8, 6): "GroupNormalization IsInf LayerNormalization",
        (10, 0): "CastLike Gelu Hardmax Mish",
        (10, 1): "DeformConv",
        (10, 5): "STFT",
        (10, 14): "Attention",
        (10, 15): """
            BlackmanWindow HammingWindow HannWindow RMSNormalization RotaryEmbedding TensorScatter
            """,
        (11, 0): "Swish",
    }
)
"""The first release that lists each."""

_MOVE = """
    Cast CastLike Concat Constant ConstantOfShape Expand EyeLike Flatten Identity If Loop NonZero
    OneHot Reshape ReverseSequence Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze
    """
INTEGERS = _since(
    {
        FIRST: f"""
            {_MOVE} Abs Add Clip CumSum DepthToSpace Div Equal Gather GatherElements GatherND
            Greater GreaterOrEqual IsNaN Less LessOrEqual Max Min Mod Mul Neg Pad Range ReduceMax
            ReduceMin ReduceProd ReduceSum Scatter ScatterElements ScatterND Shrink SpaceToDepth Sub
            Sum Where BlackmanWindow HammingWindow HannWindow TensorScatter
            """,
        (8, 6): "ArgMax ArgMin TopK",
        (10, 0): "Mean ReduceL1 ReduceL2 ReduceMean ReduceSumSquare Relu Sign",
        (10, 12): "Pow",
    }
)
BOOLEANS = _since(
    {
        FIRST: f"{_MOVE} And Not Or Xor",
        (8, 5): "Equal Gather GatherElements GatherND Where",
    }
)
_OF_ANY_OPERATOR = {
    **dict.fromkeys((Type.FLOAT, Type.FLOAT16, Type.DOUBLE), FIRST),
    Type.BFLOAT16: Release(10, 0),
}
_QUANTIZED = {
    Type.INT8: FIRST,
    **dict.fromkeys((Type.FLOAT8E4M3FN, Type.INT4), Release(10, 0)),
    Type.FLOAT4E2M1: Release(10, 8),
}
_BYTES_SINCE = Release(8, 5)


def has(release: Release, op: str) -> bool:
    return op in OPERATORS and OPERATORS[op] <= release


def lacking_fused(release: Release, op: str, opset: int) -> str | None:
    """Says why a graph for the release cannot have a fused operator of that opset, if so."""
    if has(release, op) and release.opset >= opset:
        return None
    first = max(OPERATORS[op], Release(*min(r for r, newest in OPSETS.items() if newest >= opset)))
    return f"{release.title} does not take it. {first.title} is the first that does."


def takes(release: Release, op: str, dtype: Type) -> bool:
    """Tells whether the release computes the operator on data of that type."""
    if dtype in (Type.INT32, Type.INT64):
        since = INTEGERS.get(op)
    elif dtype == Type.BOOL:
        since = BOOLEANS.get(op)
    elif dtype == Type.UINT8:
        since = _BYTES_SINCE if op in ("Cast", "Shape") else None
    elif dtype in _QUANTIZED:
        since = _QUANTIZED[dtype] if op in ("QuantizeLinear", "DequantizeLinear") else None
    else:
        since = _OF_ANY_OPERATOR.get(dtype)
    return since is not None and since <= release


def data_of(node: ir.Node) -> list[ir.Value]:
    """The values whose type `takes` is about: not its indices, sizes or conditions."""
    op, given = node.op_type, node.inputs[:1]
    if op in ("If", "Loop", "Constant", "ConstantOfShape", "OneHot", "Where"):
        given = tuple(node.outputs)
    elif op in ("Cast", "QuantizeLinear"):
        given = (*given, *node.outputs)
    return [value for value in given if value is not None]
