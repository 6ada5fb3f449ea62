"""Writes config.pbtxt, whose values follow the source of Triton's core and of its two back ends.

Names, types and sizes come from the loaded engine, or else from the ONNX file. A dynamic size is
-1, and a tensor with no axes is sent with the shape [1]. The counts of padded outputs and the
overflow flag are outputs like any other, and the client must apply them. To rename the model,
change both `name` and its folder.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from modelkiln.runners.engines import DYNAMIC, Binding

MODEL = "model"


@dataclass(frozen=True)
class Config:
    is_plan: bool
    bindings: Sequence[Binding]
    max_batch_size: int
    """0 makes Triton take each request as it is."""
    profiles: int = 1
    dla_core: int | None = None
    tf32: bool = False

    @property
    def platform(self) -> str:
        return "tensorrt_plan" if self.is_plan else "onnxruntime_onnx"

    def text(self) -> str:
        return "\n".join(self._lines()) + "\n"

    def _lines(self) -> Iterator[str]:
        yield f'name: "{MODEL}"'
        yield f'platform: "{self.platform}"'
        yield f"max_batch_size: {self.max_batch_size}"
        for binding in self.bindings:
            # Triton has no tensor without axes, and no fixed size of 0.
            dims = [size or DYNAMIC for size in binding.dims[bool(self.max_batch_size) :]]
            yield f"{'input' if binding.is_input else 'output'} {{"
            yield f"  name: {_quoted(binding.name)}"
            kind = binding.dtype.replace("bfloat", "bf").replace("float", "fp")
            yield f"  data_type: TYPE_{kind.upper()}"
            yield f"  dims: {dims or [1]}"
            if self.max_batch_size and not dims:
                yield "  reshape { shape: [] }"
            if binding.holds_sizes:
                yield "  is_shape_tensor: true"
            yield "}"
        if self.max_batch_size:
            yield "dynamic_batching {}"
        if self.is_plan:
            yield "instance_group {"
            yield "  kind: KIND_GPU"
            yield from (f'  profile: "{index}"' for index in range(self.profiles))
            if self.dla_core is not None:
                yield f"  secondary_devices {{ kind: KIND_NVDLA device_id: {self.dla_core} }}"
            yield "}"
        elif not self.tf32:
            yield "# On a GPU, ONNX Runtime would otherwise round float32 products to three digits."
            yield "optimization { execution_accelerators { gpu_execution_accelerator {"
            yield '  name: "cuda"'
            yield '  parameters { key: "use_tf32" value: "0" }'
            yield "} } }"


def _quoted(text: str) -> str:
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode()) + '"'
