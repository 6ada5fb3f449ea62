"""What a report says of a graph in a lower precision."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from modelkiln.contracts.places import Frozen, Location
from modelkiln.contracts.spec import Accuracy
from modelkiln.contracts.targets import Precision

KeptFor = Literal[
    "overflow", "underflow", "whole-numbers", "untested", "accuracy", "target", "engine", "speed"
]
Calibration = Literal["maximum", "percentile", "entropy", "least-squares"]


class Layer(Frozen):
    """One layer of the model that could take the lower precision."""

    op: str = Field(description="The layer's operator.")
    location: Location = Field(description="Its place in your model.")
    error: float | None = Field(
        None,
        description="The relative L2 error of its result against the float32 graph, which "
        "includes the error of earlier layers. Null if it was not measured, as inside a branch or "
        "a loop.",
    )
    kept: KeptFor | None = Field(
        None,
        description="Why it is kept out of the lower precision. Null if it is lowered.\n"
        "- `overflow`: a value can pass the type's largest, was measured within a factor of 4 of "
        "it, or is squared past it. In `int8` and `fp8`, its input would be clipped at an end of "
        "the shape range.\n"
        "- `underflow`: a value, or an epsilon that guards a divisor, is so small that too few of "
        "its bits would be left.\n"
        "- `whole-numbers`: it holds counts or positions that the type would round, past 2,048 in "
        "fp16 or 256 in bf16.\n"
        "- `untested`: no test input or held-out sample reaches it, as in a branch that none "
        "took.\n"
        "- `accuracy`: the result needs it to meet the tolerance or the accuracy budget, or it is "
        "a sum of more than 64 terms in fp16 or 8 in bf16.\n"
        "- `target`: the installed TensorRT does not build this kind of layer in the lower "
        "precision.\n"
        "- `engine`: it made the engine's results wrong, and is kept as a cure.\n"
        "- `speed`: it is too narrow to be faster when quantized.",
    )
    why: str | None = Field(
        None, description="The same reason as a sentence, with this layer's figures."
    )


class Lowering(Frozen):
    """Which layers are in the lower precision, and how they were chosen."""

    precision: Precision = Field(description="The precision that the spec asks for.")
    layers: list[Layer] = Field(
        [],
        description="The layers that could take it, in running order. At most 1,000 are listed, "
        "and those that are kept have priority.",
    )
    total_layers: int = Field(0, description="How many layers could take it.")
    kept_layers: int = Field(0, description="How many of those are kept in a higher precision.")
    float32_bytes: int = Field(description="The size of the ONNX file before it was lowered.")
    runs: int = Field(0, description="How many graphs were tried in the search for layers to keep.")
    multiply_adds: dict[Precision, float] = Field(
        {},
        description="The share of the graph's multiply-adds that each precision does, at the "
        "usual shapes.",
    )
    calibration_samples: int = Field(
        0, description="How many samples the scales of `int8` or `fp8` were calibrated on."
    )
    calibration: Calibration | None = Field(
        None,
        description="The calibration method whose graph came nearest to the model. A method that "
        "clips must beat `maximum` by 5%. Each tensor's scale spans:\n"
        "- `maximum`: its largest magnitude.\n"
        "- `percentile`: 99.99% of its values other than zero.\n"
        "- `entropy`: the range that loses the least information, by the Kullback-Leibler "
        "divergence.\n"
        "- `least-squares`: the range with the least squared error.",
    )
    own_scales: bool = Field(
        False, description="True if the model was uploaded quantized, and keeps its own scales."
    )


class ChannelError(Frozen):
    """The error in one channel or column of an output."""

    axis: int = Field(description="The axis that the channels lie along.")
    index: int = Field(description="The channel's index on that axis.")
    channels: int = Field(description="The size of that axis.")
    error: float = Field(
        description="The root-mean-square error, as a share of the channel's own scale."
    )


class OutputAccuracy(Frozen):
    """How near one output is to the model's, over all the samples that were judged."""

    name: str = Field(description="The name of the output.")
    error: float | None = Field(
        None,
        description="The root-mean-square error, as a share of the output's standard deviation. "
        "Null for integers.",
    )
    cosine: float | None = Field(
        None, description="The cosine similarity with the model's output. Null for integers."
    )
    top1: float | None = Field(
        None,
        description="The share of predictions whose top class is the same as the model's. For "
        "integers, the share of equal values.",
    )
    worst_channel: ChannelError | None = Field(
        None,
        description="The channel that comes nearest to its bound. Channels with too few values, "
        "and the noisiest hundredth, are not counted.",
    )
    clear_decisions: int = Field(
        0,
        description="How many of the model's predictions have a top class that clearly leads the "
        "next: by the median margin or by 0.3 of the scores' standard deviation, and never by "
        "less than 0.15 of it.",
    )
    clear_changed: int = Field(
        0, description="How many of those have another top class in the result."
    )
    boxes: float | None = Field(
        None,
        description="For a detector, the share of boxes that match, weighted by score. Two boxes "
        "match if they have the same label and overlap by at least half of their union.",
    )


class AccuracyResult(Frozen):
    """How an `int8` or `fp8` graph met its accuracy budget."""

    budget: Accuracy = Field(description="The spec's `accuracy`, or else the default budget.")
    outputs: list[OutputAccuracy] = Field(description="The figures of each output.")
