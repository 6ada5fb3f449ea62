"""MLflow's `MLmodel` file: where the model is, and what it takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, Field, Json

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

_DYNAMIC = -1
_ONE = (1, 1, 1)


class _TensorSpec(BaseModel):
    dtype: str
    shape: list[int] = Field(max_length=64, fail_fast=True)


class _Input(BaseModel):
    name: str | None = None
    tensor: _TensorSpec | None = Field(None, alias="tensor-spec")


class _Signature(BaseModel):
    inputs: Json[Annotated[list[_Input], Field(max_length=10_000, fail_fast=True)]] | None = None


class _Flavor(BaseModel):
    model_data: str = "data"
    data: str = "model.onnx"


class _Flavors(BaseModel):
    pytorch: _Flavor | None = None
    onnx: _Flavor | None = None


class Description(BaseModel):
    flavors: _Flavors = _Flavors()
    signature: _Signature | None = None

    def files(self) -> list[str]:
        """It is one of these. MLmodel does not say which."""
        if pytorch := self.flavors.pytorch:
            return [f"{pytorch.model_data}/model.pt2", f"{pytorch.model_data}/model.pth"]
        if self.flavors.onnx:
            return [self.flavors.onnx.data]
        raise Refusal(
            Code.FOREIGN_MODEL,
            "The model version has neither the pytorch flavor nor the onnx flavor.",
            "Log it with mlflow.pytorch.log_model, or leave it out with the hook's `pattern`.",
        )

    def inputs(self, ranges: Mapping[str, list[int]]) -> list[dict[str, Any]] | None:
        """A spec's inputs. None leaves it to the model's file, or to the converter's refusal."""
        listed = (self.signature and self.signature.inputs) or []
        tensors = {
            item.name or (f"input_{index}" if index else "input"): item.tensor
            for index, item in enumerate(listed)
            if item.tensor
        }
        if not tensors and ranges:
            raise Refusal(
                Code.INPUT_SHAPES_NEEDED,
                "The hook has `ranges`, but the model version has no signature of tensors.",
                "Give log_model an input_example, or give the hook's spec `inputs`.",
            )
        return [_input(name, tensor, ranges) for name, tensor in tensors.items()] or None


def _input(name: str, tensor: _TensorSpec, ranges: Mapping[str, list[int]]) -> dict[str, Any]:
    def sizes(axis: int, size: int) -> tuple[int, ...]:
        # MLflow makes only the first axis dynamic, so a range may also widen a fixed one.
        if given := ranges.get(f"{name}:{axis}") or ranges.get(str(axis)):
            return tuple(given)
        if size != _DYNAMIC:
            return (size,) * 3
        if axis == 0:
            return _ONE
        raise Refusal(
            Code.INPUT_SHAPES_NEEDED,
            f"The signature leaves axis {axis} of '{name}' dynamic, but the hook gives no range.",
            f'Add "{name}:{axis}": [MINIMUM, USUAL, MAXIMUM] to the hook\'s `ranges`, '
            "and send the delivery again.",
        )

    axes = [sizes(axis, size) for axis, size in enumerate(tensor.shape)]
    fields = ("min_shape", "shape", "max_shape")
    shapes = {field: [axis[index] for axis in axes] for index, field in enumerate(fields)}
    return {"name": name, "dtype": tensor.dtype, **shapes}


def read(text: bytes) -> Description:
    try:
        return Description.model_validate(yaml.safe_load(text))
    except (ValueError, yaml.YAMLError, RecursionError):
        raise Refusal(
            Code.NOT_DOWNLOADED,
            "What the tracking server gave as the version's MLmodel is not such a file.",
            "Check that the hook's `endpoint` is MLflow itself, and not a sign-in page.",
        ) from None
