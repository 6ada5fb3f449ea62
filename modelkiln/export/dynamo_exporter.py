"""PyTorch's default exporter, which takes an exported program."""

from __future__ import annotations

import ast
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch.export.graph_signature import TensorArgument
from torch.onnx._internal.exporter import _core

from modelkiln.contracts import frames
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal, gist, innermost
from modelkiln.contracts.report import Location
from modelkiln.export.route import DEFAULT_OPSET, Goal
from modelkiln.extensions import operators
from modelkiln.extensions.operators import CustomOperator
from modelkiln.graph import origins
from modelkiln.graph.feeds import Feed
from modelkiln.sources.exported import ExportedSource
from modelkiln.sources.program_site import ProgramSite

_TARGET = re.compile(r"target=torch\.ops\.(\w+)\.(\w+)")
_NO_FUNCTION = re.compile(r"No ONNX function found for <OpOverload\(op='(\w+)\.(\w+)'")
_ATEN = torch.ops.aten
_MIXING = (_ATEN.rsub.Scalar, _ATEN.clamp.default, _ATEN.floor_divide.default)


@dataclass
class DynamoExporter:
    source: ExportedSource
    name: str = "torch.onnx (dynamo)"
    notes_true_shapes: bool = False
    aimed: Sequence[tuple[str, Feed]] = ()

    def export(self, goal: Goal) -> ir.Model:
        _forget_derived_ranges(self.source.program)
        _return_only_tensors(self.source.program)
        _promote_to_floats(self.source.program)
        _forget_strides_of_attention(self.source.program)
        try:
            program = torch.onnx.export(
                self.source.program,
                dynamo=True,
                opset_version=max(goal.opset or 0, _least_opset(self.source.program)),
                custom_translation_table=_custom_operators(self.source),
                optimize=False,
                verbose=False,
            )
        except Exception as error:
            raise _refusal(error, self.source) from error
        assert program is not None
        model: ir.Model = program.model
        # The program's constant arguments are among the graph's inputs, unused.
        tensors = self.source.tensor_placeholders()
        names = dict(zip(tensors, self.source.names, strict=True))
        for value in list(model.graph.inputs):
            value.name = names.get(str(value.name), value.name)
        _note_origins(model)
        operators.check_not_nested(model)
        for node in operators.nodes_of(model):
            model.opset_imports.setdefault(node.domain, 1)
        return model


def _custom_operators(source: ExportedSource) -> dict[Any, Any]:
    """Each that PyTorch cannot decompose stays one node, for a plugin to run."""
    return {
        target: _as_node(custom, target._schema)
        for module in source.program.graph_module.modules()
        for target in (node.target for node in module.graph.nodes)
        if hasattr(target, "_schema")
        and (custom := CustomOperator.named(target._schema.name))
        and not target._can_decompose()
    }


def _as_node(custom: CustomOperator, schema: Any) -> Any:
    def translate(*positions: Any, **keywords: Any) -> Any:
        given = dict(zip((a.name for a in schema.arguments), positions, strict=False))
        inputs, attributes = custom.split(given | keywords)
        node = ir.node(
            custom.op_type,
            inputs,
            attributes,
            domain=custom.domain,
            num_outputs=len(schema.returns),
        )
        assert _core.current_tracer is not None
        _core.current_tracer.nodes.append(node)
        return node.outputs[0] if len(node.outputs) == 1 else node.outputs

    return translate


def _least_opset(program: Any) -> int:
    """The exporter writes DeformConv whatever opset it is asked for."""
    deforms = any("deform_conv2d" in str(node.target) for node in program.graph.nodes)
    return 19 if deforms else DEFAULT_OPSET


