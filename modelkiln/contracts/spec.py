"""What the user asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from modelkiln.contracts import notation, relations, releases
from modelkiln.contracts.axis_ranges import AxisRange
from modelkiln.contracts.engine_options import EngineOptions, check_against
from modelkiln.contracts.fields import Closed, Name, Number, Switch, Text, field_error, matching
from modelkiln.contracts.inputs import MAX_ELEMENTS, Input
from modelkiln.contracts.targets import QUANTIZED, TARGET_FACTS, Precision, TargetName

BundleName = Literal["device", "triton"]
RepairLevel = Literal["safe", "all", "none"]

POOL_NAME = "[A-Za-z0-9_-]{1,64}"
PoolName = Annotated[
    str, *matching(POOL_NAME, "must be up to 64 letters, digits, dashes and underscores")
]
MAX_NESTING, MAX_AXIS_NAMES = 32, 256
MAX_INPUTS, MAX_OUTPUTS, MAX_LABELS, MAX_CONSTANT_VALUES = 1024, 4096, 64, 100_000
OLDEST_OPSET = 9
NEWEST_OPSET = 24


class Tolerance(Closed):
    """How far a float may be from the model's: `|got - wanted| <= atol + rtol * |wanted|`.

    This is the rule of `numpy.allclose`. It replaces the whole default bound.
    """

    rtol: Number = Field(
        ge=0, description="The relative tolerance, as a share of the model's own value."
    )
    atol: Number = Field(ge=0, description="The absolute tolerance.")

    _read_numbers = field_validator("rtol", "atol", mode="before")(notation.number)


class Accuracy(Closed):
    """The accuracy budget: what `int8` or `fp8` may lose against the original model.

    It is judged for each output, over all the samples that are held out from calibration. Give at
    least one bound. Giving `error` or `cosine` replaces the defaults of both, while `top1` and
    `boxes` add to them.
    """

    error: Number | None = Field(
        None,
        gt=0,
        description="The largest root-mean-square error, as a share of the output's standard "
        "deviation. It also bounds each channel's error against that channel's own scale, with an "
        "allowance that grows up to fourfold past 8 channels. The default is 0.15.",
    )
    cosine: Number | None = Field(
        None,
        gt=0,
        le=1,
        description="The lowest cosine similarity with the model's output. The default is 0.99.",
    )
    top1: Number | None = Field(
        None,
        gt=0,
        le=1,
        description="The lowest share of predictions whose top class is the same as the model's. "
        "Classes lie along the last axis, or along the second in an output of four or more axes. "
        "For an integer output it is the share of equal values, and the default is 0.95. If it is "
        "unset, at most one in 500 of the model's clear decisions may change, unless `error` or "
        "`cosine` is looser than its default.",
    )
    boxes: Number | None = Field(
        None,
        gt=0,
        le=1,
        description="For a detector, the lowest share of its boxes that match the model's. The "
        "default is 0.9.",
    )

    _read_numbers = field_validator("error", "cosine", "top1", "boxes", mode="before")(
        notation.number
    )

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if (self.error, self.cosine, self.top1, self.boxes) == (None, None, None, None):
            raise field_error("cosine", "give at least one of error, cosine, top1 and boxes")
        return self


class Spec(Closed):
    """How to call a model, and what to convert it to.

    Every field is optional if the upload or the samples give the input shapes. An unknown field is
    an error that names the nearest known one.
    """

    inputs: list[Input] | None = Field(
        None,
        max_length=MAX_INPUTS,
        description="The tensors that the model takes, in the order of its arguments. If it is "
        "unset, they are read from the samples, or else from the upload.",
    )
    axes: dict[Name, AxisRange] = Field(
        default_factory=dict,
        max_length=MAX_AXIS_NAMES,
        description="Ranges for the axes that the upload names, as a Hugging Face model and many "
        "ONNX files do. Use it in place of `inputs`. Each range is one size, `[min, max]` or "
        '`[min, usual, max]`, or the same as text with colons, as in `{"batch_size": [1, 8], '
        '"sequence_length": "1:128:512"}`.',
    )
    constants: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Values for the model's other arguments, by name. They are fixed in the "
        "result. An input of an ONNX file that is named here becomes a weight. A `.pt2`'s "
        "arguments were fixed at export, so their values may be repeated but not changed. In all "
        f"there may be {MAX_CONSTANT_VALUES:,} values, counting each list and dict, and a value "
        f"may lie inside up to {MAX_NESTING - 2} nested lists and dicts.",
    )
    method: Name = Field(
        "forward",
        description="The method of a TorchScript module to convert. Any but `forward` must be "
        "marked `@torch.jit.export`, or traced with `torch.jit.trace_module`.",
    )
    component: Literal["encoder", "decoder"] | None = Field(
        None,
        description="The part of a Hugging Face encoder-decoder to convert. If it is unset, the "
        "whole model becomes one graph.",
    )
    state: Literal["refuse", "explicit"] = Field(
        "refuse",
        description="What to do with a TorchScript or `.pt2` model whose results depend on "
        "earlier calls. `refuse` fails the job with `stateful-model`. `explicit` turns each "
        "attribute that the model changes into an input `state.PATH` and an output "
        "`next_state.PATH`, and writes the values for the first call to `state.npz`.",
    )
    target: TargetName = Field(
        "tensorrt",
        description="What to make. Every target also gives the verified `model.onnx`.\n"
        "- `tensorrt`: a TensorRT engine, `model.engine`.\n"
        "- `onnx`: the ONNX file alone.\n"
        "- `executorch`: an ExecuTorch program for XNNPACK, `model.pte`.\n"
        "- `dlc`: a Qualcomm DLC file, `model.dlc`. It needs fixed shapes.",
    )
    precision: Precision = Field(
        "fp32",
        description="The precision to compute in. `fp32` keeps the model's own types, and the "
        "others are for the targets `tensorrt` and `onnx`. `int8` and `fp8` need samples to "
        "calibrate on, unless the model is already quantized. `bf16` needs a GPU of compute "
        "capability 8.0, and a `tensorrt_release`, if one is named, of 10.14 or later. `fp8` "
        "needs compute capability 8.9 and TensorRT 10.3.",
    )
    io_precision: Literal["fp32", "fp16", "bf16"] = Field(
        "fp32",
        description="The type of the inputs and outputs that are float32 in the model. `fp16` "
        "needs `precision` to be `fp16`, `int8` or `fp8`, and `bf16` needs it to be `bf16`. Their "
        "rounding counts against the tolerance. Neither can be combined with explicit `state`.",
    )
    accuracy: Accuracy | None = Field(
        None,
        description="The accuracy budget, which only `int8` and `fp8` take. If it is unset, the "
        "defaults of its fields apply.",
    )
    engine: EngineOptions = Field(
        default_factory=EngineOptions,
        description="The options of TensorRT's builder, including several optimization profiles.",
    )
    bundles: list[BundleName] = Field(
        default_factory=list,
        max_length=2,
        description="Archives to make for deployment, with the target `tensorrt` or `onnx`. "
        "`device` gives `device.zip`, which builds and checks an engine on another machine. "
        "`triton` gives `triton.zip`, a model repository for Triton Inference Server.",
    )
    tensorrt_release: str | None = Field(
        None,
        description="The TensorRT or JetPack release that will build the engine elsewhere, such "
        "as `8.6` or `JetPack 6.1`. A name with no minor number, such as `10.x`, means the oldest "
        "of that series. The job makes a graph for that release and builds no engine: `target` "
        "becomes `onnx`, and `bundles` defaults to `device`.",
    )
    repairs: RepairLevel = Field(
        "safe",
        description="Which repairs may rewrite the graph where the target cannot build it "
        "correctly.\n"
        "- `safe`: those that keep the model's inputs, outputs and values.\n"
        "- `all`: also those that change inputs or outputs. For any TensorRT, every output whose "
        "size depends on the data is then padded, and an integer type may be widened.\n"
        "- `none`: no repair is made, and no cure is tried on a wrong engine.",
    )
    pad_to: StrictInt | None = Field(
        None,
        ge=1,
        le=MAX_ELEMENTS,
        description="The most rows to keep wherever their number depends on the data, as in "
        "`boxes[scores > 0.7]`. If it is unset, padding has capacity for as many as the shapes "
        "allow. If it can cut any rows, it needs `repairs` to be `all`, and the graph gains the "
        "output that the report's `overflow` names. It has no effect if `repairs` is `none`.",
    )
    max_repair_nodes: StrictInt = Field(
        20_000,
        ge=1,
        description="The most nodes that one repair may add. A repair that needs more is not made.",
    )
    max_repair_megabytes: StrictInt = Field(
        4096,
        ge=1,
        description="The size in MiB of the largest tensor that a repair may add, at the maximum "
        "shapes. A repair that needs more is not made.",
    )
    cache: Switch = Field(
        True,
        description="Whether an earlier job's result or recipe may be used. `false` converts from "
        "the start.",
    )
    pool: PoolName | None = Field(
        None,
        description="The pool of workers that runs the job. The default is the pool `default`. "
        "`modelkiln convert` and the library have no pools, and run the job themselves.",
    )
    callback: None = Field(
        None,
        description="A URL that the service calls when the job ends, with the secret that signs "
        'the call: `{"url": "https://…", "secret": "whsec_…"}`. No reply shows it. `modelkiln '
        "convert` and the library refuse it.",
    )
    tolerance: Tolerance | None = Field(
        None,
        description="How far the results may be from the model's. By default, a float may be off "
        "by 0.001 of its value plus 0.0001 of the scale of its channel. Those shares are 0.01 and "
        "0.005 in fp16, and 0.08 and 0.04 in bf16. `int8` and `fp8` are judged by `accuracy`.",
    )
    require_validation: Switch = Field(
        False,
        description="Whether to fail if `verify` cannot run, or if something was built and "
        "`validate` cannot run it, as on a worker with no GPU. Otherwise the stage is skipped "
        "with a warning. With `tensorrt_release`, it needs `target` to be set to `onnx`.",
    )
    opset: StrictInt | None = Field(
        None,
        ge=OLDEST_OPSET,
        le=NEWEST_OPSET,
        description="The ONNX opset of `model.onnx`. The default is 18, or an ONNX upload's own, "
        "and is raised if an operator, a fusion or the precision needs a newer one. With "
        "`tensorrt_release`, it is at most the newest that the release reads. Setting it allows "
        "only the fused operators of that opset, so 18 turns fusion off.",
    )
    output_names: list[Name] | None = Field(
        None,
        description=f"One name for each output, up to {MAX_OUTPUTS:,}. If it is unset, the keys "
        "of a dict or the fields of a named tuple become the names. Other outputs are `output`, "
        "or `output_0`, `output_1` and so on.",
    )
    name: Text | None = Field(
        None,
        description="Text for finding the job in the service. The default is the name of the "
        "uploaded file.",
    )
    labels: dict[Name, Text] = Field(
        default_factory=dict,
        max_length=MAX_LABELS,
        description="Keys and values of your own, for finding the job in the service.",
    )

    _read_target = field_validator("target", mode="before")(notation.target)
    _read_precision = field_validator("precision", "io_precision", mode="before")(
        notation.precision
    )
    _read_keywords = field_validator("state", "repairs", "component", mode="before")(
        notation.keyword
    )
    _read_integers = field_validator(
        "opset", "pad_to", "max_repair_nodes", "max_repair_megabytes", mode="before"
    )(notation.integer)

    _read_release = field_validator("tensorrt_release", mode="before")(releases.read_name)

    @model_validator(mode="before")
    @classmethod
    def _leave_building_to_the_release(cls, fields: Any) -> Any:
        """No engine is built for a release that is named, so the job is one for ONNX."""
        if not isinstance(fields, dict) or fields.get("tensorrt_release") is None:
            return fields
        if (target := notation.target(fields.get("target", "tensorrt"))) not in (
            "tensorrt",
            "onnx",
        ):
            return fields
        if target == "tensorrt" and notation.switch(fields.get("require_validation")) is True:
            raise field_error(
                "require_validation",
                "no engine is built or run for a tensorrt_release; remove it, or set the target "
                "to onnx to require only `verify`",
            )
        return fields | {"target": "onnx", "bundles": fields.get("bundles") or ["device"]}

    @field_validator("output_names", "labels", mode="before")
    @classmethod
    def _limit_names(cls, value: Any, info: ValidationInfo) -> Any:
        """Before the items are checked, each of which could add an error."""
        most = MAX_LABELS if info.field_name == "labels" else MAX_OUTPUTS
        if isinstance(value, dict | list | tuple) and len(value) > most and not cls.is_stored:
            raise ValueError(f"has {len(value):,} items, and the limit is {most:,}")
        return value

    @field_validator("engine", mode="before")
    @classmethod
    def _limit_profiles(cls, value: Any) -> Any:
        profiles = value.get("profiles") if isinstance(value, dict) and not cls.is_stored else None
        for number, inputs in enumerate(profiles if isinstance(profiles, list) else ()):
            if isinstance(inputs, list) and len(inputs) > MAX_INPUTS:
                message = f"has {len(inputs):,} items, and the limit is {MAX_INPUTS:,}"
                raise field_error(f"profiles[{number}]", message)
        return value

    @field_validator("inputs", mode="before")
    @classmethod
    def _refuse_unordered_inputs(cls, value: Any) -> Any:
        if isinstance(value, dict):
            raise ValueError(
                'must be a list, since order matters: [{"name": "x", "shape": [1, 3]}]. '
                "In YAML, start each input with a dash"
            )
        return [value] if isinstance(value, str) else value

    @field_validator("axes", "constants", "labels", "engine", mode="before")
    @classmethod
    def _read_empty_section(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("bundles", mode="before")
    @classmethod
    def _read_bundles(cls, value: Any) -> Any:
        names = value.split(",") if isinstance(value, str) else value or []
        return [*map(notation.keyword, names)] if isinstance(names, list) else value

    @field_validator("constants", mode="before")
    @classmethod
    def _limit_constants(cls, value: Any) -> Any:
        level, count = [value], 0
        for _ in range(MAX_NESTING):
            level = [
                part
                for item in level
                if isinstance(item, dict | list)
                for part in (item.values() if isinstance(item, dict) else item)
            ]
            if (count := count + len(level)) > MAX_CONSTANT_VALUES and not cls.is_stored:
                raise ValueError(f"is past the limit of {MAX_CONSTANT_VALUES:,} values")
        if level:
            raise ValueError(f"is nested more than {MAX_NESTING} deep")
        return value

    @field_validator("callback", mode="before")
    @classmethod
    def _refuse_callbacks(cls, value: Any) -> Any:
        if value is not None:
            raise ValueError(
                "needs the service, and is not available in `modelkiln convert` or the library; "
                "remove it, or submit the job to `modelkiln serve`"
            )

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        TARGET_FACTS[self.target].check(self.precision, self.inputs or (), self.bundles)
        check_against(self.engine, self.target, self.precision, self.inputs, self.bundles)
        return self

    @model_validator(mode="after")
    def _check_release(self) -> Self:
        if name := self.tensorrt_release:
            if self.target != "onnx":
                raise field_error("tensorrt_release", f"is not for the target {self.target}")
            releases.check_against(name, self.precision, self.opset, self.engine)
        return self

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        if self.axes and self.inputs is not None:
            raise field_error("axes", "cannot go with `inputs`, which has its own ranges")
        return self

    @model_validator(mode="after")
    def _check_accuracy(self) -> Self:
        if self.accuracy and not self.is_quantizing:
            message = f"is for int8 and fp8; {self.precision} is judged by `tolerance`"
            raise field_error("accuracy", message)
        return self

    @model_validator(mode="after")
    def _check_io_precision(self) -> Self:
        if self.io_precision == "fp32":
            return self
        if self.io_precision != ("fp16" if self.is_quantizing else self.precision):
            fitting = "fp16, int8 or fp8" if self.io_precision == "fp16" else "bf16"
            message = f"{self.io_precision} needs `precision` to be {fitting}, not {self.precision}"
            raise field_error("io_precision", message)
        if self.state == "explicit":
            raise field_error("io_precision", "cannot go with explicit state, which stays float32")
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [item.name for item in self.inputs or ()]
        if (index := _first_repeat(names)) is not None:
            raise field_error(f"inputs[{index}].name", f"'{names[index]}' names two inputs")
        names += self.output_names or ()
        if (index := _first_repeat(names)) is not None:
            raise field_error("output_names", f"'{names[index]}' names two tensors")
        return self

    @property
    def is_quantizing(self) -> bool:
        return self.precision in QUANTIZED

    @property
    def repaired_for(self) -> TargetName:
        """The target whose rules may rewrite the graph."""
        return "tensorrt" if self.tensorrt_release else self.target

    is_stored: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check_named_axes(self) -> Self:
        relations.check(self.inputs or (), is_stored=self.is_stored)
        return self


class StoredSpec(Spec):
    """A spec that was accepted once, perhaps by an earlier release."""

    is_stored = True

    @classmethod
    def read(cls, value: Any) -> Spec:
        return value if isinstance(value, Spec) else cls.model_validate(value)


def _first_repeat(names: Sequence[str]) -> int | None:
    seen: set[str] = set()
    for index, name in enumerate(names):
        if name in seen:
            return index
        seen.add(name)
    return None
