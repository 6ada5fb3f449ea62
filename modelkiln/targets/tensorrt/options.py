"""Puts the spec's options to the builder, and reads each back, since it silently ignores some.

No option is ever ignored: one that does not hold fails the job with `option-unavailable`.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from modelkiln.contracts.codes import Code
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.refusal import Refusal
from modelkiln.targets.tensorrt.flavour import Flavour

log = logging.getLogger(__name__)

_ELSEWHERE = (
    'Or build on the device itself: with "target": "onnx" and "bundles": ["device"], the job '
    "writes the trtexec command for these options."
)
_WITHOUT_DLA = (10, 8, 0), (11, 4, 0)
"""The first and the last release with no DLA. 10.7 and earlier support one, and so does 11.4.1."""
_FLAGS = {
    "tf32": "TF32",
    "version_compatible": "VERSION_COMPATIBLE",
    "gpu_fallback": "GPU_FALLBACK",
    "refit": "REFIT",
    "strip_weights": "STRIP_PLAN",
    "weight_streaming": "WEIGHT_STREAMING",
    "sparsity": "SPARSE_WEIGHTS",
}


def unavailable(field: str, why: str, *hints: str, detail: object = None) -> Refusal:
    return Refusal(
        Code.OPTION_UNAVAILABLE,
        f"The option engine.{field} cannot be honoured: {why}",
        *(hints or ("Remove it, or send the job to a pool whose workers have it.", _ELSEWHERE)),
        detail=detail,
    )


def require_dla(flavour: Flavour, core: int, cores: int) -> None:
    """Raises a Refusal unless the core is among those that a builder or a runtime finds."""
    if core < cores:
        return
    has = f"the DLA cores 0 to {cores - 1}" if cores else "no DLA"
    why = f"{flavour.title} finds {has} on this machine."
    release = tuple(map(int, re.findall(r"\d+", flavour.version)[:3]))
    if not cores and _WITHOUT_DLA[0] <= release <= _WITHOUT_DLA[1]:
        why += " Releases 10.8 to 11.4.0 support none on Linux; 10.7 and 11.4.1 do."
    raise unavailable("dla_core", why)


@dataclass(frozen=True)
class Settings:
    flavour: Flavour
    options: EngineOptions
    has_gpu: bool = False

    @property
    def is_weakly_typed(self) -> bool:
        """TensorRT 10 runs a DLA by its flag for FP16, which strong types rule out.

        It may then lower a layer that the graph keeps in float32, which only `validate` shows.
        """
        return self.options.dla_core is not None and hasattr(self.flavour.api.BuilderFlag, "FP16")

    def config(self, builder: Any) -> Any:
        """Raises a Refusal for an option that does not hold."""
        api, options, config = self.flavour.api, self.options, builder.create_builder_config()
        if hasattr(api.BuilderFlag, "TF32"):  # on by default; costs three digits
            config.clear_flag(api.BuilderFlag.TF32)
        if options.dla_core is not None:
            self._set_dla(builder, config, options.dla_core)
        for field, flag in _FLAGS.items():
            if getattr(options, field):
                self._set_flag(config, field, flag)
        if options.version_compatible and self.flavour.is_rtx:  # which has no lean runtime
            self._set_flag(config, "version_compatible", "EXCLUDE_LEAN_RUNTIME")
        if options.strip_weights and not options.refit:  # which lets it optimize as ever
            self._set_flag(config, "strip_weights", "REFIT_IDENTICAL")
        if options.weight_streaming:
            self._confirm(
                "weight_streaming", hasattr(api.ICudaEngine, "weight_streaming_budget_v2")
            )
        for field in ("refit", "strip_weights"):
            if getattr(options, field) and not self.has_gpu:
                why = f"{self.flavour.title} needs a GPU to build a refittable engine."
                raise unavailable(field, why)
        if options.workspace_megabytes is not None:
            pool, size = api.MemoryPoolType.WORKSPACE, options.workspace_megabytes * 2**20
            config.set_memory_pool_limit(pool, size)
            self._confirm("workspace_megabytes", config.get_memory_pool_limit(pool) == size)
        if (level := options.optimization_level) is not None:
            self._set(config, "optimization_level", "builder_optimization_level", level)
        if name := options.hardware_compatibility:
            kind = getattr(api.HardwareCompatibilityLevel, name.upper(), None)
            self._set(config, "hardware_compatibility", "hardware_compatibility_level", kind)
        # Without it, the engine inspector knows only the layers' names.
        config.profiling_verbosity = api.ProfilingVerbosity.DETAILED
        return config

    def check_quantized(self) -> None:
        """Raises a Refusal if the options rule out a graph with Q/DQ nodes."""
        if self.is_weakly_typed:
            raise unavailable(
                "dla_core",
                f"in {self.flavour.title} a DLA takes int8 only by implicit quantization, and this "
                "graph has its scales in QuantizeLinear and DequantizeLinear nodes.",
                'For the DLA, set "precision": "fp16" and upload a model that is not quantized.',
                "Or remove dla_core and gpu_fallback, to run int8 on the GPU.",
            )

    def fit_to_layers(self, config: Any, layers: Sequence[Any]) -> None:
        """The part of the DLA's settings that depends on the network."""
        if any(layer.type.name in ("QUANTIZE", "DEQUANTIZE") for layer in layers):
            self.check_quantized()
        if self.is_weakly_typed:
            for flag in ("FP16", "PREFER_PRECISION_CONSTRAINTS"):
                self._set_flag(config, "dla_core", flag)
        # With the fallback, the builder would put all on the GPU and only warn.
        if not (count := sum(map(config.can_run_on_DLA, layers))):
            raise unavailable("dla_core", "the DLA can run no layer of this model.", "Remove it.")
        log.info("The DLA can run %d of %d layers.", count, len(layers))

    def _set_dla(self, builder: Any, config: Any, core: int) -> None:
        require_dla(self.flavour, core, builder.num_DLA_cores)
        self._set(config, "dla_core", "default_device_type", self.flavour.api.DeviceType.DLA)
        self._set(config, "dla_core", "DLA_core", core)

    def _set_flag(self, config: Any, field: str, name: str) -> None:
        flag = getattr(self.flavour.api.BuilderFlag, name, None)
        self._confirm(field, flag is not None)
        config.set_flag(flag)
        self._confirm(field, config.get_flag(flag))

    def _set(self, config: Any, field: str, attribute: str, value: object) -> None:
        self._confirm(field, value is not None and hasattr(config, attribute))
        setattr(config, attribute, value)
        self._confirm(field, getattr(config, attribute) == value)

    def _confirm(self, field: str, holds: bool) -> None:
        if not holds:
            value = getattr(self.options, field)
            setting = "it" if value is True else f"the value {value}"
            raise unavailable(field, f"{self.flavour.title} does not support {setting}.")
