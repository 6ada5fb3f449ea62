"""Rules about control flow, sequences, ranks and types."""

from modelkiln.repairs.rule import Rule
from modelkiln.repairs.structure.axisless_squeeze import AxislessSqueeze
from modelkiln.repairs.structure.branch_guard import BranchGuard
from modelkiln.repairs.structure.branch_ranks import BranchRanks
from modelkiln.repairs.structure.branch_shapes import BranchShapes, UnrolledBranch
from modelkiln.repairs.structure.empty_gather import EmptyGather
from modelkiln.repairs.structure.even_sequence import EvenSequence
from modelkiln.repairs.structure.high_rank import HighRank
from modelkiln.repairs.structure.narrow_integers import NarrowIntegers
from modelkiln.repairs.structure.ragged_sequence import RaggedSequence
from modelkiln.repairs.structure.size_select import SizeSelect
from modelkiln.repairs.structure.unrolled_loop import UnrolledLoop, UnrolledSequenceLoop
from modelkiln.repairs.structure.wider_interface import WiderInterface

__all__ = [
    "LAST_RESORT",
    "RULES",
    "UNROLLING",
    "AxislessSqueeze",
    "BranchGuard",
    "BranchRanks",
    "BranchShapes",
    "EmptyGather",
    "EvenSequence",
    "HighRank",
    "NarrowIntegers",
    "RaggedSequence",
    "SizeSelect",
    "UnrolledBranch",
    "UnrolledLoop",
    "UnrolledSequenceLoop",
    "WiderInterface",
]  # fmt: skip

RULES: tuple[Rule, ...] = (
    SizeSelect(),
    EvenSequence(),
    UnrolledSequenceLoop(),
    RaggedSequence(),
    UnrolledBranch(),
    AxislessSqueeze(),
    BranchRanks(),
    BranchGuard(),
    EmptyGather(),
    HighRank(),
    NarrowIntegers(),
    WiderInterface(),
)
UNROLLING: Rule = UnrolledLoop()
"""It makes a large graph, so padding that keeps the outputs is tried first."""
LAST_RESORT: Rule = BranchShapes()
"""The builder's errors about branches say little, so this answers any that no other rule does."""
