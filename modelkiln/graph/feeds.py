"""The arrays that a graph is run on."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Feed = Mapping[str, Array]
"""The inputs of one call, by name."""
