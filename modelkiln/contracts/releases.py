"""The names of TensorRT's releases, and of the JetPacks that carry them."""

from __future__ import annotations

from pydantic import Field

from modelkiln.contracts.places import Frozen


class AskedRelease(Frozen):
    """The release that the graph was made for. Its table was asked, and no builder."""

    tensorrt: str = Field(description="The release whose table was asked, such as 8.6.")
    jetpack: str | None = Field(None, description="If the spec named one.")
    opset: int = Field(description="The newest that this release's parser lists.")
