"""The lowering: a rule for each operator, written as torch code on lifted tensors.

A rule takes the operator's own arguments. It raises NoRule for a use that it does not cover, and
PyTorch's decomposition is then tried, as it is for every operator that has no rule.

A new operator is one function here and one line in tests/export/test_rules.py.
"""

from modelkiln.tensors.operators import (  # noqa: F401  (importing registers their rules)
    activations,
    arithmetic,
    attention,
    bins,
    convolution,
    creation,
    decomposed,
    experts,
    factorizations,
    indexing,
    linear_algebra,
    normalisation,
    polynomials,
    pooling,
    recurrent,
    reductions,
    resizing,
    shapes,
    singular_values,
    solvers,
    sorting,
    special,
    spectral,
    vision,
)
from modelkiln.tensors.operators.registry import RULES

__all__ = ["RULES"]
