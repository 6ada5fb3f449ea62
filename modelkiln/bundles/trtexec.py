"""The trtexec command for a spec, in each of the dialects that TensorRT has had.

The flags follow trtexec's source from 8.2 to 11.1. From 10.0 on, `--stronglyTyped` takes the
precision from the graph. Before that, and for a DLA before 11, `--fp16` and `--int8` allow the
types, and from 8.4 on `--layerPrecisions` pins the layers that are kept in float32.

If a release lacks something that the job needs, its branch of build.sh stops and names that.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import Dimension
from modelkiln.contracts.plugins import Plugin
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.releases import DLA_TAKES_QDQ_SINCE, FP8_SINCE, Release, lacking_option
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.releases import fitting
from modelkiln.validate.size_inputs import size_inputs

_DIALECTS = [
    Release(*first)
    for first in ((11, 0), (10, 9), (10, 3), (10, 1), (10, 0), (8, 6), (8, 4), (8, 2))
]
"""The first release of each."""
_HARDWARE = {"ampere_plus": "ampere+", "same_compute_capability": "sameComputeCapability"}
_NOT_LAYERS = {"Cast", "Constant", "QuantizeLinear", "DequantizeLinear", "Identity", "If", "Loop"}
_ONE_LAYER = {
    *("Abs", "Add", "Concat", "Conv", "Cos", "Div", "Erf", "Exp", "Gather", "Log", "MatMul", "Mul"),
    *("Neg", "Pow", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Reshape"),
    *("Sigmoid", "Sin", "Slice", "Sqrt", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze"),
}
_SEPARATORS = frozenset(",'")
_SCRIPT = """\
#!/bin/sh
# Builds model.engine with the command for the TensorRT that is installed. TRTEXEC may name the
# program. Further arguments go to it.
set -eu
cd "$(dirname "$0")"
trtexec=${TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}
version=$("$trtexec" --help 2>&1 | sed -n 's/.*\\[TensorRT v\\([0-9][0-9]*\\).*/\\1/p' | head -n 1)
refuse() {
  echo "$1" >&2
  exit 2
}
[ -n "$version" ] || refuse "$trtexec does not run, or gives no version. Set TRTEXEC to its path."
rm -f model.engine

