"""Parses an ONNX file into a TensorRT network, and builds it for a profile."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.spec import Input
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal, gist
from modelkiln.sources.base import Feed
from modelkiln.targets.tensorrt.flavour import Flavour

log = logging.getLogger(__name__)

KEEPS_ONNX = 'The job keeps model.onnx. Set "target": "onnx" if that is all that you need.'
_DATA_DEPENDENT = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_NOISE = re.compile(
    r"^\S* ?Error Code \d+: | In \w+ at \S+:\d+|^Invalid Node - .*\n|^Assertion failed: .*?: "
)
_NO_IMPORTER = re.compile(r"^false$|Plugin not found|not found in the plugin registry")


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
    def __init__(self, flavour: Flavour, onnx: Path, samples: Sequence[Feed]) -> None:
        self._samples = samples
        self._flavour, self._logger = flavour, logger_for(flavour)
        self._builder = flavour.api.Builder(self._logger)
        self._network = self._builder.create_network(flavour.network_flags)
        # The parser owns the weights, so it must live as long as the network.
        self._parser = flavour.api.OnnxParser(self._network, self._logger)
        self._logger.errors.clear()
        if not self._parser.parse_from_file(str(onnx)):
            raise self._parse_refusal()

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

    def build(
        self, shapes: ShapeRange, usual: Mapping[str, Sequence[int]], *, tuned: bool = True
    ) -> memoryview:
        config = self._builder.create_builder_config()
        if hasattr(self._flavour.api.BuilderFlag, "TF32"):  # on by default; costs three digits
            config.clear_flag(self._flavour.api.BuilderFlag.TF32)
        if not tuned:
            config.builder_optimization_level = 0
        config.add_optimization_profile(self._profile(shapes, usual))
        self._logger.errors.clear()
        engine = self._builder.build_serialized_network(self._network, config)
        if engine is None:
            errors = self._logger.errors or ["it gave no reason"]
            raise Refusal(
                Code.BUILD_FAILED,
                f"{self._flavour.title} cannot build the graph: {_plain(errors[0])}",
                "Find the layer that it names in the dump layers.txt, and write that step with "
                "shapes that do not depend on a branch or on the data.",
                KEEPS_ONNX,
                detail="\n".join(errors),
            )
        return memoryview(engine)

    def _profile(self, shapes: ShapeRange, usual: Mapping[str, Sequence[int]]) -> Any:
        profile = self._builder.create_optimization_profile()
        items = {item.name: item for item in shapes.inputs}
        for tensor in self.inputs():
            item = items[tensor.name]
            if tensor.is_shape_tensor:  # its values decide a size, so they need bounds too
                profile.set_shape_input(item.name, *value_range(item, self._samples))
            else:
                profile.set_shape(item.name, item.smallest, usual[item.name], item.largest)
        return profile

    def _parse_refusal(self) -> Refusal:
        errors = [self._parser.get_error(index) for index in range(self._parser.num_errors)]
        detail = "\n".join([*map(str, errors), *self._logger.errors])
        title = self._flavour.title
        operator = (errors[0].node_operator() or None) if errors else None
        if operator in _DATA_DEPENDENT:
            return Refusal(
                Code.DATA_DEPENDENT_SHAPE,
                f"The size of the result of {operator} ('{errors[0].node_name()}') depends on the "
                f"data, and {title} does not take that.",
                "Keep a fixed number of rows, with topk or torch.where, and return a count.",
                KEEPS_ONNX,
                op=operator,
                detail=detail,
            )
        what = f"the {operator} node '{errors[0].node_name()}'" if operator else "the graph"
        reason = _plain(errors[0].desc() if errors else "".join(self._logger.errors[:1]))
        if _NO_IMPORTER.search(reason):
            reason = "it has no layer or plugin for that operator."
        return Refusal(
            Code.TENSORRT_UNSUPPORTED,
            f"{title} does not take {what}: {reason}",
            "Write that step with other operators or types, or move it out of the model.",
            KEEPS_ONNX,
            op=operator,
            detail=detail,
        )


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
