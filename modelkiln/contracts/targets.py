"""The list of targets, with what is known of each without importing its package."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from modelkiln.contracts.fields import field_error
from modelkiln.contracts.inputs import Input

Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
QUANTIZED: tuple[Precision, ...] = ("int8", "fp8")
"""Those that are calibrated on samples, and judged by an accuracy budget."""


@dataclass(frozen=True)
class TargetFacts:
    name: str
    """As a spec gives it. It is also the name of its package in modelkiln.targets."""
    title: str
    artifact: str
    summary: str
    """What a job gets, as a phrase that follows "You get"."""
    extra: str | None = None
    """The extra of modelkiln that installs what it needs."""
    packages: tuple[str, ...] = ()
    """The distributions that it builds with. A cached result holds only for their versions."""
    module_prefix: str | None = None
    """For a builder that is installed under many names, or with no distribution at all."""
    precisions: tuple[Precision, ...] = ("fp32",)
    takes_bundles: bool = False
    why_fixed_shapes: str | None = None
    slow_imports: tuple[str, ...] = ()
    """Its jobs get a warm parent of their own, which has imported these."""

    def check(self, precision: Precision, inputs: Sequence[Input], bundles: Sequence[str]) -> None:
        if precision not in self.precisions:
            others = [
                facts.name for facts in TARGET_FACTS.values() if precision in facts.precisions
            ]
            raise field_error(
                "precision",
                f"the target {self.name} takes {' or '.join(self.precisions)}; "
                f"{precision} is for {' and '.join(others)}",
            )
        if bundles and not self.takes_bundles:
            others = [facts.name for facts in TARGET_FACTS.values() if facts.takes_bundles]
            raise field_error("bundles", f"are for the targets {' and '.join(others)}")
        for index, item in enumerate(inputs):
            if self.why_fixed_shapes and item.smallest != item.largest:
                raise field_error(
                    f"inputs[{index}].{'max' if item.largest != item.shape else 'min'}_shape",
                    f"{self.why_fixed_shapes}; remove min_shape and max_shape, and convert once "
                    "for each size",
                )


TARGET_FACTS = {
    facts.name: facts
    for facts in (
        TargetFacts(
            "tensorrt",
            "TensorRT",
            "model.engine",
            "a TensorRT engine for an NVIDIA GPU",
            extra="tensorrt",
            packages=("polygraphy",),
            module_prefix="tensorrt",
            precisions=get_args(Precision),
            takes_bundles=True,
        ),
        TargetFacts(
            "onnx",
            "ONNX",
            "model.onnx",
            "the verified ONNX file alone",
            precisions=get_args(Precision),
            takes_bundles=True,
        ),
        TargetFacts(
            "executorch",
            "ExecuTorch",
            "model.pte",
            "an ExecuTorch program for the CPU of a phone or an embedded device",
            extra="executorch",
            packages=("executorch", "torchao"),
            slow_imports=("modelkiln.targets.executorch.lowering",),
        ),
        TargetFacts(
            "dlc",
            "Qualcomm DLC",
            "model.dlc",
            "a Qualcomm DLC file for Snapdragon",
            extra="dlc",
            packages=("onnxruntime-qnn",),
            why_fixed_shapes="a DLC file has fixed shapes",
        ),
    )
}

if TYPE_CHECKING:
    TargetName = str  # mypy cannot read a Literal that is computed
else:
    TargetName = Literal[tuple(TARGET_FACTS)]
