"""How padding passes through each family of operators. Some also make a count from a size."""

from modelkiln.repairs.padding.consumers import (
    creation,
    elementwise,
    gathering,
    joining,
    layers,
    normalizing,
    products,
    recurrent,
    reductions,
    reshaping,
    resizing,
    scattering,
    slicing,
    sorting,
)

__all__ = [
    "creation",
    "elementwise",
    "gathering",
    "joining",
    "layers",
    "normalizing",
    "products",
    "recurrent",
    "reductions",
    "reshaping",
    "resizing",
    "scattering",
    "slicing",
    "sorting",
]
