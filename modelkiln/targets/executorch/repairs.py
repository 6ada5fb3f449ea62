"""The repairs that answer what the translation refuses. None is applied unasked."""

from modelkiln.repairs.operators.affine_grid import AffineGrid
from modelkiln.repairs.operators.col2im import Col2Im
from modelkiln.repairs.operators.deform_conv import DeformConv
from modelkiln.repairs.operators.determinant import Determinant
from modelkiln.repairs.operators.fourier import Fourier
from modelkiln.repairs.operators.integer_matmul import IntegerMatMul
from modelkiln.repairs.operators.integer_product import IntegerProduct
from modelkiln.repairs.operators.max_unpool import MaxUnpool
from modelkiln.repairs.operators.pool_positions import PoolPositions
from modelkiln.repairs.operators.quantization import Quantization
from modelkiln.repairs.operators.resize import Resize
from modelkiln.repairs.operators.roi_align import RoiAlign
from modelkiln.repairs.operators.roi_pool import RoiPool
from modelkiln.repairs.operators.scatter_reduction import ScatterReduction
from modelkiln.repairs.padding.rules import HiddenCounts, PaddedOutputs
from modelkiln.repairs.rule import Rule
from modelkiln.repairs.structure import UNROLLING
from modelkiln.repairs.structure.axisless_squeeze import AxislessSqueeze
from modelkiln.repairs.structure.branch_ranks import BranchRanks
from modelkiln.repairs.structure.even_sequence import EvenSequence
from modelkiln.repairs.structure.ragged_sequence import RaggedSequence
from modelkiln.repairs.structure.unrolled_loop import UnrolledSequenceLoop

RULES: tuple[Rule, ...] = (
    EvenSequence(),
    UnrolledSequenceLoop(),
    RaggedSequence(),
    AxislessSqueeze(),
    BranchRanks(),
    ScatterReduction(),
    Fourier(),
    Col2Im(),
    Determinant(),
    AffineGrid(),
    Resize(),
    PoolPositions(),
    MaxUnpool(),
    DeformConv(),
    RoiAlign(),
    RoiPool(),
    IntegerProduct(),
    Quantization(),
    IntegerMatMul(),
    HiddenCounts(),
    UNROLLING,
    PaddedOutputs(),
)