def _note_origins(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        noted = node.metadata_props
        if stack := noted.get(origins.TORCH_STACK):
            *paths, _ = ast.literal_eval(noted.get("pkg.torch.onnx.name_scopes", "['']"))
            target = _TARGET.search(noted.get("pkg.torch.onnx.fx_node", ""))
            operator = target and "::".join(target.groups())
            noted.update(origins.notes(frames.frames(stack), "".join(paths[-1:]), operator))


def _forget_derived_ranges(program: Any) -> None:
    """Loading records the range of `4 * n` as if it were a symbol's, which the exporter rejects."""
    values = [node.meta.get("val") for node in program.graph.nodes]
    if mode := torch._guards.detect_fake_mode(values):
        ranges = mode.shape_env.var_to_range if mode.shape_env else {}
        for derived in [size for size in ranges if not size.is_Symbol]:
            del ranges[derived]


def _return_only_tensors(program: Any) -> None:
    """The exporter fails on a result that is a plain number."""
    graph = program.graph
    output = graph.output_node()
    results = list(output.args[0])
    for index, result in enumerate(results):
        if isinstance(result, int | float):
            example = torch.as_tensor(result)
            with graph.inserting_before(output):
                node = graph.call_function(
                    torch.ops.aten.full.default, ([], result), {"dtype": example.dtype}
                )
            node.meta["val"], results[index] = example, node
            program.graph_signature.output_specs[index].arg = TensorArgument(node.name)
    output.args = (tuple(results),)
    program.graph_module.recompile()


def _promote_to_floats(program: Any) -> None:
    """The exporter fails on `1.0 - mask` and `clamp(0.5, 3)`, which mix integers and floats."""
    for module in program.graph_module.modules():
        for node in list(module.graph.nodes):
            result = node.meta.get("val")
            if node.target not in _MIXING or not result.is_floating_point():
                continue
            first, *others = node.args
            if first.meta["val"].dtype != result.dtype:
                with module.graph.inserting_before(node):
                    cast = module.graph.call_function(_ATEN.to.dtype, (first, result.dtype))
                with first.meta["val"].fake_mode:
                    cast.meta = node.meta | {"val": first.meta["val"].to(result.dtype)}
                first = cast
            node.args = (first, *(float(x) if isinstance(x, int) else x for x in others))
        module.recompile()


def _forget_strides_of_attention(program: Any) -> None:
    """The exporter's passes disagree on them, and a view that one allowed fails in the next."""
    graph, attention = program.graph, _ATEN.scaled_dot_product_attention.default
    for node in (found := graph.find_nodes(op="call_function", target=attention)):
        with graph.inserting_after(node):
            layout = {"memory_format": torch.contiguous_format}
            copy = graph.call_function(_ATEN.clone.default, (node,), layout)
        copy.meta = dict(node.meta)
        node.replace_all_uses_with(
            copy, lambda user, copy=copy: user not in (copy, graph.output_node())
        )
    for view in graph.find_nodes(op="call_function", target=_ATEN.view.default) if found else ():
        view.target = _ATEN.reshape.default
    program.graph_module.recompile()


def _no_onnx_form(operator: str, location: Location | None, detail: object = None) -> Refusal:
    return Refusal(
        Code.UNSUPPORTED_OPERATOR,
        f"PyTorch's exporter has no ONNX form for {operator}.",
        "Make the model return this step's inputs, and do the step in the calling program.",
        op=operator,
        location=location,
        detail=detail,
    )


def _refusal(error: BaseException, source: ExportedSource) -> Refusal:
    location = _place_of_failed_node(error)
    error = innermost(error)
    if isinstance(error, operators.NoNode):
        return Refusal(
            Code.UNSUPPORTED_OPERATOR,
            f"A custom operator cannot be converted: {error}.",
            "Make the model return this step's inputs, and do the step in the calling program.",
            location=location,
        )
    if missing := _NO_FUNCTION.search(str(error)):
        operator = "::".join(missing.groups())
        return _no_onnx_form(operator, location or source.place_of_operator(operator), error)
    return Refusal(
        Code.EXPORT_FAILED,
        f"PyTorch's exporter failed: {gist(error).partition(' Tried overloads')[0]}",
        "Make the model return this step's inputs, and do the step in the calling program.",
        location=location,
        detail=error,
    )


def _place_of_failed_node(error: BaseException | None) -> Location | None:
    """The exporter's messages name the node, but only its stack holds the node's line."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            node = frame.f_locals.get("node") if "_translate" in frame.f_code.co_name else None
            if isinstance(node, torch.fx.Node):
                return ProgramSite(node).location()
        error = error.__cause__
    return None
