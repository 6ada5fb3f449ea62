"""PyTorch's deprecated exporter, the only one of its own that takes TorchScript."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir
import torch

from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import Dimension
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.export import aliased_writes, deprecated_lowerings
from modelkiln.export.call_tags import Tags
from modelkiln.export.flat_module import flat_module
from modelkiln.export.route import DEFAULT_OPSET, Goal
from modelkiln.graph.feeds import Feed
from modelkiln.sources.torchscript import TorchScriptSource

_NEWEST_OPSET = 20
_UNSUPPORTED = re.compile(
    r"Exporting the operator '(\S+)' to ONNX|on an operator with unrecognized namespace (\S+?)\. "
)
_NOT_OF_A_VARIABLE = ("/", "onnx::", "model.")
"""How the names begin that the exporter makes itself, and those of the model's parameters."""
_NEWER_OPSET = re.compile(r"Support for this operator was added in version (\d+)")
_BOILERPLATE = re.compile(r"(?s) +(?:\[Caused by the value|Please feel free to request).*")
_AS_PT2 = (
    "If you have the model's source, upload torch.export.save(torch.export.export(model, example), "
    "'model.pt2') instead: that takes a newer exporter."
)

deprecated_lowerings.register()


@dataclass
class DeprecatedExporter:
    source: TorchScriptSource
    name: str = "torch.onnx (TorchScript)"
    notes_true_shapes: bool = False
    aimed: Sequence[tuple[str, Feed]] = ()

    def export(self, goal: Goal) -> ir.Model:
        # Verification cannot be left to catch this: such a write often matters on rare data only.
        if write := aliased_writes.first(self.source.program):
            raise Refusal(
                Code.EXPORT_FAILED,
                "PyTorch's TorchScript exporter may drop an in-place write to a tensor that has a "
                "view, or that is also held by a list or another variable.",
                "Compute a new tensor instead of writing in place.",
                op=write.node.kind(),
                location=write.location(),
            )
        try:
            return self._export(goal, min(goal.opset or DEFAULT_OPSET, _NEWEST_OPSET))
        except Refusal as refusal:
            newer = _NEWER_OPSET.search(refusal.detail or "")
            if newer is None or goal.opset is not None:
                raise
            return self._export(goal, int(newer[1]))

    def _export(self, goal: Goal, opset: int) -> ir.Model:
        source, names = self.source, [item.name for item in goal.shapes.inputs]
        example = source.call(goal.example)
        # The exporter refuses some names, such as numbers, so the spec's are set afterwards.
        stand_ins = {f"modelkiln_input_{index}": name for index, name in enumerate(names)}
        dynamic = {
            stand_in: {
                axis: size.name
                for axis, size in enumerate(goal.shapes.axes[name])
                if isinstance(size, Dimension)
            }
            for stand_in, name in stand_ins.items()
        }
        path, tags = goal.scratch / "exported.onnx", Tags(source.program)
        try:
            flat = flat_module(
                source.program, tags, source.arguments, names, example, len(goal.outputs)
            )
            with torch.no_grad(), torch.jit.optimized_execution(False), _without_printing():
                torch.onnx.export(
                    flat,
                    tuple(self.source.tensor(goal.example, name) for name in names),
                    str(path),
                    dynamo=False,
                    verbose=True,  # or the nodes lose their lines
                    opset_version=opset,
                    input_names=list(stand_ins),
                    dynamic_axes=dynamic,
                )
        except Exception as error:
            source.reset()
            raise self._refusal(error, tags) from error
        source.reset()  # the exporter rewrites the module's graphs in place
        model = ir.load(path)
        tags.note_origins(model)
        _forget_variable_names(model)
        for value in model.graph.inputs:
            value.name = stand_ins.get(str(value.name), value.name)
        return model

    def _refusal(self, error: Exception, tags: Tags) -> Refusal:
        site = tags.site_in(_range_of_failed_node(error)) or tags.site_in(str(error))
        text = tags.restored(str(error))
        if unsupported := _UNSUPPORTED.search(text):
            operator = unsupported[1] or unsupported[2]
            hints = ["Write that step with other operators, or move it out of the model.", _AS_PT2]
            if newer := _NEWER_OPSET.search(text):
                hints = [f"Set `opset` to {newer[1]} or more, or remove it from the spec."]
            return Refusal(
                Code.UNSUPPORTED_OPERATOR,
                f"PyTorch's TorchScript exporter has no ONNX form for {operator}.",
                *hints,
                op=operator,
                location=self.source.place_of_operator(operator),
                detail=text,
            )
        reason = gist(_BOILERPLATE.sub("", text))
        return Refusal(
            Code.EXPORT_FAILED,
            f"PyTorch's TorchScript exporter failed: {reason}",
            _AS_PT2,
            "If the model's branches and loops do not depend on its input, trace it instead.",
            location=site.location() if site else None,
            detail=text,
        )


def _forget_variable_names(model: ir.Model) -> None:
    """The exporter leaves some values, such as a loop's, named after the source's variables."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    values += [value for graph in model.graph.subgraphs() for value in graph.inputs]
    values += [value for node in model.graph.all_nodes() for value in node.outputs]
    for index, value in enumerate(values):
        if value.name and not value.name.startswith(_NOT_OF_A_VARIABLE):
            value.name = f"/value_{index}"


def _range_of_failed_node(error: Exception) -> str:
    """The exporter's messages seldom name the node, but its stack holds it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [f.f_locals["node"] for f in frames if f.f_code.co_name == "_run_symbolic_function"]
    return str(nodes[-1].sourceRange()) if nodes else ""


@contextmanager
def _without_printing() -> Iterator[None]:
    """A verbose export prints the whole graph, which the dumps have in a better form."""
    printing = torch._C._jit_onnx_log
    torch._C._jit_onnx_log = lambda *_: None
    try:
        yield
    finally:
        torch._C._jit_onnx_log = printing
