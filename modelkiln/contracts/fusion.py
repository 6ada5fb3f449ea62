"""What a report says of the operators that were fused for TensorRT."""

from __future__ import annotations

from pydantic import Field

from modelkiln.contracts.places import Frozen, Location


class AttentionLayer(Frozen):
    """One attention layer: a softmax between two matrix products."""

    location: Location = Field(description="Its place in your model.")
    fused: bool = Field(description="Whether it is one `Attention` node in `model.onnx`.")
    why: str | None = Field(None, description="Why it is not fused, as a sentence.")


class Fusion(Frozen):
    """The fused operators in `model.onnx`, for which TensorRT has fast kernels."""

    operators: dict[str, int] = Field(
        {},
        description="How many nodes of each fused operator there are, such as `Gelu` or "
        "`Attention`.",
    )
    attention: list[AttentionLayer] = Field(
        [], description="Every attention layer of the model, in running order."
    )
    declined: dict[str, str] = Field(
        {},
        description="The operators that the model has but that are left as primitives, each with "
        "the reason.",
    )
