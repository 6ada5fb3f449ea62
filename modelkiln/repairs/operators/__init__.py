"""Rules about single operators. All of them keep the model's inputs, outputs and values."""

from modelkiln.repairs.operators.affine_grid import AffineGrid
from modelkiln.repairs.operators.bit_shift import BitShift
from modelkiln.repairs.operators.bitwise import Bitwise
from modelkiln.repairs.operators.col2im import Col2Im
from modelkiln.repairs.operators.computed_top_k import ComputedTopK
from modelkiln.repairs.operators.crowded_scatter import CrowdedScatter
from modelkiln.repairs.operators.deconvolution import Deconvolution
from modelkiln.repairs.operators.deform_conv import DeformConv
from modelkiln.repairs.operators.determinant import Determinant
from modelkiln.repairs.operators.dynamic_convolution import DynamicConvolution
from modelkiln.repairs.operators.dynamic_eye import DynamicEye
from modelkiln.repairs.operators.einsum_letters import EinsumLetters
from modelkiln.repairs.operators.fourier import Fourier
from modelkiln.repairs.operators.integer_matmul import IntegerMatMul
from modelkiln.repairs.operators.integer_product import IntegerProduct
from modelkiln.repairs.operators.long_sort import LongSort
from modelkiln.repairs.operators.max_unpool import MaxUnpool
from modelkiln.repairs.operators.pool_positions import PoolPositions
from modelkiln.repairs.operators.pooling import Pooling
from modelkiln.repairs.operators.quantization import Quantization
from modelkiln.repairs.operators.resize import Resize
from modelkiln.repairs.operators.roi_align import RoiAlign
from modelkiln.repairs.operators.roi_pool import RoiPool
from modelkiln.repairs.operators.scatter_reduction import ScatterReduction
from modelkiln.repairs.operators.unsigned_detour import UnsignedDetour
from modelkiln.repairs.operators.vector_operand import VectorOperand
from modelkiln.repairs.rule import Rule

__all__ = [
    "RULES",
    "AffineGrid",
    "BitShift",
    "Bitwise",
    "Col2Im",
    "ComputedTopK",
    "CrowdedScatter",
    "Deconvolution",
    "DeformConv",
    "Determinant",
    "DynamicConvolution",
    "DynamicEye",
    "EinsumLetters",
    "Fourier",
    "IntegerMatMul",
    "IntegerProduct",
    "LongSort",
    "MaxUnpool",
    "PoolPositions",
    "Pooling",
    "Quantization",
    "Resize",
    "RoiAlign",
    "RoiPool",
    "ScatterReduction",
    "UnsignedDetour",
    "VectorOperand",
]  # fmt: skip

RULES: tuple[Rule, ...] = (
    ComputedTopK(),
    LongSort(),
    ScatterReduction(),
    CrowdedScatter(),
    VectorOperand(),
    Bitwise(),
    BitShift(),
    UnsignedDetour(),
    Fourier(),
    Col2Im(),
    Determinant(),
    AffineGrid(),
    Resize(),
    PoolPositions(),
    Pooling(),
    MaxUnpool(),
    Deconvolution(),
    DynamicConvolution(),
    DeformConv(),
    RoiAlign(),
    RoiPool(),
    IntegerProduct(),
    Quantization(),
    IntegerMatMul(),
    EinsumLetters(),
    DynamicEye(),
)
