"""The choices that converted a model, for its next checkpoint to start from."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from modelkiln.contracts.places import Frozen
from modelkiln.contracts.precision import KeptFor


class KeptLayer(Frozen):
    """A layer that was kept out of the lower precision."""

    position: int = Field(
        description="Its index among the layers that could take the lower precision."
    )
    kept: KeptFor = Field(description="Why it was kept, as in the report's `lowering`.")
    why: str = Field(description="The same reason as a sentence.")


CureKind = Literal["float32-layer", "fusion-barrier", "optimization-level"]


class Cure(Frozen):
    """A change to how an engine is built, made because its results were wrong."""

    kind: CureKind = Field(
        description="Whether it keeps layers in float32, stops them from being fused with earlier "
        "layers, or lowers the builder's optimization level."
    )
    nodes: tuple[str, ...] = Field(
        (), description="The nodes that it applies to, the likeliest cause first."
    )
    level: int | None = Field(None, description="The optimization level, for a cure of that kind.")
    seen_at: str | None = Field(None, description="The first node that was seen to differ.")

    def __str__(self) -> str:
        if not self.nodes:
            return f"optimization level {self.level}"
        what = "float32 for" if self.kind == "float32-layer" else "a fusion barrier before"
        more = f" and {len(self.nodes) - 1:,} more" if self.nodes[1:] else ""
        return f"{what} '{self.nodes[0]}'{more}"


class Recipe(Frozen):
    """The choices that converted a model: its route, repairs, kept layers and cures.

    A later job on a new checkpoint of the model starts from them, and its graph is verified like
    any other. Treat a recipe as opaque, and pass it back unchanged.
    """

    model: str = Field(
        description="A digest of the model's signature, operators and number of weights, of the "
        "spec, and of the installation. Only a job with the same digest follows the recipe."
    )
    route: str = Field(description="How the model became ONNX.")
    optimized: bool = Field(description="Whether the graph was simplified after export.")
    repairs: list[str] = Field(
        [], description="The rules of the repairs, in the order in which they were applied."
    )
    kept: list[KeptLayer] = Field(
        [], description="The layers that the search or the target kept out of the lower precision."
    )
    unfused: dict[str, str] = Field(
        {}, description="The operators that could not be fused, each with the reason."
    )
    cures: list[Cure] = Field([], description="The cures that made its engine right.")
    structure: str | None = Field(
        None,
        description="A digest of the graph without its weights, if the graph was built at both "
        "ends of its shape range.",
    )
