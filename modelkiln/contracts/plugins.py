"""The native code that an operator has installed on a worker."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from modelkiln.contracts.places import Frozen


class Plugin(Frozen):
    """One creator in TensorRT's registry."""

    name: str
    version: str
    namespace: str
    interface: Literal["V2", "V3"]
    library: str | None = Field(None, description="Its file's name. Null if TensorRT brings it.")
    loaded_as: Literal["static", "dynamic", "python"] | None = Field(
        None, description="`static` registers itself; `dynamic` exports getCreators. As in trtexec."
    )

    def __str__(self) -> str:
        origin = f"in {self.library}" if self.library else "TensorRT's own"
        return f"'{self.name}' (version '{self.version}', namespace '{self.namespace}', {origin})"


class Library(Frozen):
    """One shared library or Python module, and what loading it registers."""

    name: str = Field(description="The file's name.")
    plugins: list[Plugin] = []
    operators: list[str] = Field([], description="torch's, as in acme::warp.")
    error: str | None = Field(None, description="Why it does not load. No job then loads it.")
