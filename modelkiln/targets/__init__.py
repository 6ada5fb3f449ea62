"""What is built from the verified ONNX file, behind one interface.

A target is an entry in `contracts.targets.TARGET_FACTS` and a package here of the same name. That
package's module `target` gives its subclass of `Target` the name `TARGET`. No other module imports
the package.
"""

from __future__ import annotations

from importlib import import_module

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.spec import Spec
from modelkiln.contracts.targets import TARGET_FACTS, TargetName
from modelkiln.targets.base import Target

TARGETS: dict[TargetName, type[Target]] = {
    name: import_module(f"{__name__}.{name}.target").TARGET
    for name in TARGET_FACTS
    if name != "onnx"  # the verified file is its whole result
}


def target_for(spec: Spec, shapes: ShapeRange) -> Target | None:
    """None if nothing need take the ONNX file. Raises a Refusal if the target is not installed."""
    if spec.tensorrt_release:
        named: Target = import_module(f"{__name__}.tensorrt.named_release").NamedRelease(
            spec, shapes
        )
        return named
    return kind() if (kind := TARGETS.get(spec.target)) else None
