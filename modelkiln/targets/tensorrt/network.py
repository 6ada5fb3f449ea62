"""Parses an ONNX file into a TensorRT network, and builds it for a profile."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.contracts.complaint import Complaint, GraphRejected
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.extensions import libraries
from modelkiln.targets.input_ranges import Range
from modelkiln.targets.tensorrt import messages, plugins
from modelkiln.targets.tensorrt.flavour import Flavour
from modelkiln.targets.tensorrt.logger import logger_for
from modelkiln.targets.tensorrt.options import Settings
from modelkiln.targets.tensorrt.timing_cache import attached


def own_layers(flavour: Flavour) -> Callable[[str], bool]:
    """Tells whether the parser has a layer of its own for an operator's name."""
    builder = flavour.builder(logger := logger_for(flavour))
    network = builder.create_network(flavour.network_flags)
    return flavour.api.OnnxParser(network, logger).supports_operator  # type: ignore[no-any-return]


class Network:
    def __init__(self, flavour: Flavour, onnx: Path, *, weakly_typed: bool = False) -> None:
        self._flavour, self._logger = flavour, logger_for(flavour)
        libraries.load_all()
        self._builder = flavour.builder(self._logger)
        self._network = self._builder.create_network(0 if weakly_typed else flavour.network_flags)
        # The parser owns the weights, so it must live as long as the network.
        self._parser = flavour.api.OnnxParser(self._network, self._logger)
        self._logger.errors.clear()
        if not self._parser.parse_from_file(str(onnx)):
            complaints = self._parse_complaints()
            reasons = [complaint.reason for complaint in complaints]
            messages.raise_if_out_of_memory(reasons, f"{flavour.title} cannot read the graph")
            raise GraphRejected(*plugins.explained(complaints, onnx, flavour))

    def layers(self) -> list[Any]:
        return [self._network.get_layer(index) for index in range(self._network.num_layers)]

    def inputs(self) -> list[Any]:
        return [self._network.get_input(index) for index in range(self._network.num_inputs)]

    def outputs(self) -> list[Any]:
        return [self._network.get_output(index) for index in range(self._network.num_outputs)]

    def layers_text(self) -> str:
        lines = [f"input {_tensor_text(tensor)}" for tensor in self.inputs()]
        for layer in self.layers():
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
        self,
        *profiles: Mapping[str, Range],
        tuned: bool = True,
        settings: Settings | None = None,
        timing_cache: Path | None = None,
    ) -> memoryview:
        settings = settings or Settings(self._flavour, EngineOptions())
        self._logger.errors.clear()
        try:
            config = self._config(settings, profiles, tuned=tuned)
            with attached(config, timing_cache):
                self._logger.errors.clear()
                engine = self._builder.build_serialized_network(self._network, config)
        except (AttributeError, TypeError):  # a call that lacks memory gives None
            self._check_memory(settings)
            raise
        if engine is None:
            self._check_memory(settings)
            errors = self._errors()
            raise GraphRejected(Complaint("build", messages.cause_among(errors), "\n".join(errors)))
        return memoryview(engine)

    def _config(
        self, settings: Settings, profiles: Sequence[Mapping[str, Range]], *, tuned: bool
    ) -> Any:
        config = settings.config(self._builder)
        if settings.options.dla_core is not None:
            settings.fit_to_layers(config, self.layers())
        if settings.options.version_compatible and not self._flavour.is_rtx:
            # A later TensorRT need not have the plugins that stand behind standard operators.
            config.plugins_to_serialize = self._parser.get_used_vc_plugin_libraries()
        if not tuned:
            config.builder_optimization_level = 0
        for ranges in profiles:
            config.add_optimization_profile(self._profile(ranges))
        return config

    def _check_memory(self, settings: Settings) -> None:
        # Unless the spec limits it, classic TensorRT's workspace is all of the GPU's memory.
        is_all = settings.options.workspace_megabytes is None and not self._flavour.is_rtx
        failure = f"{self._flavour.title} cannot build the engine"
        messages.raise_if_out_of_memory(self._errors(), failure, workspace_is_the_gpu=is_all)

    def _profile(self, ranges: Mapping[str, Range]) -> Any:
        profile = self._builder.create_optimization_profile()
        for tensor in self.inputs():
            if tensor.is_shape_tensor and (values := ranges[tensor.name].values):
                profile.set_shape_input(tensor.name, *values)
            else:
                profile.set_shape(tensor.name, *ranges[tensor.name].shapes)
        return profile

    def _errors(self) -> list[str]:
        errors = list(self._logger.errors)
        return messages.without_cudas(errors) if self._flavour.is_rtx else errors

    def _parse_complaints(self) -> list[Complaint]:
        errors = [self._parser.get_error(index) for index in range(self._parser.num_errors)]
        detail = "\n".join([*map(str, errors), *self._errors()])
        return [
            Complaint(
                "parse", messages.plain(e.desc()), detail, e.node_operator() or None, e.node_name()
            )
            for e in errors
        ] or [Complaint("parse", messages.cause_among(self._errors()), detail)]


def _tensor_text(tensor: Any) -> str:
    try:
        shape = str(list(tensor.shape))
    except ValueError:  # the rank is unknown
        shape = "[...]"
    return f"{tensor.name}: {tensor.dtype.name.lower()}{shape}"
