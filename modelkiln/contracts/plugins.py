"""The plugins and custom operators that are installed on a worker."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from modelkiln.contracts.places import Frozen


class Plugin(Frozen):
    """One plugin creator in TensorRT's registry."""

    name: str = Field(description="Its name in the registry.")
    version: str = Field(description="Its version in the registry.")
    namespace: str = Field(description="Its namespace in the registry, which may be empty.")
    interface: Literal["V2", "V3"] = Field(
        description="Whether it implements `IPluginV2` or `IPluginV3`."
    )
    library: str | None = Field(
        None,
        description="The name of the file that has it. Null for one of TensorRT's own plugins.",
    )
    loaded_as: Literal["static", "dynamic", "python"] | None = Field(
        None,
        description="How that file is loaded.\n"
        "- `static`: it registers its plugins itself, as with `trtexec --staticPlugins`.\n"
        "- `dynamic`: it exports `getCreators`, as with `trtexec --dynamicPlugins`.\n"
        "- `python`: it is a Python module.",
    )

    def __str__(self) -> str:
        origin = f"in {self.library}" if self.library else "TensorRT's own"
        return f"'{self.name}' (version '{self.version}', namespace '{self.namespace}', {origin})"


class Library(Frozen):
    """One shared library or Python module, and what loading it registers."""

    name: str = Field(description="The file's name.")
    plugins: list[Plugin] = Field([], description="The TensorRT plugins that it registers.")
    operators: list[str] = Field(
        [], description="The torch operators that it registers, such as `acme::warp`."
    )
    error: str | None = Field(None, description="Why it does not load. No job then loads it.")
