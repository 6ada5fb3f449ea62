"""How TensorRT is to build an engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import FailFast, Field, StrictInt, field_validator, model_validator

from modelkiln.contracts import notation
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.fields import Closed, Switch, field_error
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.listed_profiles import Misfit, Profile, fitted

_NOT_OF_A_PROFILE = ("dtype", "axes", "multiple_of", "low", "high", "values", "into")


class EngineOptions(Closed):
    """The options of TensorRT's builder.

    No option is ignored: one that the installed TensorRT cannot honour fails the job with
    `option-unavailable`. The options need the target `tensorrt`, or `onnx` with a device bundle,
    whose `trtexec` command then carries them. TensorRT-RTX has each one unless its description says
    otherwise. A release that an option needs is the oldest that has it.
    """

    profiles: list[Annotated[list[Input], FailFast()]] = Field(
        default_factory=list,
        max_length=32,
        description="The engine's optimization profiles, in order. If it is empty, one profile "
        "spans the whole shape range. Each is a list of inputs with only `name`, `shape`, "
        "`min_shape` and `max_shape`, and must lie inside the range of the spec's `inputs`. An "
        "input that a profile leaves out keeps its range, except in axes that it shares with a "
        "listed input. A device bundle with several profiles needs TensorRT 10.0. In `trtexec`: "
        "`--profile`, `--minShapes`, `--optShapes` and `--maxShapes`.",
    )
    workspace_megabytes: StrictInt | None = Field(
        None,
        ge=1,
        le=2**24,
        description="The most scratch memory that a layer may use, in MiB. If it is unset, the "
        "builder's default applies. In `trtexec`: `--memPoolSize=workspace:`.",
    )
    optimization_level: StrictInt | None = Field(
        None,
        ge=0,
        le=5,
        description="How hard the builder searches for fast kernels, where 0 is the quickest "
        "build. If it is unset, the builder's default of 3 applies, and a cure for a wrong engine "
        "may lower it. It needs TensorRT 8.6. In `trtexec`: `--builderOptimizationLevel`.",
    )
    tf32: Switch = Field(
        False,
        description="Allows faster float32 products that keep only about three digits, so "
        "`validate` may need a wider `tolerance`. TensorRT's own default is to allow them. In "
        "`trtexec`: the opposite of `--noTF32`.",
    )
    version_compatible: Switch = Field(
        False,
        description="Lets later releases of the same major version load the engine. Classic "
        "TensorRT then embeds its lean runtime, so the program that loads the engine must set "
        "`engine_host_code_allowed`. TensorRT-RTX embeds none. It needs TensorRT 8.6. In "
        "`trtexec`: `--versionCompatible`.",
    )
    hardware_compatibility: Literal["ampere_plus", "same_compute_capability"] | None = Field(
        None,
        description="Lets other GPUs load the engine. `ampere_plus` needs TensorRT 8.6, and "
        "`same_compute_capability` needs 10.9. TensorRT-RTX does not have it, since its engines "
        "already run on several GPUs. In `trtexec`: `--hardwareCompatibilityLevel`.",
    )
    dla_core: StrictInt | None = Field(
        None,
        ge=0,
        le=255,
        description="Builds for this deep learning accelerator (DLA) of a Jetson, on which "
        "`validate` then runs the engine. It needs fixed shapes, in `inputs` or in every profile, "
        "and `precision` to be `fp16` or `int8`. It needs TensorRT 10.7 or earlier, or 11.4.1, "
        "and only the latter takes `int8`. TensorRT-RTX does not have it. In `trtexec`: "
        "`--useDLACore`.",
    )
    gpu_fallback: Switch = Field(
        False,
        description="Runs on the GPU the layers that the DLA cannot run. It needs `dla_core`. "
        "TensorRT-RTX does not have it. In `trtexec`: `--allowGPUFallback`.",
    )
    refit: Switch = Field(
        False,
        description="Lets the weights be replaced later, by their names in `model.onnx`. The job "
        "then folds no batch normalization and merges no equal weights. TensorRT-RTX needs a GPU "
        "to build with it. In `trtexec`: `--refit`.",
    )
    strip_weights: Switch = Field(
        False,
        description="Leaves the weights out of the engine. The program that loads it must refit "
        "it from `model.onnx`, with TensorRT's `OnnxParserRefitter`. It cannot be combined with a "
        "DLA or the Triton bundle. It needs TensorRT 10.0, and TensorRT-RTX needs a GPU to build "
        "with it. In `trtexec`: `--stripWeights`.",
    )
    weight_streaming: Switch = Field(
        False,
        description="Lets weights stay in the host's memory, for a model that the GPU cannot "
        "hold. The program that loads the engine sets the streaming budget, and `validate` uses "
        "TensorRT's automatic one. It cannot be combined with a DLA. It needs TensorRT 10.1. In "
        "`trtexec`: `--allowWeightStreaming`.",
    )
    sparsity: Switch = Field(
        False,
        description="Allows faster kernels for weights in which two of every four values are "
        "already zero. No weight is changed. In `trtexec`: `--sparsity=enable`.",
    )
    timing_cache: Switch | None = Field(
        None,
        description="Whether to reuse the kernel timings of earlier builds. If it is unset, the "
        "cache is used wherever one can be kept: on a worker, or in the folder that "
        "`MODELKILN_TIMING_CACHE` or the library's `timing_cache` names. `true` fails the job "
        "where none can be kept, and `false` neither reads nor writes it. TensorRT-RTX does not "
        "have it. In `trtexec`: `--timingCacheFile`.",
    )

    _read_integers = field_validator(
        "workspace_megabytes", "optimization_level", "dla_core", mode="before"
    )(notation.integer)
    _read_keyword = field_validator("hardware_compatibility", mode="before")(notation.keyword)

    @field_validator("profiles", mode="before")
    @classmethod
    def _read_profiles(cls, value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(item, dict | str) for item in value):
            raise ValueError(
                "must be a list of profiles, each a list of inputs: "
                '[[{"name": "x", "shape": [1, 3]}], [{"name": "x", "shape": [8, 3]}]]'
            )
        return [] if value is None else value

    @model_validator(mode="after")
    def _check_profiles(self) -> Self:
        for number, inputs in enumerate(self.profiles):
            if not inputs:
                raise field_error(f"profiles[{number}]", "is empty; name at least one input")
            names: set[str] = set()
            for index, item in enumerate(inputs):
                place = f"profiles[{number}][{index}]"
                if item.name in names:
                    raise field_error(f"{place}.name", f"'{item.name}' is in this profile twice")
                names.add(item.name)
                for field in _NOT_OF_A_PROFILE:
                    if getattr(item, field) is not None:
                        raise field_error(
                            f"{place}.{field}", "belongs in `inputs`; a profile has only shapes"
                        )
        return self

    @model_validator(mode="after")
    def _check_dla(self) -> Self:
        if self.gpu_fallback and self.dla_core is None:
            raise field_error("gpu_fallback", "is for a DLA; set dla_core too, or remove it")
        for field in ("strip_weights", "weight_streaming"):
            if getattr(self, field) and self.dla_core is not None:
                raise field_error(field, "is for a GPU; remove it, or remove dla_core")
        return self

    def given(self) -> list[str]:
        """The fields that differ from their defaults."""
        return list(self.model_dump(exclude_defaults=True))

    def profiles_in(self, shapes: ShapeRange) -> list[Profile]:
        """Raises Misfit."""
        profiles = fitted(shapes, self.profiles or [[]])
        if self.dla_core is not None and any(p.least != p.most for p in profiles):
            raise Misfit(
                "engine.dla_core",
                "a DLA takes only fixed shapes; give each input one shape, here or in each profile",
            )
        return profiles


def check_against(
    options: EngineOptions,
    target: str,
    precision: str,
    inputs: Sequence[Input] | None,
    bundles: Sequence[str],
) -> None:
    """Raises a field error for options that the rest of the spec rules out."""
    for index, item in enumerate(inputs or ()):
        if "device" in bundles and not set(item.name).isdisjoint(",'"):
            raise field_error(
                f"inputs[{index}].name",
                "has a comma or an apostrophe, which trtexec cannot be given",
            )
    if not (given := options.given()):
        return
    if target != "tensorrt" and not (target == "onnx" and "device" in bundles):
        raise field_error(
            f"engine.{given[0]}",
            f"is for TensorRT's builder, which the target {target} does not use; set the target "
            'to tensorrt, or to onnx with "bundles": ["device"] to build on another machine',
        )
    if options.strip_weights and "triton" in bundles:
        raise field_error(
            "engine.strip_weights",
            "makes an engine that must be refitted before it runs, which Triton does not do; "
            "remove it, or the triton bundle",
        )
    if options.dla_core is not None and precision not in ("fp16", "int8"):
        raise field_error(
            "engine.dla_core", f"a DLA does not compute in {precision}; use fp16 or int8"
        )
    if inputs is not None:
        try:
            options.profiles_in(ShapeRange(inputs))
        except Misfit as misfit:
            raise field_error(misfit.field, misfit.message) from None
