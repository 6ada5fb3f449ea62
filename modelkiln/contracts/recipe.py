"""The choices that converted a model, for its next checkpoint to start from."""

from __future__ import annotations

from pydantic import Field

from modelkiln.contracts.places import Frozen
from modelkiln.contracts.precision import KeptFor


class KeptLayer(Frozen):
    position: int = Field(description="Among the layers that could take the lower precision.")
    kept: KeptFor
    why: str


class Recipe(Frozen):
    """It only proposes. The graph that it leads to is verified like any other."""

    model: str = Field(description="A digest of the model's outline, the spec and the versions.")
    route: str
    optimized: bool
    repairs: list[str] = Field(
        [], description="The rules, in the order in which they were applied."
    )
    kept: list[KeptLayer] = Field([], description="Those that a search or the target chose.")
    structure: str | None = Field(
        None,
        description="A digest of the graph without its weights, if it built at its range's ends.",
    )
