"""An ONNX upload, from any framework."""

from __future__ import annotations

import logging
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from modelkiln.archive.wrong.advice import damaged
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.inputs import DType, Input
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.contracts.report import Location, ModelInfo, Output, Parameter
from modelkiln.graph import graphs
from modelkiln.graph.feeds import Array, Feed
from modelkiln.runners.choice import CpuRunner, Running, runtime_lacks
from modelkiln.runners.simulation import has_halves
from modelkiln.sources import external_data, footprint, plugin_operators
from modelkiln.sources.arguments import by_name_or_position, check_no_guess
from modelkiln.sources.base import (
    DynamicAxis,
    KnownInput,
    ResultPath,
    Results,
    Source,
    check_count,
    spec_mismatch,
)

log = logging.getLogger(__name__)

_OLDEST_OPSET = 7
_LEAST_PATIENCE, _TIMES_THE_SLOWEST = 5, 1000
_FIRST_IR_WITH_OPSETS, _FIRST_IR_WITH_PLAIN_WEIGHTS = 3, 4
_RESULT_TYPES = {*get_args(DType), "uint16", "uint32", "uint64"}
_WITHOUT_ZIPMAP = (
    "scikit-learn's converter wraps the probabilities in a ZipMap. Convert it again without that:\n"
    '    plain = skl2onnx.to_onnx(model, x[:1].astype("float32"), options={"zipmap": False})'
)


