"""Builds and runs a part of a graph, and compares it with what ONNX says of that part."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.refusal import gist, lacks_memory
from modelkiln.contracts.report import Output
from modelkiln.graph import graphs
from modelkiln.graph.feeds import Array, Feed
from modelkiln.graph.typing_rules import HALVES
from modelkiln.runners.engines import EngineRunner
from modelkiln.targets.base import BuildOrder, Target
from modelkiln.verify import onnx_reference
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import compare, largest_error
from modelkiln.verify.tally import is_near, same_fillers


@dataclass(frozen=True)
class Difference:
    sentence: str
    output: int | None
    """The index of the first that differs. None if the run failed."""
    wanted: Mapping[str, Array]


@dataclass(frozen=True)
class Probe:
    target: Target
    order: BuildOrder
    """For the parts' inputs, and the options."""
    checker: Checker
    profile: int

    def wanted(self, part: ir.Model, feed: Feed) -> dict[str, Array]:
        shutil.rmtree(folder := self.order.folder / "layers", ignore_errors=True)
        folder.mkdir()
        return onnx_reference.runner_of(part, folder).run(feed)

    def difference(self, part: ir.Model, feed: Feed) -> Difference | None:
        """Raises a Refusal if the part does not build."""
        wanted, folder = self.wanted(part, feed), self.order.folder / "layers"
        order = replace(
            self.order,
            onnx=graphs.save(part, folder / "model.onnx")[0],
            outputs=[Output(name=name, dtype=array.dtype.name) for name, array in wanted.items()],
            depends_on_sizes=False,
            folder=folder,
            dump=lambda name, text: None,
            checker=None,
        )
        try:
            with self.target.runner(self.target.build(order)) as runner:
                if isinstance(runner, EngineRunner):
                    runner.select(self.profile)
                try:
                    got = runner.run(feed)
                except Exception as error:
                    if lacks_memory(error):
                        raise
                    return Difference(f"With it, the run fails: {gist(error)}", None, wanted)
        finally:
            shutil.rmtree(folder)
        for index, (name, array) in enumerate(wanted.items()):
            if sentence := self._sentence(got[name], array):
                return Difference(sentence, index, wanted)
        return None

    def _sentence(self, got: Array, wanted: Array) -> str | None:
        if got.shape != wanted.shape:
            return f"Its shape is {list(got.shape)}, and the ONNX file's is {list(wanted.shape)}."
        if self.checker.budget and same_fillers(got, wanted) and is_near(got, wanted):
            return None
        if compare(got, wanted, self.checker.tolerance).agrees:
            return None
        if not same_fillers(got, wanted):
            return "It has NaN or infinities in other places than the ONNX file's."
        return f"It differs from the ONNX file's by up to {largest_error(got, wanted):.3g}."


def typed(model: ir.Model) -> ir.Model:
    """Gives each value its type, in place, as a cut at that value needs."""
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model


def can_be_output(value: ir.Value) -> bool:
    maker = value.producer()
    assert maker is not None
    return isinstance(value.type, ir.TensorType) and maker.op_type != "QuantizeLinear"


def ending_at(model: ir.Model, tensors: Sequence[str]) -> ir.Model:
    """A copy with those outputs. It keeps every input, so that the same profiles and feed serve."""
    part, results = model.clone(), []
    made = {value.name: value for node in part.graph for value in node.outputs}
    for index, value in enumerate(made[name] for name in tensors):
        wide = ir.DataType.FLOAT if value.dtype in HALVES else value.dtype
        assert wide is not None
        part.graph.append(copy := graphs.cast(value, wide))
        copy.name = copy.outputs[0].name = f"modelkiln_cut_{index}"
        results.append(copy.outputs[0])
    part.graph.outputs[:] = results
    passes.RemoveUnusedNodesPass()(part)
    return part
