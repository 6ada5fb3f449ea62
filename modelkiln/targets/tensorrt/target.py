"""The `tensorrt` target."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.contracts.dimensions import describe_shapes
from modelkiln.contracts.report import Engine, Finding
from modelkiln.diagnose.codes import Caution
from modelkiln.diagnose.complaint import Complaint
from modelkiln.diagnose.refusal import Refusal, caution
from modelkiln.targets.base import BuildOrder, Built, Refused
from modelkiln.targets.tensorrt import flavour
from modelkiln.targets.tensorrt.building import Network, Objection, ranges_of
from modelkiln.targets.tensorrt.explaining import KEEPS_ONNX, Explainer, at_an_end
from modelkiln.targets.tensorrt.gpu import find_gpu
from modelkiln.targets.tensorrt.running import engine_runner
from modelkiln.verify.runners import Runner

log = logging.getLogger(__name__)


class TensorRtTarget:
    def __init__(self) -> None:
        self._gpu = find_gpu()
        self._flavour = flavour.choose(self._gpu)
        self._output_types: dict[str, np.dtype[Any]] = {}

    @property
    def title(self) -> str:
        return self._flavour.title

    @property
    def uses_gpu(self) -> bool:
        return self._gpu is not None

    def complaints(self, onnx: Path) -> list[Complaint]:
        try:
            Network(self._flavour, onnx)
        except Objection as objection:
            return objection.complaints
        return []

    def build(self, order: BuildOrder) -> Built:
        log.info("Building with %s.", self._flavour.title)
        try:
            network = Network(self._flavour, order.onnx)
            order.dump("layers.txt", network.layers_text())
            file = order.folder / "model.engine"
            file.write_bytes(network.build(ranges_of(order.shapes, {}, order.samples)))
        except Objection as objection:
            raise Refused(self._refusal(objection, order), objection.complaints) from None
        if order.depends_on_sizes:
            self._check_ends(network, order)
        self._output_types = {output.name: np.dtype(output.dtype) for output in order.outputs}
        engine = Engine(
            runtime=self._flavour.runtime,
            version=self._flavour.version,
            executed=False,
            gpu=self._gpu.name if self._gpu else None,
        )
        return Built(file, engine, self._changed_types(network, order))

    def _check_ends(self, network: Network, order: BuildOrder) -> None:
        """The builder checks only the usual shape, so each end takes its turn as that."""
        shapes = order.shapes
        for end in ({d: d.least for d in shapes.free}, {d: d.most for d in shapes.free}):
            if (at := shapes.shapes_at(end)) == shapes.shapes_at({}):
                continue
            log.info("Checking that the graph also builds for %s.", describe_shapes(at))
            try:
                network.build(ranges_of(shapes, end, order.samples), tuned=False)
            except Objection as objection:
                refusal = at_an_end(self._refusal(objection, order), at)
                raise Refused(refusal, objection.complaints) from None

    def _refusal(self, objection: Objection, order: BuildOrder) -> Refusal:
        first = objection.complaints[0]
        refusal, _ = Explainer(self._flavour, order.shapes).explain(first, first.op)
        refusal.hints += (KEEPS_ONNX,)
        return refusal

    def _changed_types(self, network: Network, order: BuildOrder) -> list[Finding]:
        wanted = {item.name: item.element_type for item in order.shapes.inputs}
        types = {**wanted, **{output.name: output.dtype for output in order.outputs}}
        return [
            caution(
                Caution.ENGINE_TYPE_DIFFERS,
                f"'{tensor.name}' is {types[tensor.name]} in the model, {actual} in the engine.",
            )
            for tensor in (*network.inputs(), *network.outputs())
            if (actual := np.dtype(self._flavour.api.nptype(tensor.dtype)).name)
            != types[tensor.name]
        ]

    def why_not_runnable(self) -> str | None:
        return self._flavour.why_not_on(self._gpu)

    def runner(self, built: Built) -> AbstractContextManager[Runner]:
        return engine_runner(self._flavour, built.file, self._output_types)