class OnnxSource(Source):
    def __init__(self, path: Path, scratch: Path, *, sidecars: bool) -> None:
        super().__init__()
        self.model = _load(path)
        if "ai.onnx" in self.model.opset_imports:  # the default domain's other name
            self.model.opset_imports[""] = self.model.opset_imports.pop("ai.onnx")
        self.opset = self.model.opset_imports.get("")
        if self.opset is not None and self.opset < _OLDEST_OPSET:
            raise Refusal(
                Code.OPSET_TOO_OLD,
                f"The file is of opset {self.opset}; the oldest that is taken is {_OLDEST_OPSET}.",
                "Export it again at a newer opset, or use onnx.version_converter.convert_version.",
            )
        locations = external_data.check(self.model, path, sidecars=sidecars)
        outside = [t for t in graphs.tensors(self.model) if isinstance(t, ir.ExternalTensor)]
        footprint.check(sum(tensor.nbytes for tensor in outside))
        self.path = external_data.without_links(path, locations, scratch / "unlinked")
        for tensor in outside:
            tensor.base_dir = self.path.parent
        _check_defined(self.model.graph)
        self._scratch, self.is_evaluated = scratch, False
        if replaced := plugin_operators.replace_known(self.model):
            self.findings += replaced
            self._save_changes()
        graph = self.model.graph
        self._inputs = [value for value in graph.inputs if value.name not in graph.initializers]
        self.outputs = _paths([str(value.name) for value in graph.outputs])
        """The graph's name for each result."""
        self._has_loops = any(node.op_type == "Loop" for node in graph.all_nodes())
        self._slowest: float | None = None
        self.names: dict[str, str] = {}
        """The spec's name for each of the graph's inputs."""

    def describe(self) -> ModelInfo:
        operators = Counter(node.op_type for node in self.model.graph.all_nodes())
        return ModelInfo(
            kind="onnx",
            opset=self.opset,
            producer=self.model.producer_name or None,
            signature=[Parameter(name=str(v.name), type=_type_text(v)) for v in self._inputs],
            returns=", ".join(f"{v.name}: {_type_text(v)}" for v in self.model.graph.outputs),
            parameters=sum(tensor.size for tensor in graphs.tensors(self.model)),
            operators=dict(operators.most_common()),
            has_halves=has_halves(self.model),
            evaluated=self.is_evaluated,
        )

    def dumps(self) -> dict[str, str]:
        return {"onnx.txt": graphs.as_text(self.model)}

    def known_inputs(self, constants: Mapping[str, Any]) -> list[KnownInput]:
        return [
            KnownInput(
                str(value.name),
                _dtype_text(value),
                None if value.shape is None else tuple(map(_axis, value.shape)),
            )
            for value in self._inputs
            if value.name not in constants
        ]

    def declared_outputs(self) -> list[Output]:
        return [Output(name=str(v.name), dtype=_dtype_text(v)) for v in self.model.graph.outputs]

    def bind(self, inputs: Sequence[Input], constants: Mapping[str, Any]) -> list[KnownInput]:
        if both := [item.name for item in inputs if item.name in constants]:
            raise spec_mismatch(
                f"The input '{both[0]}' is in `constants` too.", "Give it in only one of the two."
            )
        if constants:
            self._fix(constants)
        for value in self.model.graph.outputs:
            if not isinstance(value.type, ir.TensorType) or _dtype_text(value) not in _RESULT_TYPES:
                raise Refusal(
                    Code.UNSUPPORTED_OUTPUT,
                    f"The output '{value.name}' is {_type_text(value)}, which cannot be checked.",
                    "Export the model so that it returns plain tensors, such as of float32.",
                )
        known = self.known_inputs(constants)
        check_count(inputs, known)
        given, by_name = [item.name for item in inputs], {item.name: item for item in known}
        labels = [name for name in given if name not in by_name]
        check_no_guess(labels, [name for name in by_name if name not in given])
        known = [by_name[name] for name in by_name_or_position(given, [k.name for k in known])]
        for own, item in zip(known, inputs, strict=True):
            _check_fit(item, own)
        self.names = {own.name: item.name for own, item in zip(known, inputs, strict=True)}
        return known

    def _fix(self, constants: Mapping[str, Any]) -> None:
        """Makes each of those inputs a weight."""
        graph = self.model.graph
        by_name = {value.name: value for value in graph.inputs}
        for name, given in constants.items():
            if name not in by_name:
                raise spec_mismatch(
                    f"The graph has no input '{name}', named in constants.",
                    f"Its inputs are {', '.join(map(str, by_name))}.",
                )
            value = by_name[name]
            value.const_value = _as_tensor(given, value)
            value.shape = ir.Shape(value.const_value.shape.numpy())
            graph.inputs.remove(value)
            graph.register_initializer(value)
        self.model.ir_version = max(self.model.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
        self._inputs = [value for value in self._inputs if value.name not in constants]
        self._save_changes()

    def _save_changes(self) -> None:
        """The reference is then the changed graph."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self.path = graphs.save(self.model.clone(), folder / "model.onnx")[0]

    @cached_property
    def _runner(self) -> CpuRunner:
        """As written: the runtime's own rewrites must not be part of the reference."""
        model = vars(self).get("model")
        try:
            return Running().open(self.path, model)
        except Exception as error:
            if not runtime_lacks(error):
                raise
        runner = Running(may_evaluate=True).open(self.path, model)
        log.info("ONNX Runtime cannot load the file as it is. The reference is %s.", runner.name)
        self.is_evaluated = True
        return runner

    def loads(self) -> bool:
        """Tells whether it can be run. If not, `cannot_run` says why, or it is refused."""
        try:
            _ = self._runner
        except Exception as error:
            self._explain_load_failure(error)
        return self.cannot_run is None

    def _explain_load_failure(self, error: Exception) -> None:
        reason = gist(error).replace(str(self.path), "the upload")
        if not runtime_lacks(error):
            raise Refusal(
                Code.INVALID_ONNX,
                f"ONNX Runtime finds the file invalid: {reason}",
                "Run onnx.checker.check_model(path, full_check=True), and export the model again.",
                detail=error,
            ) from error
        self.cannot_run = f"Neither ONNX Runtime nor ONNX's evaluator can run the upload: {reason}"

    def run(self, feed: Feed) -> Results:
        """A loop that some values never end is stopped, at many times what others have taken."""
        patience = None
        if self._has_loops and self._slowest is not None:
            patience = _LEAST_PATIENCE + _TIMES_THE_SLOWEST * self._slowest
        start = time.monotonic()
        outputs = self._runner.run({own: feed[name] for own, name in self.names.items()}, patience)
        self._slowest = max(self._slowest or 0, time.monotonic() - start)
        return {path: outputs[name] for path, name in self.outputs.items()}

    def type_of(self, path: ResultPath, array: Array) -> str:
        [own, *_] = (v for v in self.model.graph.outputs if v.name == self.outputs[path])
        return "bfloat16" if own.dtype == ir.DataType.BFLOAT16 else array.dtype.name

    def release(self) -> None:
        vars(self).pop("_runner", None)
        self._inputs = []
        del self.model

    def random_operator(self) -> tuple[str, Location | None] | None:
        node = graphs.random_node(self.model)
        return None if node is None else (node.op_type, None)


def _paths(names: list[str]) -> dict[ResultPath, str]:
    """An output that is listed again is told apart by its position."""
    return {(n, i) if n in names[:i] else (n,): n for i, n in enumerate(names)}


def _load(path: Path) -> ir.Model:
    try:
        model = ir.load(path, format="protobuf")
    except DecodeError as error:
        what = "is an ONNX model whose graph is damaged."
        raise damaged(Suspect(path), what, detail=error) from error
    except ir.serde.SerdeError as error:  # onnx_ir has no type for a map
        if all(node.op_type != "ZipMap" for node in onnx.load(path, "protobuf", False).graph.node):
            raise
        raise Refusal(
            Code.UNSUPPORTED_OUTPUT,
            "The graph ends in a ZipMap, which gives a list of dictionaries and not a tensor.",
            _WITHOUT_ZIPMAP,
            'TensorRT has no layers for the operators of ai.onnx.ml, so set "target": "onnx".',
            op="ZipMap",
        ) from error
    if not model.opset_imports and model.ir_version >= _FIRST_IR_WITH_OPSETS:
        raise damaged(Suspect(path), "is an ONNX model that ends before it names its opset.")
    return model


def _check_defined(graph: ir.Graph) -> None:
    for value in filter(None, (value for node in graph.all_nodes() for value in node.inputs)):
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise Refusal(
                Code.INVALID_ONNX,
                f"The graph reads '{value.name}', which is not an input, a weight or a result.",
                "Sparse initializers are not supported: store the weight as a dense one.",
            )


def _check_fit(item: Input, own: KnownInput) -> None:
    """Not left to the runtime: where it cannot run the file, nothing else would notice."""
    shape = own.shape if own.shape is not None else [DynamicAxis()] * len(item.shape)
    fits = len(shape) == len(item.shape) and all(
        isinstance(size, DynamicAxis) or size == least == most
        for size, (least, _, most) in zip(shape, item.ranges(), strict=True)
    )
    if not fits or item.dtype not in (None, own.dtype):
        sizes = ", ".join("any" if isinstance(size, DynamicAxis) else str(size) for size in shape)
        raise spec_mismatch(
            f"The graph's input '{own.name}' is {own.dtype}[{sizes}], which the spec's "
            f"{item.dtype or own.dtype}{item.smallest} to {item.largest} does not fit.",
            "Change the spec, or export the model again with those axes dynamic.",
        )


def _as_tensor(given: Any, value: ir.Value) -> ir.TensorProtocol:
    """One number fills an input whose shape is fixed, since exporters often write [1] for it."""
    sizes = None if value.shape is None else [*map(_axis, value.shape)]
    with suppress(ValueError, TypeError, OverflowError, AttributeError), np.errstate(all="ignore"):
        exact = np.array(given)
        array = exact.astype(value.dtype.numpy())  # type: ignore[union-attr]
        if sizes and not array.ndim:
            array = np.full(sizes, array)  # type: ignore[arg-type]
        pairs = zip(array.shape if sizes is None else sizes, array.shape, strict=True)
        fits = all(isinstance(size, DynamicAxis) or size == own for size, own in pairs)
        is_kept = np.isfinite(array) if "float" in array.dtype.name else array == exact
        if fits and exact.dtype.kind in "biuf" and is_kept.all():
            return ir.tensor(array, name=value.name)
    raise spec_mismatch(
        f"The constant '{value.name}' does not fit the graph's input, {_type_text(value)}.",
        "Give a number, or nested lists of numbers, of that type and shape.",
    )


def _axis(size: int | ir.SymbolicDim) -> int | DynamicAxis:
    if isinstance(size, int):
        return size if size >= 0 else DynamicAxis()  # some exporters write -1 for "any"
    return DynamicAxis(size.value)


def _dtype_text(value: ir.Value) -> str:
    if not isinstance(value.type, ir.TensorType):
        return type(value.type).__name__
    return "string" if value.type.dtype == ir.DataType.STRING else value.type.dtype.numpy().name


def _type_text(value: ir.Value) -> str:
    return f"{_dtype_text(value)}{value.shape or ''}"
