"""Parses an ONNX file into a TensorRT network, and builds it for a profile."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from modelkiln.contracts.dimensions import ShapeRange, Sizes
from modelkiln.contracts.spec import Input
from modelkiln.diagnose.complaint import Complaint
from modelkiln.diagnose.refusal import gist
from modelkiln.sources.base import Feed
from modelkiln.targets.tensorrt.flavour import Flavour

log = logging.getLogger(__name__)

_MOST_VALUES_OF_A_SIZE = 4096
_NOISE = re.compile(
    r"^\S* ?Error Code \d+: | In \w+ at \S+:\d+|^Invalid Node - .*\n|^Assertion failed: .*?: "
)


@dataclass(frozen=True)
class Range:
    """One input's least, usual and greatest shapes, and values in case those decide a size."""

    shapes: Sequence[Sequence[int]]
    values: Sequence[Sequence[int]] | None


class Objection(Exception):
    def __init__(self, complaints: list[Complaint]) -> None:
        super().__init__(complaints[0].reason)
        self.complaints = complaints


@cache
def logger_for(flavour: Flavour) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one for the process."""
    api = flavour.api

    class Logger(api.ILogger):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            api.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.Severity.ERROR):
                self.errors.append(message)
            if int(severity) <= int(api.ILogger.Severity.INFO):
                log.info("[TensorRT %s] %s", severity.name.lower(), message)

    logger = Logger()
    if hasattr(api, "init_libnvinfer_plugins"):
        api.init_libnvinfer_plugins(logger, "")
    return logger


class Network:
    def __init__(self, flavour: Flavour, onnx: Path) -> None:
        self._flavour, self._logger = flavour, logger_for(flavour)
        self._builder = flavour.api.Builder(self._logger)
        self._network = self._builder.create_network(flavour.network_flags)
        # The parser owns the weights, so it must live as long as the network.
        self._parser = flavour.api.OnnxParser(self._network, self._logger)
        self._logger.errors.clear()
        if not self._parser.parse_from_file(str(onnx)):
            raise Objection(self._parse_complaints())

    def inputs(self) -> list[Any]:
        return [self._network.get_input(index) for index in range(self._network.num_inputs)]

    def outputs(self) -> list[Any]:
        return [self._network.get_output(index) for index in range(self._network.num_outputs)]

    def layers_text(self) -> str:
        lines = [f"input {_tensor_text(tensor)}" for tensor in self.inputs()]
        for layer in map(self._network.get_layer, range(self._network.num_layers)):
            reads = filter(None, map(layer.get_input, range(layer.num_inputs)))
            writes = map(layer.get_output, range(layer.num_outputs))
            lines += [
                f"{layer.type.name} {layer.name}",
                f"    ({', '.join(tensor.name for tensor in reads)})"
                f" -> {', '.join(map(_tensor_text, writes))}",
            ]
        lines += [f"output {_tensor_text(tensor)}" for tensor in self.outputs()]
        return "\n".join(lines) + "\n"

    def build(self, ranges: Mapping[str, Range], *, tuned: bool = True) -> memoryview:
        config = self._builder.create_builder_config()
        if hasattr(self._flavour.api.BuilderFlag, "TF32"):  # on by default; costs three digits
            config.clear_flag(self._flavour.api.BuilderFlag.TF32)
        if not tuned:
            config.builder_optimization_level = 0
        config.add_optimization_profile(self._profile(ranges))
        self._logger.errors.clear()
        engine = self._builder.build_serialized_network(self._network, config)
        if engine is None:
            errors = self._errors() or ["it gave no reason"]
            raise Objection([Complaint("build", _plain(errors[0]), "\n".join(errors))])
        return memoryview(engine)

    def _profile(self, ranges: Mapping[str, Range]) -> Any:
        profile = self._builder.create_optimization_profile()
        for tensor in self.inputs():
            if tensor.is_shape_tensor and (values := ranges[tensor.name].values):
                profile.set_shape_input(tensor.name, *values)
            else:
                profile.set_shape(tensor.name, *ranges[tensor.name].shapes)
        return profile

    def _errors(self) -> list[str]:
        """With no GPU, TensorRT-RTX logs errors of CUDA that stop nothing."""
        return [text for text in self._logger.errors if "cudaError 35" not in text]

    def _parse_complaints(self) -> list[Complaint]:
        errors = [self._parser.get_error(index) for index in range(self._parser.num_errors)]
        detail = "\n".join([*map(str, errors), *self._errors()])
        return [
            Complaint("parse", _plain(e.desc()), detail, e.node_operator() or None, e.node_name())
            for e in errors
        ] or [Complaint("parse", _plain("".join(self._errors()[:1])), detail)]


def ranges_of(shapes: ShapeRange, usual: Sizes, samples: Sequence[Feed]) -> dict[str, Range]:
    at = shapes.shapes_at(usual)
    return {
        item.name: Range(
            [item.smallest, at[item.name], item.largest],
            value_range(item, samples) if _may_hold_sizes(item) else None,
        )
        for item in shapes.inputs
    }


def _may_hold_sizes(item: Input) -> bool:
    is_small = item.smallest == item.largest and math.prod(item.shape) <= _MOST_VALUES_OF_A_SIZE
    return is_small and "float" not in item.element_type


def value_range(item: Input, samples: Sequence[Feed]) -> list[list[int]]:
    """The least, usual and greatest of each element: over the spec's bounds, and every sample."""
    rows = [[int(value) for value in feed[item.name].flat] for feed in samples]
    if item.high is not None or not rows:
        rows += [[bound] * math.prod(item.shape) for bound in reversed(item.integer_bounds)]
    columns = list(zip(*rows, strict=True))
    return [[*map(min, columns)], rows[0], [*map(max, columns)]]


def _plain(message: str) -> str:
    return gist(_NOISE.sub("", _NOISE.sub("", message)))


def _tensor_text(tensor: Any) -> str:
    try:
        shape = str(list(tensor.shape))
    except ValueError:  # the rank is unknown
        shape = "[...]"
    return f"{tensor.name}: {tensor.dtype.name.lower()}{shape}"