"""


class Lacking(Exception):
    """Why a release cannot build the bundle, as a sentence."""


@dataclass
class Commands:
    order: BuildOrder
    model: ir.Model
    plugins: Sequence[Plugin]
    oldest: Release = _DIALECTS[-1]

    @property
    def releases(self) -> list[Release]:
        """The first of each dialect that the graph is for, from the newest."""
        return [*(release for release in _DIALECTS if release > self.oldest), self.oldest]

    def script(self) -> str:
        """Releases that share a command share a branch."""
        branches: dict[str, Release] = {}
        for release in self.releases:
            try:
                words = map(shlex.quote, self.arguments(release))
                branch = " \\\n    ".join(['"$trtexec"', *words, '"$@"'])
            except Lacking as why:
                branch = f"refuse {shlex.quote(str(why))}"
            branches[branch] = release
        tests = [
            f'if [ "$version" -ge {_number(release)} ]; then  # from {release}\n  {branch}'
            for branch, release in branches.items()
        ]
        oldest = shlex.quote(f"This bundle needs {self.oldest.title} or later.")
        return _SCRIPT + "\nel".join(tests) + f"\nelse\n  refuse {oldest}\nfi\n"

    def arguments(self, release: Release) -> list[str]:
        """Raises Lacking, since an option must never be dropped."""
        if lacking := lacking_option(release, self.order.options):
            raise Lacking(f"{lacking[1]}.")
        for _, what in fitting.misread(self.model, release):
            raise Lacking(
                f"This TensorRT {what}. Convert the model again with "
                "tensorrt_release set to this TensorRT or JetPack."
            )
        return [
            "--onnx=model.onnx",
            "--saveEngine=model.engine",
            *self._precision(release),
            *self._profiles(release),
            *self._options(release),
            *self._plugins(release),
            "--skipInference" if release >= (8, 6) else "--buildOnly",
        ]

    def _precision(self, release: Release) -> Iterator[str]:
        """Without strong typing, flags allow each type, and the builder may then lower any layer.

        A DLA takes no strongly typed network before 11.
        """
        nodes = list(self.model.graph.all_nodes())
        types = {v.dtype for node in nodes for v in (*node.inputs, *node.outputs) if v is not None}
        if ir.DataType.BFLOAT16 in types:
            _need(release, (10, 0), "bf16")
        if ir.DataType.FLOAT8E4M3FN in types:
            _need(release, FP8_SINCE, "fp8")
        if any(_has_half_scales(node) for node in nodes):
            _need(release, (10, 0), "A quantized graph with layers in float16")
        if release >= (11, 0) or (release >= (10, 0) and self.order.options.dla_core is None):
            yield "--stronglyTyped"
            return
        if any(node.op_type == "DequantizeLinear" for node in nodes):
            if self.order.options.dla_core is not None:
                _need(release, DLA_TAKES_QDQ_SINCE, "An int8 graph with Q/DQ nodes on a DLA")
            yield "--int8"
        if ir.DataType.FLOAT16 in types:
            yield "--fp16"
            if pins := _pins(nodes):
                _need(release, (8, 4), "Keeping layers of an fp16 graph in float32")
                yield "--precisionConstraints=obey"
                yield f"--layerPrecisions={','.join(pins)}"

    def _profiles(self, release: Release) -> Iterator[str]:
        shapes = self.order.shapes
        profiles = profiles_of(shapes, self.order.options)
        dynamic = [
            n for n, axes in shapes.axes.items() if any(isinstance(a, Dimension) for a in axes)
        ]
        if unspeakable := [name for name in (*dynamic, *self._values) if _SEPARATORS & set(name)]:
            raise Refusal(
                Code.SPEC_MISMATCH,
                f"trtexec cannot be given the range of the input {unspeakable[0]!r}, since it "
                "splits its arguments at commas and single quotes.",
                "Give that input another name in the spec.",
            )
        for index, profile in enumerate(profiles if dynamic or self._values else ()):
            if len(profiles) > 1:
                yield f"--profile={index}"
            ends = {"min": profile.least, "opt": profile.usual, "max": profile.most}
            for end, (flag, sizes) in enumerate(ends.items()):
                at = shapes.shapes_at(sizes)
                # Of an input that holds sizes, trtexec takes the values in place of the shape.
                given = {name: at[name] for name in dynamic}
                given |= {name: values[end] for name, values in self._values.items()}
                items = (f"{name}:{'x'.join(map(str, row))}" for name, row in given.items())
                yield f"--{flag}Shapes={','.join(items)}"

    @cached_property
    def _values(self) -> dict[str, list[list[int]]]:
        return size_inputs(self.order)

    def _options(self, release: Release) -> Iterator[str]:
        options = self.order.options
        if not options.tf32:
            yield "--noTF32"
        if size := options.workspace_megabytes:
            yield f"--memPoolSize=workspace:{size}" if release >= (8, 4) else f"--workspace={size}"
        if options.optimization_level is not None:
            yield f"--builderOptimizationLevel={options.optimization_level}"
        if options.version_compatible:
            yield "--versionCompatible"
        if level := options.hardware_compatibility:
            yield f"--hardwareCompatibilityLevel={_HARDWARE[level]}"
        if options.dla_core is not None:
            yield f"--useDLACore={options.dla_core}"
        if options.gpu_fallback:
            yield "--allowGPUFallback"
        if options.refit:
            yield "--refit"
        if options.strip_weights:
            yield "--stripWeights"
        if options.weight_streaming:
            yield "--allowWeightStreaming"
        if options.sparsity:
            yield "--sparsity=enable"
        if options.timing_cache is not False:
            yield "--timingCacheFile=timing.cache"

    def _plugins(self, release: Release) -> Iterator[str]:
        if any(plugin.interface == "V3" for plugin in self.plugins):
            _need(release, (10, 0), "An IPluginV3 plugin")
        for library, how in {p.library: p.loaded_as for p in self.plugins if p.library}.items():
            if how == "python":
                raise Refusal(
                    Code.SPEC_MISMATCH,
                    f"The model needs a plugin from {library}, and trtexec loads no Python.",
                    "Build the plugin as a shared library, or leave the device bundle out.",
                )
            if how == "dynamic":
                _need(release, (8, 6), "A plugin library that does not register itself")
            yield f"--{f'{how}Plugins' if release >= (8, 6) else 'plugins'}=plugins/{library}"


def _has_half_scales(node: ir.Node) -> bool:
    return node.op_type == "DequantizeLinear" and node.outputs[0].dtype == ir.DataType.FLOAT16


def _need(release: Release, since: tuple[int, int], what: str) -> None:
    if release < since:
        raise Lacking(f"{what} needs {Release(*since).title} or later.")


def _number(release: Release) -> int:
    """As trtexec prints it: 8502 for 8.5.2, and 100300 for 10.3.0."""
    major, minor = release
    return major * (10_000 if major >= 10 else 1000) + minor * 100


def _pins(nodes: Sequence[ir.Node]) -> list[str]:
    """Names the layers that stay in float32, or else all that need not.

    The parser names one layer after each node, and leaves any other that it makes unnamed.
    """

    def of_type(dtype: ir.DataType) -> list[ir.Node]:
        return [n for n in nodes if n.op_type not in _NOT_LAYERS and n.outputs[0].dtype == dtype]

    kept = of_type(ir.DataType.FLOAT)
    if all(node.op_type in _ONE_LAYER and _can_be_named(node) for node in kept):
        return [f"{node.name}:fp32" for node in kept]
    return ["*:fp32", *(f"{n.name}:fp16" for n in of_type(ir.DataType.FLOAT16) if _can_be_named(n))]


def _can_be_named(node: ir.Node) -> bool:
    return bool(node.name) and _SEPARATORS.isdisjoint(str(node.name))
